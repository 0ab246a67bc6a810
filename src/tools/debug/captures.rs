//! Whether a wait for the whole device would spoil a graph capture.

use std::sync::Arc;

use parking_lot::{Mutex, RwLock};
use rustc_hash::FxHashSet;

use crate::allocators::interface::PoolId;
use crate::allocators::scopes::Scopes;
use crate::device::kernels::Runner;
use crate::device::{DeviceResult, Stream};
use crate::support::thread::this_thread;

pub struct Captures {
    runner: Arc<dyn Runner>,
    /// Any private pool's scope may be a capture. Read for the length of a wait, so that none opens meanwhile.
    open_scopes: RwLock<Scopes<()>>,
    streams: Mutex<Streams>,
}

#[derive(Default)]
struct Streams {
    /// Handles that have allocated or been recorded, and have not been retired since.
    known: FxHashSet<Stream>,
    /// Handles that may be gone at any time, and so are touched only by a call that names them.
    checked: FxHashSet<Stream>,
    checks_all: bool,
    /// Those that were in an unannounced capture when last asked, with the thread of a per-thread stream.
    capturing: FxHashSet<(Stream, Option<u64>)>,
}

impl Streams {
    fn is_checked(&self, stream: Stream) -> bool {
        self.checks_all || self.checked.contains(&stream)
    }

    fn note(&mut self, stream: Stream, is_capturing: bool) {
        let key = (stream, (stream == Stream::PER_THREAD).then(this_thread));
        if is_capturing {
            self.capturing.insert(key);
        } else {
            self.capturing.remove(&key);
        }
    }
}

impl Captures {
    pub fn new(runner: Arc<dyn Runner>, checks_all: bool) -> Self {
        Self {
            runner,
            open_scopes: RwLock::default(),
            streams: Streams { checks_all, ..Streams::default() }.into(),
        }
    }

    /// Takes note of a stream that the caller has named, and so is alive. Says whether a block that it gets now
    /// may belong to a graph.
    pub fn meet(&self, stream: Stream) -> DeviceResult<bool> {
        let has_scope = !self.open_scopes.read().is_empty();
        let mut streams = self.streams.lock();
        streams.known.insert(stream);
        let is_capturing = self.runner.device().capture_id(stream)?.is_some();
        // The legacy stream only reports another stream's capture.
        streams.note(stream, is_capturing && !has_scope && stream != Stream::LEGACY);
        Ok(is_capturing || has_scope)
    }

    pub fn retire(&self, stream: Stream) {
        let mut streams = self.streams.lock();
        streams.known.remove(&stream);
        streams.note(stream, false);
    }

    pub fn is_checked(&self, stream: Stream) -> bool {
        self.streams.lock().is_checked(stream)
    }

    pub fn check(&self, stream: Stream) {
        self.streams.lock().checked.insert(stream);
    }

    /// For good: a stream that was met while this held may be gone by now.
    pub fn check_all(&self) {
        self.streams.lock().checks_all = true;
    }

    pub fn open_scope(&self, pool: PoolId) {
        self.open_scopes.write().begin(pool, ());
    }

    pub fn close_scope(&self, pool: PoolId) {
        _ = self.open_scopes.write().end(pool);
    }

    pub fn close_all_scopes(&self, pool: PoolId) {
        _ = self.open_scopes.write().end_all(pool);
    }

    /// Waits for the device, or returns false if a capture may be under way.
    pub fn wait_for_device(&self) -> DeviceResult<bool> {
        let open_scopes = self.open_scopes.read();
        if !open_scopes.is_empty() || self.is_any_capturing()? {
            return Ok(false);
        }
        self.runner.device().synchronize().map(|()| true)
    }

    /// The lock keeps a stream from being retired and destroyed while it is asked.
    fn is_any_capturing(&self) -> DeviceResult<bool> {
        let mut streams = self.streams.lock();
        let unchecked: Vec<_> = streams.known.iter().copied().filter(|&s| !streams.is_checked(s)).collect();
        for stream in unchecked.into_iter().filter(|&stream| stream != Stream::LEGACY) {
            streams.note(stream, self.runner.device().capture_id(stream)?.is_some());
        }
        // The legacy stream answers for every blocking stream, other threads' own included.
        Ok(!streams.capturing.is_empty() || self.runner.device().capture_id(Stream::LEGACY)?.is_some())
    }
}

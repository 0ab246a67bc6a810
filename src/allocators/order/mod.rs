//! Streams and graph captures. One type, [`Order`], knows what the device may still be doing with freed memory, and
//! which calls are safe to make. `docs/architecture.md` states the five rules that it keeps.
//!
//! A driver call that fails here only leaves work counted as unfinished, which is always safe.

mod captures;
mod fences;
mod home;
mod pending;
mod waits;

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Weak};

use rustc_hash::{FxHashMap, FxHashSet};

use self::captures::Graph;
pub use self::captures::Route;
use self::fences::{Fence, Gpu};
pub use self::fences::{IDLE_STREAMS_MAX, LastUse};
pub use self::waits::HostWait;
use crate::allocators::config::Config;
use crate::allocators::scopes::Scopes;
use crate::device::{Device, DeviceResult, Stream};
use crate::support::thread::{ExitHook, at_thread_exit, this_thread};

/// The number of frees so far. Memory that was freed at a moment may still be used by any work queued before it.
pub type Moment = u64;

/// The moment of memory that no work has used.
pub const NEVER_USED: Moment = 0;

/// Unlike a handle, it never comes to mean another stream.
pub type StreamId = u64;

/// Matches no answer of `cuStreamGetId`.
const LOST_ID: u64 = u64::MAX;

/// What a handle means on one thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StreamKey {
    pub handle: Stream,
    device: usize,
    /// The thread of a per-thread stream; otherwise 0.
    thread: u64,
}

impl StreamKey {
    #[inline]
    pub fn here(handle: Stream, device: usize) -> Self {
        Self { handle, device, thread: if handle == Stream::PER_THREAD { this_thread() } else { 0 } }
    }
}

/// When a stream's handle may be given to the driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Standing {
    /// At any time: its owner announces its captures and its end.
    Trusted,
    /// In calls that name it. This is its `cuStreamGetId`, which a capturing stream cannot be asked for.
    Checked(Option<u64>),
    /// Never again. If its end was seen in time, a last fence was recorded at this moment.
    Gone(Option<Moment>),
}

struct Known {
    key: StreamKey,
    standing: Standing,
    /// The arenas and recorded blocks that refer to it. With none, a stream that has gone is forgotten.
    holders: usize,
    /// The host has seen it finish all that it had queued by this moment.
    passed: Moment,
    /// Not yet seen to finish, oldest first.
    fences: VecDeque<Fence>,
    /// One that does not count before [`Order::vet_fence`].
    unvetted: Option<Fence>,
    /// The addresses of the freed blocks that wait for it, oldest first.
    pending: VecDeque<(Moment, u64)>,
    /// The driver refuses our events on it, so it is another context's, and no wait of ours covers it.
    is_foreign: bool,
}

impl Known {
    /// Whether the handle may be used now, whatever the call. Nobody can destroy this thread's own stream.
    fn is_at_hand(&self) -> bool {
        match self.standing {
            Standing::Gone(_) => false,
            _ if self.key.handle == Stream::PER_THREAD => self.key.thread == this_thread(),
            standing => standing == Standing::Trusted,
        }
    }
}

/// A stream that the current call names, and whose handle may therefore be used.
#[derive(Clone, Copy, Debug)]
pub struct Named {
    pub id: StreamId,
    /// The capture that it is part of. A trusted stream is not asked.
    capture: Option<u64>,
}

pub struct Order {
    own_device: usize,
    now: Moment,
    /// The own device, and the peers whose streams were named.
    gpus: BTreeMap<usize, Gpu>,
    streams: FxHashMap<StreamId, Known>,
    last_id: StreamId,
    /// Holds every stream that has not gone.
    ids: FxHashMap<StreamKey, StreamId>,
    trusted_handles: FxHashSet<Stream>,
    /// By address: a live block's other streams, or those that a freed one still waits for.
    recorded: FxHashMap<u64, Vec<StreamId>>,
    /// The streams that have pending frees.
    awaited: Vec<StreamId>,
    scopes: Scopes,
    /// Those of the captures that nobody announced.
    graphs: Vec<Graph>,
    /// Retires the per-thread stream of a thread that exits.
    exit_hook: Option<Weak<dyn ExitHook>>,
    ignores_trust: bool,
    shares_behind_fences: bool,
}

impl Order {
    pub fn new(device: Arc<dyn Device>, exit_hook: Option<Weak<dyn ExitHook>>) -> Self {
        let own_device = device.ordinal();
        let (streams, ids, trusted_handles, recorded, awaited, scopes, graphs) = Default::default();
        let mut order = Self {
            own_device,
            now: NEVER_USED,
            gpus: BTreeMap::new(),
            streams,
            last_id: 0,
            ids,
            trusted_handles,
            recorded,
            awaited,
            scopes,
            graphs,
            exit_hook,
            ignores_trust: false,
            shares_behind_fences: true,
        };
        order.open(device);
        order
    }

    pub fn configure(&mut self, config: &Config) {
        (self.ignores_trust, self.shares_behind_fences) = (config.check_streams, config.share_streams);
        self.check_untrusted();
    }

    pub fn own_device(&self) -> usize {
        self.own_device
    }

    /// The own device, and those whose streams were named.
    pub fn devices(&self) -> impl Iterator<Item = &Arc<dyn Device>> {
        self.gpus.values().map(|gpu| &gpu.device)
    }

    /// The moment of a free that is happening.
    #[inline(always)]
    pub fn advance(&mut self) -> Moment {
        self.now += 1;
        self.now
    }

    #[inline]
    pub fn key(&self, handle: Stream) -> StreamKey {
        StreamKey::here(handle, self.own_device)
    }

    pub fn peer_key(&mut self, handle: Stream, peer: usize) -> DeviceResult<StreamKey> {
        if !self.gpus.contains_key(&peer) {
            self.open(self.device(self.own_device).peer(peer)?);
        }
        Ok(StreamKey::here(handle, peer))
    }

    /// The stream behind a handle that the current call names. Unless it is trusted, the driver is asked whether it
    /// is capturing, and whether the handle has passed to a new stream.
    pub fn name(&mut self, key: StreamKey) -> DeviceResult<Named> {
        let known = self.ids.get(&key).map(|&id| (id, self.streams[&id].standing));
        match known {
            Some((id, Standing::Trusted)) => return Ok(Named { id, capture: None }),
            None if self.is_promised(key.handle) => {
                return Ok(Named { id: self.add(key, Standing::Trusted), capture: None });
            }
            _ => {}
        }
        let device = self.device(key.device);
        let capture = device.capture_id(key.handle)?;
        let may_ask = capture.is_none() && key.handle != Stream::PER_THREAD;
        let driver_id = may_ask.then(|| device.stream_id(key.handle)).transpose()?;
        let id = match known {
            Some((id, Standing::Checked(Some(old)))) if driver_id.is_some_and(|new| new != old) => {
                self.end(id, None);
                self.add(key, Standing::Checked(None))
            }
            // With no id yet, it has had nothing but a graph's blocks.
            Some((id, _)) => id,
            None => self.add(key, Standing::Checked(None)),
        };
        if capture.is_none() {
            let is_promised = self.is_promised(key.handle);
            let stream = self.known(id);
            stream.standing = if is_promised { Standing::Trusted } else { Standing::Checked(driver_id) };
            // This may be the only chance to give its pending frees their fence.
            if stream.lacks_fence() {
                self.fence(id);
            }
        }
        Ok(Named { id, capture })
    }

    /// Whether a warm call may take the handle to mean this stream, on any thread, and not in a capture.
    pub fn is_certain(&self, id: StreamId) -> bool {
        let stream = &self.streams[&id];
        stream.standing == Standing::Trusted && stream.key.handle != Stream::PER_THREAD
    }

    pub fn is_trusted(&self, id: StreamId) -> bool {
        self.streams[&id].standing == Standing::Trusted
    }

    pub fn has_gone(&self, id: StreamId) -> bool {
        matches!(self.streams[&id].standing, Standing::Gone(_))
    }

    /// The handle's owner promises to announce its captures and its end. Returns whether that is news.
    pub fn trust(&mut self, handle: Stream) -> bool {
        self.trusted_handles.insert(handle)
    }

    /// Withdraws that promise, and returns whether there was one.
    pub fn distrust(&mut self, handle: Stream) -> bool {
        self.trusted_handles.remove(&handle).then(|| self.check_untrusted()).is_some()
    }

    /// The stream gets no more work, so one last fence covers all that it does.
    pub fn retire(&mut self, handle: Stream) {
        for device in self.gpus.keys().copied().collect::<Vec<_>>() {
            let key = StreamKey::here(handle, device);
            if handle != Stream::LEGACY && self.ids.contains_key(&key) {
                let last = self.advance();
                let is_fenced = self.name(key).is_ok_and(|named| self.fence_named(named));
                self.end(self.ids[&key], is_fenced.then_some(last));
            }
        }
        if handle != Stream::PER_THREAD {
            self.trusted_handles.remove(&handle);
        }
    }

    /// Keeps what is known of a stream after it has gone, until a matching [`Self::let_go`].
    pub fn hold(&mut self, id: StreamId) {
        self.known(id).holders += 1;
    }

    pub fn let_go(&mut self, id: StreamId) {
        self.known(id).holders -= 1;
        self.forget_if_unused(id);
    }

    fn open(&mut self, device: Arc<dyn Device>) {
        let any_stream = self.add(StreamKey::here(Stream::LEGACY, device.ordinal()), Standing::Gone(None));
        self.hold(any_stream);
        self.gpus.insert(device.ordinal(), Gpu::new(device, any_stream));
    }

    fn is_promised(&self, handle: Stream) -> bool {
        handle == Stream::LEGACY || (!self.ignores_trust && self.trusted_handles.contains(&handle))
    }

    /// Until now these could not have been destroyed without notice, so each is still the same stream.
    fn check_untrusted(&mut self) {
        let trusted = self.ids.iter().filter(|(_, id)| self.streams[id].standing == Standing::Trusted);
        let untrusted: Vec<_> =
            trusted.filter(|(key, _)| !self.is_promised(key.handle)).map(|(&key, &id)| (key, id)).collect();
        for (key, id) in untrusted {
            let device = self.device(key.device);
            let may_ask = key.handle != Stream::PER_THREAD && device.capture_id(key.handle) == Ok(None);
            let driver_id = may_ask.then(|| device.stream_id(key.handle).ok()).flatten();
            self.known(id).standing = Standing::Checked(Some(driver_id.unwrap_or(LOST_ID)));
        }
    }

    fn add(&mut self, key: StreamKey, standing: Standing) -> StreamId {
        self.last_id += 1;
        let (fences, unvetted, pending) = Default::default();
        let known = Known {
            key,
            standing,
            holders: 0,
            passed: NEVER_USED,
            fences,
            unvetted,
            pending,
            is_foreign: false,
        };
        self.streams.insert(self.last_id, known);
        if !matches!(standing, Standing::Gone(_)) {
            self.ids.insert(key, self.last_id);
        }
        if key.handle == Stream::PER_THREAD {
            self.exit_hook.iter().cloned().for_each(at_thread_exit);
        }
        self.last_id
    }

    fn end(&mut self, id: StreamId, last_fence: Option<Moment>) {
        let stream = self.known(id);
        stream.standing = Standing::Gone(last_fence);
        let key = stream.key;
        self.ids.remove(&key);
        self.forget_if_unused(id);
    }

    fn forget_if_unused(&mut self, id: StreamId) {
        if self.streams[&id].holders == 0 && self.has_gone(id) {
            self.drop_fences(id, Moment::MAX);
            if let Some(Known { key, unvetted: Some(fence), .. }) = self.streams.remove(&id) {
                self.gpu(key.device).put_back(fence.event);
            }
        }
    }

    fn known(&mut self, id: StreamId) -> &mut Known {
        self.streams.get_mut(&id).expect("a stream is known until it has gone and nothing refers to it")
    }

    fn device(&self, ordinal: usize) -> &Arc<dyn Device> {
        &self.gpus[&ordinal].device
    }
}

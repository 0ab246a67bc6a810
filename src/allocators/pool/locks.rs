//! What the threads of a pool share, and the order of its locks: the turn, then the books.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::RwLock;

use super::books::Books;
use crate::allocators::config::Config;
use crate::allocators::error::{Error, Result};
use crate::allocators::order::StreamKey;
use crate::device::{Device, DeviceResult, Stream};
use crate::support::sync::{Mutex, MutexGuard, SegQueue};
use crate::support::thread::ExitHook;

/// How long a free waits for the books before it is queued instead. Their holder may be inside a call on an event
/// that waits for the very stream callback that is freeing.
const FREE_PATIENCE: Duration = Duration::from_millis(1);

struct QueuedFree {
    address: u64,
    named: Option<StreamKey>,
}

pub struct Shared {
    /// Never held while memory is mapped, unmapped, allocated or freed, or while the host waits for the device.
    books: Mutex<Books>,
    /// Held for all of those, so that one thread at a time changes what is behind the addresses. Frees never take it.
    turn: Mutex<()>,
    queued_frees: SegQueue<QueuedFree>,
    pub device: Arc<dyn Device>,
    pub extents: Extents,
}

impl Shared {
    pub fn new(device: Arc<dyn Device>, config: Config) -> DeviceResult<Arc<Self>> {
        let device_bytes = device.memory_info()?.total_bytes;
        Ok(Arc::new_cyclic(|this: &Weak<Self>| Self {
            books: Mutex::new(Books::new(device.clone(), device_bytes, config, this.clone())),
            turn: Mutex::new(()),
            queued_frees: SegQueue::new(),
            device,
            extents: Extents::default(),
        }))
    }

    pub fn take_turn(&self) -> MutexGuard<'_, ()> {
        self.turn.lock()
    }

    /// The books, after the frees that could not get them. Observers may run.
    #[inline(always)]
    pub fn books(&self) -> MutexGuard<'_, Books> {
        let mut books = self.books.lock();
        if !self.queued_frees.is_empty() {
            self.drain_queued_frees(&mut books);
            books.announcer.tell();
        }
        books
    }

    /// The same, for a caller that no observer may interrupt.
    pub fn books_untold(&self) -> MutexGuard<'_, Books> {
        let mut books = self.books.lock();
        self.drain_queued_frees(&mut books);
        books
    }

    #[cold]
    fn drain_queued_frees(&self, books: &mut Books) {
        while let Some(QueuedFree { address, named }) = self.queued_frees.pop() {
            books.free_queued(address, named);
        }
    }

    /// `free` takes the block out of the books, and says whether it was live.
    #[inline(always)]
    pub fn free(
        &self,
        address: u64,
        named: Option<Stream>,
        free: impl FnOnce(&mut Books) -> bool,
    ) -> Result<()> {
        let Some(mut books) = self.books_for_free() else {
            self.queue_free(address, named);
            return Ok(());
        };
        if free(&mut books) || address == 0 { Ok(()) } else { Err(Error::UnknownAddress(address)) }
    }

    /// The books, unless they stay busy for longer than a free may wait.
    #[inline(always)]
    pub fn books_for_free(&self) -> Option<MutexGuard<'_, Books>> {
        let mut books = self.books.try_lock_for(FREE_PATIENCE)?;
        // Were this block's free in the queue, it could otherwise come to hit the block's next owner.
        if !self.queued_frees.is_empty() {
            self.drain_queued_frees(&mut books);
            books.announcer.tell();
        }
        Some(books)
    }

    #[cold]
    pub fn queue_free(&self, address: u64, named: Option<Stream>) {
        let named = named.map(|handle| StreamKey::here(handle, self.device.ordinal()));
        self.queued_frees.push(QueuedFree { address, named });
    }
}

impl ExitHook for Shared {
    fn thread_exits(&self) {
        self.books_untold().order.retire(Stream::PER_THREAD);
    }
}

/// The pool's segments, under a lock of their own that is held for nothing else.
#[derive(Default)]
pub struct Extents(RwLock<BTreeMap<u64, u64>>);

impl Extents {
    pub fn overlap(&self, addresses: Range<u64>) -> bool {
        self.0.read().range(..addresses.end).next_back().is_some_and(|(_, &end)| end > addresses.start)
    }

    pub fn add(&self, addresses: Range<u64>) {
        self.0.write().insert(addresses.start, addresses.end);
    }

    /// Must come before the driver has them back, since it may give them to another device at once.
    pub fn remove(&self, address: u64) {
        self.0.write().remove(&address);
    }
}

//! One stream: who it is, and how far it is known to have got.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};

use rustc_hash::FxHashMap;

use super::StreamId;
use crate::device::{EventHandle, Stream};

/// What tells one stream from another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StreamKey {
    pub handle: Stream,
    /// The thread of a per-thread stream; otherwise 0.
    thread: u64,
}

impl StreamKey {
    /// The stream that `handle` means on the calling thread.
    pub fn here(handle: Stream) -> Self {
        Self { handle, thread: if handle == Stream::PER_THREAD { this_thread() } else { 0 } }
    }
}

/// A number that no other thread ever has. Unlike `ThreadId`, it can be had while a thread exits.
pub fn this_thread() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    thread_local!(static NUMBER: Cell<u64> = const { Cell::new(0) });
    if NUMBER.get() == 0 {
        NUMBER.set(NEXT.fetch_add(1, Ordering::Relaxed));
    }
    NUMBER.get()
}

#[derive(Clone, Copy)]
pub(super) struct Fence {
    pub(super) event: EventHandle,
    pub(super) tick: u64,
}

pub struct Timeline {
    pub key: StreamKey,
    /// `cuStreamGetId`, if it is checked and the driver could be asked.
    pub driver_id: Option<u64>,
    /// Whether it may be destroyed, or begin a capture, without notice.
    pub is_checked: bool,
    /// Destroyed, or about to be: the handle must not be used again.
    pub is_retired: bool,
    /// Known only from a free that may have named a destroyed stream, so not to be touched until another call names it.
    pub is_unconfirmed: bool,
    /// The driver refuses our events on it, so it is another context's, and no wait of ours covers it.
    pub(super) is_foreign: bool,
    /// Live and pending blocks of other streams that were recorded on this one.
    pub borrowed_blocks: u64,
    /// The newest tick given to an eager or retired stream.
    pub(super) stamped_tick: u64,
    pub(super) finished_tick: u64,
    /// Unfinished as far as is known, oldest first.
    pub(super) fences: VecDeque<Fence>,
    /// For other streams, the tick that this one has been made to wait for.
    pub(super) waited_ticks: FxHashMap<StreamId, u64>,
    pub(super) refused_round: u64,
}

impl Timeline {
    pub fn is_eager(&self) -> bool {
        self.is_checked || self.key.handle == Stream::PER_THREAD
    }

    pub(super) fn fenced_tick(&self) -> u64 {
        self.fences.back().map_or(self.finished_tick, |fence| fence.tick.max(self.finished_tick))
    }

    pub(super) fn is_on_this_thread(&self) -> bool {
        !self.is_retired && !self.is_unconfirmed && self.key == StreamKey::here(self.key.handle)
    }

    /// Whether the handle may be used at a moment of the pool's choosing.
    pub fn is_within_reach(&self) -> bool {
        self.is_on_this_thread() && (!self.is_checked || self.key.handle == Stream::PER_THREAD)
    }
}

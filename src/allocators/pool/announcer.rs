//! Events on their way to observers. Observers are foreign code, so they hear only once the books are whole.

use std::collections::VecDeque;
use std::ops::Range;

use super::heap::Arena;
use crate::allocators::interface::{MemoryAction, MemoryEvent, Observers};

#[derive(Default)]
pub struct Announcer {
    observers: Observers,
    watches_blocks: bool,
    untold: VecDeque<MemoryEvent>,
}

impl Announcer {
    #[inline(always)]
    pub fn watches_blocks(&self) -> bool {
        self.watches_blocks
    }

    pub fn change_observers<T>(&mut self, change: impl FnOnce(&mut Observers) -> T) -> T {
        let outcome = change(&mut self.observers);
        // In case asking them panics.
        self.watches_blocks = true;
        self.watches_blocks = self.observers.watch_blocks();
        outcome
    }

    pub fn note(&mut self, event: MemoryEvent) {
        if !self.observers.is_empty() {
            self.untold.push_back(event);
        }
    }

    #[inline]
    pub fn note_block(&mut self, action: MemoryAction, address: u64, request_bytes: u64, arena: &Arena) {
        if self.watches_blocks {
            self.note(event(action, address..address + request_bytes, arena));
        }
    }

    /// Neighbouring pages make one event.
    pub fn note_memory(&mut self, action: MemoryAction, addresses: Range<u64>, arena: &Arena) {
        let new = event(action, addresses, arena);
        let continues = |last: &&mut MemoryEvent| {
            matches!(action, MemoryAction::SegmentMap | MemoryAction::SegmentUnmap)
                && (last.action, last.stream, last.pool) == (action, new.stream, new.pool)
                && last.address + last.bytes == new.address
        };
        match self.untold.back_mut().filter(continues) {
            Some(last) => last.bytes += new.bytes,
            None => self.note(new),
        }
    }

    /// If an observer panics, the events after that one are told next time.
    #[inline]
    pub fn tell(&mut self) {
        while let Some(event) = self.untold.pop_front() {
            self.observers.tell(event);
        }
    }
}

fn event(action: MemoryAction, addresses: Range<u64>, arena: &Arena) -> MemoryEvent {
    let (stream, pool) = (arena.handle.snapshot_id(), arena.key.pool);
    MemoryEvent { action, address: addresses.start, bytes: addresses.end - addresses.start, stream, pool }
}

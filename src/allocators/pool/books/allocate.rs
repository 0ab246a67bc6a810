//! Allocations that the cache can serve.

use super::{Books, Request, Shortcut};
use crate::allocators::error::{Error, Result};
use crate::allocators::interface::{
    ALIGNMENT_BYTES, MemoryAction, REQUEST_BYTES_MAX, SMALL_BYTES_MAX, rounded_bytes,
};
use crate::allocators::pool::heap::{ArenaId, ArenaKey, Backing, BlockId, Class, Fit, State};
use crate::allocators::pool::moment::Moment;
use crate::allocators::pool::order::StreamId;
use crate::device::Stream;
use std::ops::Range;

impl Books {
    /// The warm allocation: no driver call and no heap allocation. `None` leaves everything as it was.
    #[inline(always)]
    pub fn allocate_warm(&mut self, request_bytes: u64, handle: Stream) -> Option<u64> {
        let shortcut = *self.shortcuts.iter().flatten().find(|shortcut| shortcut.handle == handle)?;
        if !(1..=self.plain_request_bytes_max).contains(&request_bytes)
            || self.order.now() >= self.barrier_due
        {
            return None;
        }
        let bytes = (request_bytes + ALIGNMENT_BYTES - 1) & !(ALIGNMENT_BYTES - 1);
        let is_small = bytes <= SMALL_BYTES_MAX;
        let (arena, remainder_bytes_min) = if is_small {
            (shortcut.small, ALIGNMENT_BYTES)
        } else {
            (shortcut.large, self.large_fit.remainder_bytes_min)
        };
        let fit = Fit { remainder_bytes_min, excess_bytes_max: u64::MAX };
        let (address, bytes) = self.heap.allocate(arena, bytes, request_bytes, fit)?;
        self.tally.allocate_warm(is_small, bytes, request_bytes);
        self.budget.note_active(self.tally.active_bytes());
        Some(address)
    }

    /// Any other allocation of 1 to `REQUEST_BYTES_MAX` bytes that the cache can serve as it is.
    pub fn allocate_cached(&mut self, request_bytes: u64, handle: Stream) -> Option<u64> {
        self.complete_finished_frees();
        let stream = self.resolve(self.order.key(handle));
        let request = self.request(request_bytes, stream, false);
        let Request { bytes, arena, key, fit, .. } = request;
        if self.order.now() >= self.barrier_due {
            self.add_barrier(Some(key.stream));
            self.order.poll_barriers();
        }
        let is_routine =
            self.pending.is_empty() && !self.private.has_scopes() && !self.announcer.watches_blocks();
        let is_new = self.shortcuts.iter().flatten().all(|shortcut| shortcut.handle != handle);
        if is_routine && is_new && self.order.is_ordinary(key.stream) {
            let [small, large] =
                [Class::Small, Class::Large].map(|class| self.open_arena(ArenaKey { class, ..key }));
            self.shortcuts.rotate_right(1);
            self.shortcuts[0] = Some(Shortcut { handle, small, large });
        }
        let free = self.heap.best_fit(arena, bytes, fit).filter(|&id| self.heap.is_ready(id, bytes))?;
        let id = self.heap.take(free, bytes, request_bytes, fit);
        Some(self.hand_out(id, None))
    }

    /// With `ask_driver`, it notices a capture that nobody announced.
    pub fn request(&mut self, request_bytes: u64, stream: StreamId, ask_driver: bool) -> Request {
        let bytes = rounded_bytes(request_bytes, &self.config);
        let handle = self.order.handle(stream);
        let ask_driver =
            ask_driver || (!self.order.is_ordinary(stream) && self.order.is_told_to_check(handle));
        let pool = self.private.route(stream, handle, ask_driver, &*self.device);
        if self.private.has_scopes() {
            self.clear_shortcuts();
        }
        let class = Class::of(bytes, &self.config);
        let key = ArenaKey { stream, pool, class, is_expandable: self.is_expandable(pool) };
        Request { bytes, request_bytes, arena: self.open_arena(key), key, fit: self.fit(key) }
    }

    fn open_arena(&mut self, key: ArenaKey) -> ArenaId {
        self.heap.open_arena(key, self.order.handle(key.stream), self.order.is_ordinary(key.stream))
    }

    /// Makes a block that was taken live, at its own address or at one in a window, and returns that.
    pub fn hand_out(&mut self, id: BlockId, window_address: Option<u64>) -> u64 {
        let block = self.heap.blocks()[id];
        match window_address {
            None => self.heap.publish(id),
            Some(address) => {
                self.heap.set_state(id, State::Special);
                self.windows.open(id, address);
                self.note_window(id, block.address, address, Moment::MAX);
            }
        }
        let (arena, address) = (self.heap.arena(block.arena), window_address.unwrap_or(block.address));
        self.tally.allocate(arena.is_small(), block.bytes, block.request_bytes);
        self.budget.note_active(self.tally.active_bytes());
        self.announcer.note_block(MemoryAction::Alloc, address, block.request_bytes, arena);
        address
    }

    /// A block's memory passes into its window or out of it.
    pub(super) fn note_window(&mut self, id: BlockId, from: u64, to: u64, last_use: Moment) {
        let block = &self.heap.blocks()[id];
        let arena = self.heap.arena(block.arena);
        self.announcer.note_memory(MemoryAction::SegmentUnmap, from..from + block.bytes, arena);
        self.announcer.note_memory(MemoryAction::SegmentMap, to..to + block.bytes, arena);
        let window = self.windows.containing(from).or(self.windows.containing(to)).expect("one is a window");
        self.pages.note_use(window, last_use);
    }

    /// Makes a range of a private pool's free block live. The rest of that block stays free.
    pub fn allocate_at(&mut self, address: u64, request_bytes: u64) -> Result<()> {
        self.complete_finished_frees();
        let bytes = rounded_bytes(request_bytes.clamp(1, REQUEST_BYTES_MAX), &self.config);
        let find = || {
            let segment = self.heap.segment(self.heap.segment_at(address)?);
            let key = self.heap.arena(segment.arena).key;
            let fit = self.fit(key);
            let id = self.heap.free_blocks(segment.arena, bytes).find(|&id| {
                let block = &self.heap.blocks()[id];
                let offset = address.wrapping_sub(block.address);
                let may_split = fit.remainder_bytes_min != u64::MAX && offset.is_multiple_of(ALIGNMENT_BYTES);
                offset == 0 || (may_split && offset <= block.bytes - bytes)
            })?;
            let is_usable = request_bytes > 0
                && self.private.users(key.pool) > 0
                && self.is_backed(address..address + bytes);
            is_usable.then_some((id, fit))
        };
        let (free, fit) = find().ok_or_else(|| {
            Error::InvalidArgument(format!(
                "{request_bytes} bytes at {address:#x} are not idle in a private pool"
            ))
        })?;
        let id = self.heap.take_at(free, address, bytes, request_bytes, fit);
        self.hand_out(id, None);
        Ok(())
    }

    /// What the page table says of the slot at these addresses.
    pub fn backing_of(&self, slot: Range<u64>) -> Backing {
        if self.pages.homes_in(slot.clone()).next().is_none() {
            Backing::Nothing
        } else if self.is_backed(slot) {
            Backing::Ready
        } else {
            Backing::Incomplete
        }
    }

    /// Whether all of a range within one segment has its memory, mapped there. Unlike the slots' bits, this also
    /// knows of pages that fill only part of a slot.
    pub fn is_backed(&self, addresses: Range<u64>) -> bool {
        let is_plain = |id| self.heap.segment(id).slots.is_none();
        let covered_end =
            self.pages.homes_in(addresses.clone()).try_fold(addresses.start, |end, (home, page)| {
                (home <= end && self.pages.is_usable_at(page, home)).then(|| home + self.pages[page].bytes)
            });
        covered_end >= Some(addresses.end) || self.heap.segment_at(addresses.start).is_some_and(is_plain)
    }
}

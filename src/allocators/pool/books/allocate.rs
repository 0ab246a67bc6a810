//! Allocations that the cache can serve.

use super::{Books, Request, Shortcut};
use crate::allocators::error::{Error, Result};
use crate::allocators::interface::{
    ALIGNMENT_BYTES, MemoryAction, PoolId, PoolMemory, REQUEST_BYTES_MAX, SHARED_SEGMENT_BLOCK_BYTES,
    SMALL_BYTES_MAX, rounded_bytes,
};
use crate::allocators::order::Route;
use crate::allocators::pool::heap::{ArenaId, ArenaKey, BlockId, Class, Fit};
use crate::device::{DeviceResult, Stream};

impl Books {
    /// The warm allocation: no driver call and no heap allocation. `None` leaves everything as it was.
    #[inline(always)]
    pub fn allocate_warm(&mut self, request_bytes: u64, handle: Stream) -> Option<u64> {
        let shortcut = *self.shortcuts.iter().flatten().find(|shortcut| shortcut.handle == handle)?;
        let arena = if request_bytes <= SMALL_BYTES_MAX { shortcut.small } else { shortcut.large };
        self.take_plain(arena, request_bytes)
    }

    /// Hands out a block of an arena that a shortcut has led to.
    #[inline(always)]
    fn take_plain(&mut self, arena: ArenaId, request_bytes: u64) -> Option<u64> {
        if !(1..=self.plain_request_bytes_max).contains(&request_bytes) {
            return None;
        }
        let bytes = (request_bytes + ALIGNMENT_BYTES - 1) & !(ALIGNMENT_BYTES - 1);
        let is_small = bytes <= SMALL_BYTES_MAX;
        let remainder_bytes_min = if is_small { ALIGNMENT_BYTES } else { self.large_fit.remainder_bytes_min };
        let fit = Fit { remainder_bytes_min, excess_bytes_max: u64::MAX };
        let (address, bytes) = self.heap.allocate(arena, bytes, request_bytes, fit)?;
        self.tally.allocate_warm(is_small, bytes, request_bytes);
        Some(address)
    }

    /// Any other allocation of 1 to `REQUEST_BYTES_MAX` bytes that the cache can serve as it is.
    #[inline]
    pub fn allocate_cached(&mut self, request_bytes: u64, handle: Stream) -> DeviceResult<Option<u64>> {
        let route = self.order.route(handle)?;
        let checked = (route.stream.id, request_bytes <= SMALL_BYTES_MAX);
        if route.pool == PoolId::GENERAL
            && let Some(&arena) = self.checked_shortcuts.get(&checked)
            && let Some(address) = self.take_plain(arena, request_bytes)
        {
            return Ok(Some(address));
        }
        Ok(self.allocate_with_care(request_bytes, handle, route))
    }

    #[inline(never)]
    fn allocate_with_care(&mut self, request_bytes: u64, handle: Stream, route: Route) -> Option<u64> {
        let request = self.request_by(route, request_bytes, handle);
        if self.order.has_pending() && self.order.has_stranded_frees() {
            self.order.fence_stranded_frees();
        }
        self.complete_finished_frees();
        let key = request.key;
        let is_routine =
            !self.order.has_pending() && !self.order.has_scopes() && !self.announcer.watches_blocks();
        let is_new = || self.shortcuts.iter().flatten().all(|shortcut| shortcut.handle != handle);
        let is_certain = self.order.is_certain(key.stream);
        let is_plain = key.pool == PoolId::GENERAL && request_bytes <= self.plain_request_bytes_max;
        if is_routine && is_certain && is_new() {
            let [small, large] =
                [Class::Small, Class::Large].map(|class| self.open_arena(ArenaKey { class, ..key }, handle));
            self.shortcuts.rotate_right(1);
            self.shortcuts[0] = Some(Shortcut { handle, small, large });
        } else if is_routine && !is_certain && is_plain {
            self.checked_shortcuts.insert((key.stream, key.class == Class::Small), request.arena);
        }
        self.take_cached(&request)
    }

    /// Finds the arena that serves a request.
    pub fn request(&mut self, request_bytes: u64, handle: Stream) -> DeviceResult<Request> {
        self.order.route(handle).map(|route| self.request_by(route, request_bytes, handle))
    }

    fn request_by(&mut self, route: Route, request_bytes: u64, handle: Stream) -> Request {
        self.private.note_route(route);
        let bytes = rounded_bytes(request_bytes, &self.config);
        let (class, is_expandable) = (Class::of(bytes, &self.config), self.is_expandable(route.pool));
        let mut key = ArenaKey { pool: route.pool, stream: route.stream.id, class, is_expandable };
        key.is_expandable &= key.pool == PoolId::GENERAL || !self.fits_first_segment(key, bytes);
        let arena = self.open_arena(key, handle);
        Request { bytes, request_bytes, stream: route.stream, arena, key, fit: self.fit(key) }
    }

    /// Hands out the best fit, if it has its memory.
    pub fn take_cached(&mut self, request: &Request) -> Option<u64> {
        let Request { bytes, request_bytes, arena, fit, .. } = *request;
        let free = self.heap.best_fit(arena, bytes, fit).filter(|&id| self.is_backed(id, bytes))?;
        let id = self.heap.take(free, bytes, request_bytes, fit);
        Some(self.hand_out(id))
    }

    /// Hands out an idle block of a `use_on_oom` pool, for a request of the general pool.
    pub fn borrow(&mut self, request: &Request) -> Option<u64> {
        let lenders: Vec<_> =
            self.private.lenders().filter(|_| request.key.pool == PoolId::GENERAL).collect();
        let keys =
            lenders.into_iter().flat_map(|pool| [false, true].map(|is_expandable| (pool, is_expandable)));
        keys.map(|(pool, is_expandable)| ArenaKey { pool, is_expandable, ..request.key }).find_map(|key| {
            self.take_cached(&Request {
                arena: self.heap.find_arena(key)?,
                key,
                fit: self.fit(key),
                ..*request
            })
        })
    }

    /// Whether a pool's new blocks lie in pages.
    pub(super) fn is_expandable(&self, pool: PoolId) -> bool {
        let is_wanted = match self.private.memory(pool) {
            PoolMemory::Default | PoolMemory::PagesBeyondFirstSegments => {
                self.config.expandable_segments != Some(false)
            }
            PoolMemory::SegmentsUnlessExpandable => self.config.expandable_segments == Some(true),
            _ => false,
        };
        is_wanted
            && self.page_unit_bytes.is_some()
            && self.has_addresses
            && !self.private.rules(pool).no_split
    }

    /// See [`PoolMemory::PagesBeyondFirstSegments`].
    fn fits_first_segment(&self, key: ArenaKey, bytes: u64) -> bool {
        let key = ArenaKey { is_expandable: false, ..key };
        let plain = self.heap.find_arena(key).filter(|&id| !self.heap.arena(id).segments.is_empty());
        matches!(self.private.memory(key.pool), PoolMemory::PagesBeyondFirstSegments)
            && self.config.expandable_segments.is_none()
            && bytes < SHARED_SEGMENT_BLOCK_BYTES
            && plain.is_none_or(|id| self.heap.best_fit(id, bytes, self.fit(key)).is_some())
    }

    fn open_arena(&mut self, key: ArenaKey, handle: Stream) -> ArenaId {
        self.heap.find_arena(key).unwrap_or_else(|| {
            self.order.hold(key.stream);
            self.heap.add_arena(key, handle)
        })
    }

    /// Makes a block that was taken live, and returns its address.
    pub fn hand_out(&mut self, id: BlockId) -> u64 {
        self.heap.publish(id);
        let block = &self.heap.blocks()[id];
        let arena = self.heap.arena(block.arena);
        self.tally.allocate(arena.is_small(), block.bytes, block.request_bytes);
        self.announcer.note_block(MemoryAction::Alloc, block.address, block.request_bytes, arena);
        block.address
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
            let has_memory = !key.is_expandable || self.pages.covers(address..address + bytes);
            (request_bytes > 0 && self.private.users(key.pool) > 0 && has_memory).then_some((id, fit))
        };
        let (free, fit) = find().ok_or_else(|| {
            Error::InvalidArgument(format!(
                "{request_bytes} bytes at {address:#x} are not idle in a private pool"
            ))
        })?;
        let id = self.heap.take_at(free, address, bytes, request_bytes, fit);
        self.hand_out(id);
        Ok(())
    }

    /// Whether the first `bytes` of a block have their memory. The slots' bits answer at once, unless a page fills
    /// only part of a slot.
    pub fn is_backed(&self, id: BlockId, bytes: u64) -> bool {
        let address = self.heap.blocks()[id].address;
        self.heap.is_ready(id, bytes) || self.pages.covers(address..address + bytes)
    }
}

//! Private pools, and the scopes that route allocations to them.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::engine::Engine;
use super::heap::{ArenaId, Class, LaneId};
use super::streams::{StreamId, this_thread};
use crate::allocators::error::{Error, Result};
use crate::allocators::interface::{
    ALIGNMENT_BYTES, MemoryAction, PoolId, PoolMemory, PoolScope, REQUEST_BYTES_MAX, SegmentSource,
    rounded_bytes,
};
use crate::device::Stream;

struct PrivatePool {
    users: usize,
    arenas: [ArenaId; 3],
    memory: PoolMemory,
    held_bytes: u64,
    /// The tick at which its last user left.
    released_tick: u64,
}

struct Scope {
    pool: PoolId,
    covers: PoolScope,
    thread: u64,
}

#[derive(Default)]
pub struct PrivatePools {
    pools: BTreeMap<PoolId, PrivatePool>,
    /// Oldest first.
    scopes: Vec<Scope>,
    /// Streams seen in a capture that no scope covers, and not yet seen out of it.
    unannounced_captures: Vec<StreamId>,
    pub held_bytes: u64,
}

impl PrivatePools {
    pub fn users(&self, id: PoolId) -> usize {
        self.pools.get(&id).map_or(0, |pool| pool.users)
    }

    pub fn held_bytes_of(&self, id: PoolId) -> u64 {
        self.pools.get(&id).map_or(0, |pool| pool.held_bytes)
    }

    pub fn source(&self, id: PoolId) -> Option<Arc<dyn SegmentSource>> {
        match &self.pools.get(&id)?.memory {
            PoolMemory::Custom(source) => Some(source.clone()),
            _ => None,
        }
    }

    pub fn add_held(&mut self, id: PoolId, bytes: u64) {
        if let Some(pool) = self.pools.get_mut(&id) {
            pool.held_bytes += bytes;
            self.held_bytes += bytes;
        }
    }

    pub fn remove_held(&mut self, id: PoolId, bytes: u64) {
        if let Some(pool) = self.pools.get_mut(&id) {
            pool.held_bytes -= bytes;
            self.held_bytes -= bytes;
        }
    }

    /// The arenas of pools whose last user left by `tick`.
    pub fn abandoned_arenas(&self, tick: u64) -> impl Iterator<Item = ArenaId> {
        self.pools
            .values()
            .filter(move |pool| pool.users == 0 && pool.released_tick <= tick)
            .flat_map(|pool| pool.arenas)
    }
}

impl Engine {
    pub fn retain_pool(&mut self, id: PoolId, memory: PoolMemory) -> Result<()> {
        if id == PoolId::GENERAL {
            return Err(Error::InvalidArgument("pool (0, 0) is the general pool, not a private one".into()));
        }
        let has_pages = matches!(memory, PoolMemory::Default) && self.heap.arenas[self.general[0]].has_pages;
        let pool = self.private_pools.pools.entry(id).or_insert_with(|| {
            let arenas = Class::ALL.map(|class| self.heap.add_arena(id, class, has_pages));
            PrivatePool { users: 0, arenas, memory, held_bytes: 0, released_tick: 0 }
        });
        pool.users += 1;
        Ok(())
    }

    pub fn release_pool(&mut self, id: PoolId) -> Result<()> {
        let pool = self
            .private_pools
            .pools
            .get_mut(&id)
            .filter(|pool| pool.users > 0)
            .ok_or(Error::UnknownPool(id))?;
        pool.users -= 1;
        pool.released_tick = self.streams.next_tick();
        if pool.users == 0 {
            self.private_pools.scopes.retain(|scope| scope.pool != id);
        }
        Ok(())
    }

    pub fn begin_pool(&mut self, id: PoolId, covers: PoolScope) -> Result<()> {
        self.retain_pool(id, PoolMemory::Default)?;
        self.private_pools.scopes.push(Scope { pool: id, covers, thread: this_thread() });
        self.shortcut = None;
        Ok(())
    }

    pub fn end_pool(&mut self, id: PoolId) -> Result<()> {
        let scopes = &mut self.private_pools.scopes;
        // Several threads may each have a scope of one pool.
        let own = scopes.iter().rposition(|scope| scope.pool == id && scope.thread == this_thread());
        let index = own.or_else(|| scopes.iter().rposition(|scope| scope.pool == id));
        scopes.remove(index.ok_or(Error::UnknownPool(id))?);
        Ok(())
    }

    /// Makes a range of a private pool's free block live. The rest of that block stays free.
    pub fn allocate_at(&mut self, address: u64, request_bytes: u64) -> Result<()> {
        self.streams.start_round();
        self.complete_finished_frees();
        let bytes = rounded_bytes(request_bytes.clamp(1, REQUEST_BYTES_MAX), &self.config);
        let class = Class::of(bytes, &self.config);
        let pools = self.private_pools.pools.values().filter(|pool| pool.users > 0);
        let mut free =
            pools.flat_map(|pool| self.heap.free_blocks_of_arena(pool.arenas[class as usize], bytes));
        let found = free.find(|&id| {
            let block = &self.heap.blocks[id];
            let offset = address.wrapping_sub(block.address);
            let may_split = self.heap.lane(block.lane).fit.remainder_bytes_min != u64::MAX;
            offset == 0
                || (may_split && offset <= block.bytes - bytes && offset.is_multiple_of(ALIGNMENT_BYTES))
        });
        drop(free);
        let id = found.filter(|_| request_bytes > 0).ok_or_else(|| {
            Error::InvalidArgument(format!(
                "{request_bytes} bytes at {address:#x} are not idle in a private pool"
            ))
        })?;
        let handle = self.heap.lane(self.heap.blocks[id].lane).handle;
        let bytes = self.heap.take_at(id, address, bytes, request_bytes);
        self.tally.allocate(class == Class::Small, bytes, request_bytes);
        self.emit(MemoryAction::Alloc, address, request_bytes, handle);
        Ok(())
    }

    /// Forgets the pools that have neither a user nor any memory or addresses.
    pub fn forget_empty_pools(&mut self) {
        self.private_pools.pools.retain(|_, pool| {
            let has_addresses = pool.arenas.iter().any(|&arena| !self.heap.arenas[arena].vacant.is_empty());
            let is_needed = pool.users > 0 || pool.held_bytes > 0 || has_addresses;
            if !is_needed {
                pool.arenas.into_iter().for_each(|arena| self.heap.remove_arena(arena));
            }
            is_needed
        });
    }

    pub fn has_scopes(&self) -> bool {
        !self.private_pools.scopes.is_empty() || !self.private_pools.unannounced_captures.is_empty()
    }

    /// Whether a wait for the whole device could spoil a graph capture.
    pub fn may_be_capturing(&self) -> bool {
        let PrivatePools { scopes, unannounced_captures, .. } = &self.private_pools;
        scopes.iter().any(|scope| !matches!(scope.covers, PoolScope::CurrentThread))
            || unannounced_captures
                .iter()
                .any(|&id| !self.streams[id].is_within_reach() && !self.streams[id].is_retired)
            || self.streams.any_is_capturing()
    }

    /// The lane that serves an allocation. With `ask_driver`, a capture is noticed even without a scope.
    pub fn lane_for(&mut self, stream: StreamId, class: Class, ask_driver: bool) -> LaneId {
        let handle = self.streams[stream].key.handle;
        let scope = self.private_pools.scopes.iter().rev().find(|scope| self.is_in_scope(scope, handle));
        let pool = scope.map(|scope| scope.pool).or_else(|| {
            let is_suspected = ask_driver || !self.private_pools.unannounced_captures.is_empty();
            is_suspected.then(|| self.pool_of_unannounced_capture(stream)).flatten()
        });
        match pool {
            Some(id) => self.private_lane(self.private_pools.pools[&id].arenas[class as usize], stream),
            None => self.general_lanes[stream][class as usize],
        }
    }

    fn capture_of(&self, handle: Stream) -> Option<u64> {
        self.device.capture_id(handle).ok().flatten().filter(|_| handle != Stream::LEGACY)
    }

    fn is_in_scope(&self, scope: &Scope, handle: Stream) -> bool {
        let is_same_thread = scope.thread == this_thread();
        match &scope.covers {
            PoolScope::CurrentThread => is_same_thread,
            PoolScope::Filter(test) => test(handle),
            &PoolScope::Capture(origin) if origin == Stream::PER_THREAD && !is_same_thread => false,
            &PoolScope::Capture(origin) => {
                origin == handle
                    || self.capture_of(handle).is_some_and(|id| self.capture_of(origin) == Some(id))
            }
        }
    }

    /// A stream that is out of reach cannot be asked, so its capture goes on until a call names the stream.
    pub fn forget_ended_captures(&mut self, named: StreamId) {
        let streams = &self.streams;
        self.private_pools.unannounced_captures.retain(|&id| {
            let may_ask = id == named || streams[id].is_within_reach();
            !streams[id].is_retired && (!may_ask || streams.is_capturing(streams[id].key.handle))
        });
    }

    fn pool_of_unannounced_capture(&mut self, stream: StreamId) -> Option<PoolId> {
        let Some(capture_id) = self.capture_of(self.streams[stream].key.handle) else {
            self.forget_ended_captures(stream);
            return None;
        };
        if !self.private_pools.unannounced_captures.contains(&stream) {
            self.private_pools.unannounced_captures.push(stream);
        }
        let id = PoolId::for_capture(capture_id);
        if self.private_pools.users(id) == 0 {
            self.retain_pool(id, PoolMemory::Default).ok()?;
        }
        Some(id)
    }
}

#[cfg(test)]
mod tests {
    use crate::support::units::MIB;
    use crate::{Allocator, Pool, PoolId, PoolScope, SimDevice, Stream};

    #[test]
    fn idle_blocks_of_a_private_pool_can_be_taken_by_address_in_any_order() {
        for settings in ["", "expandable_segments:False"] {
            let pool = Pool::simulated(&SimDevice::new(1024 * MIB), settings.parse().unwrap()).unwrap();
            let general = pool.allocate(700, Stream::LEGACY).unwrap();
            let general_address = general.address();
            pool.free(general).unwrap();
            pool.begin_pool(PoolId(0, 1), PoolScope::CurrentThread).unwrap();
            let sizes = [700, 900, 512, 3 * MIB, 5 * MIB + 1, 2 * MIB];
            let blocks = sizes.map(|bytes| pool.allocate(bytes, Stream::LEGACY).unwrap());
            let (addresses, before) = (blocks.each_ref().map(|block| block.address()), pool.snapshot());
            blocks.into_iter().for_each(|block| pool.free(block).unwrap());

            for i in [4, 1, 5, 0, 3, 2] {
                assert_eq!(pool.allocate_at(addresses[i], sizes[i]).unwrap().address(), addresses[i]);
                assert!(pool.allocate_at(addresses[i], 1).is_err());
                assert_eq!(pool.block_bytes(addresses[i]), Some(sizes[i].next_multiple_of(512)));
                pool.check_invariants().unwrap();
            }
            assert!(pool.allocate_at(general_address, 700).is_err());
            assert!(pool.allocate_at(addresses[2] + 512, u64::MAX).is_err());
            assert_eq!(pool.snapshot(), before);
        }
    }
}

//! Finds the pages that are free to move.

use std::collections::VecDeque;
use std::ops::Range;

use super::sites::Site;
use super::table::{Mapping, PageId};
use crate::allocators::pool::engine::Engine;
use crate::allocators::pool::heap::BlockId;
use crate::allocators::pool::miss::Demand;

/// An idle page, where it is now.
#[derive(Clone, Copy)]
pub struct Donor {
    pub page: PageId,
    pub address: u64,
    pub bytes: u64,
    pub block: BlockId,
}

/// The claimable free blocks that could hold a whole page, by address.
#[derive(Default)]
pub struct IdleBlocks(Vec<(Range<u64>, BlockId)>);

impl Engine {
    /// The general pool's free blocks that could hold a whole page.
    pub(super) fn large_free_blocks(&self) -> Vec<BlockId> {
        let bytes_min = self.pages.granularity_bytes;
        self.general.iter().flat_map(|&arena| self.heap.free_blocks_of_arena(arena, bytes_min)).collect()
    }

    pub(super) fn idle_blocks(&mut self, demand: Demand) -> IdleBlocks {
        let mut ids = self.large_free_blocks();
        ids.retain(|&id| self.is_claimable(id, demand.lane, demand.reach));
        self.sorted_by_address(ids)
    }

    pub(super) fn sorted_by_address(&self, ids: Vec<BlockId>) -> IdleBlocks {
        let mut blocks: Vec<_> = ids.into_iter().map(|id| (self.heap.blocks[id].range(), id)).collect();
        blocks.sort_unstable_by_key(|(range, _)| range.start);
        IdleBlocks(blocks)
    }

    /// The page of an alias, if it is idle and so could come back.
    pub(super) fn revivable(&self, alias: &Mapping, idle: &IdleBlocks) -> Option<Donor> {
        let page = &self.pages.pages[alias.page];
        let address = page.address.filter(|_| alias.is_accessible && page.pins == 0)?;
        let (range, block) = idle.0.get(idle.0.partition_point(|(range, _)| range.end <= address))?;
        let is_idle = range.start <= address && address + page.bytes <= range.end;
        is_idle.then_some(Donor { page: alias.page, address, bytes: page.bytes, block: *block })
    }

    /// The idle pages outside a site. Those of the smallest blocks come first, being the least use there.
    pub(super) fn donors(&self, site: &Site, idle: &IdleBlocks) -> VecDeque<Donor> {
        let mut blocks: Vec<_> = idle.0.iter().filter(|(_, id)| !self.is_under(site, *id)).collect();
        blocks.sort_by_key(|(range, _)| range.end - range.start);
        let pages_of = |&(ref range, block): &(Range<u64>, BlockId)| {
            let donor = move |(address, Mapping { page, bytes, .. })| Donor { page, address, bytes, block };
            self.pages.movable_within(range.clone()).map(donor)
        };
        blocks.into_iter().flat_map(pages_of).collect()
    }
}

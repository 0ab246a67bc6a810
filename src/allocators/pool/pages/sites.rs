//! Finds the places where a missed request could go.

use std::ops::Range;

use super::idle::IdleBlocks;
use crate::allocators::pool::engine::Engine;
use crate::allocators::pool::heap::{BlockId, State};
use crate::allocators::pool::miss::Demand;

/// A place for a request: a run of free and vacant blocks.
pub struct Site {
    pub first: BlockId,
    pub addresses: Range<u64>,
}

impl Engine {
    /// The blocks under a site.
    pub(super) fn blocks_of(&self, site: &Site) -> impl Iterator<Item = BlockId> {
        let (blocks, end) = (&self.heap.blocks, site.addresses.end);
        std::iter::successors(Some(site.first), move |&id| {
            (blocks[id].end() < end).then_some(blocks[id].above)
        })
    }

    /// For each vacant block under a site, its part from the site's start up.
    pub(super) fn gaps_of(&self, site: &Site) -> impl Iterator<Item = Range<u64>> {
        let blocks = self.blocks_of(site).map(|id| &self.heap.blocks[id]);
        let start = site.addresses.start;
        blocks
            .filter(|block| block.state == State::Vacant)
            .map(move |block| block.address.max(start)..block.end())
    }

    /// The site that starts with a vacant block, or with the free block below it, if the run is long enough.
    pub(super) fn site_at(&mut self, gap: BlockId, demand: Demand) -> Option<Site> {
        let below = self.heap.blocks[gap].below;
        let first = if self.is_claimable(below, demand.lane, demand.reach) { below } else { gap };
        let start = self.heap.blocks[first].address;
        let mut last = gap;
        while self.heap.blocks[last].end() < start + demand.bytes {
            last = self.heap.blocks[last].above;
            if self.heap.blocks[last].state != State::Vacant
                && !self.is_claimable(last, demand.lane, demand.reach)
            {
                return None;
            }
        }
        (self.heap.blocks[gap].address < start + demand.bytes)
            .then_some(Site { first, addresses: start..start + demand.bytes })
    }

    /// The bytes that would need a driver call to map.
    pub(super) fn unmapped_bytes(&self, site: &Site, idle: &IdleBlocks) -> u64 {
        let cost_bytes = |gap: Range<u64>| {
            let needed = gap.start..gap.end.min(site.addresses.end);
            let aliases = self.pages.mappings.range(needed.clone()).map(|(_, alias)| alias);
            let donors = aliases.filter_map(|alias| self.revivable(alias, idle));
            let revived_bytes =
                donors.filter(|donor| !self.is_under(site, donor.block)).map(|donor| donor.bytes).sum();
            (needed.end - needed.start).saturating_sub(revived_bytes)
        };
        self.gaps_of(site).map(cost_bytes).sum()
    }

    pub(super) fn is_under(&self, site: &Site, id: BlockId) -> bool {
        let block = &self.heap.blocks[id];
        block.address < site.addresses.end && block.end() > site.addresses.start
    }

    /// A site past every alias of a vacant block. It reuses nothing in place, but nothing can obstruct it.
    pub(super) fn clear_site(&self, gap: BlockId, demand: Demand) -> Option<Site> {
        let block = &self.heap.blocks[gap];
        let last_alias = self.pages.mappings.range(block.range()).next_back();
        let start = last_alias.map_or(block.address, |(address, alias)| address + alias.bytes);
        (start + demand.bytes <= block.end())
            .then_some(Site { first: gap, addresses: start..start + demand.bytes })
    }
}

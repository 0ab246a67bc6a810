//! Carries out a plan: first every driver call, then the bookkeeping, which cannot fail.

use std::ops::Range;

use super::idle::Donor;
use super::plan::{Plan, Source, Step};
use super::table::PageId;
use crate::allocators::interface::MemoryAction;
use crate::allocators::pool::engine::Engine;
use crate::allocators::pool::heap::{BlockId, LaneId, State};
use crate::allocators::pool::miss::{Demand, Shortage};
use crate::allocators::pool::streams::FINISHED;
use crate::device::DeviceResult;

/// Joins ranges that follow one another without a gap.
fn runs(ranges: impl IntoIterator<Item = Range<u64>>) -> Vec<Range<u64>> {
    let mut runs: Vec<Range<u64>> = Vec::new();
    for range in ranges {
        match runs.last_mut() {
            Some(run) if run.end == range.start => run.end = range.end,
            _ => runs.push(range),
        }
    }
    runs
}

impl Engine {
    /// `None` if it would take more than the demand's room.
    pub fn map_pages(&mut self, demand: Demand) -> Result<Option<BlockId>, Shortage> {
        let may_move = self.config.move_pages && self.make_room_for_aliases()?;
        let mut plan = self.plan(demand, may_move);
        if plan.is_none() {
            self.reserve_range(self.heap.lane(demand.lane).arena, demand.bytes)?;
            plan = self.plan(demand, may_move);
        }
        let Some(plan) = plan.filter(|plan| plan.created_bytes <= demand.room_bytes) else { return Ok(None) };

        let lane = demand.lane;
        let mut donors: Vec<Donor> = plan.steps.iter().filter_map(Step::donor).collect();
        let site_blocks = self.blocks_of(&plan.site).filter(|&id| self.heap.blocks[id].state == State::Free);
        let mut claimed: Vec<BlockId> = site_blocks.chain(donors.iter().map(|donor| donor.block)).collect();
        claimed.dedup();
        let mut tick = FINISHED;
        for id in claimed {
            let Some(ordered_tick) = self.order_after(id, lane) else { return Ok(None) };
            tick = tick.max(ordered_tick);
        }
        if let Err(error) = self.map_steps(&plan, self.heap.lane(lane).is_small) {
            // Whatever stays behind is counted as held, and goes with the next release.
            _ = self.release_unused_pages();
            return Err(error.into());
        }

        self.note_loans(&plan);
        self.fence_departures(&plan.steps);
        self.stats.page_moves +=
            plan.steps.iter().filter(|step| matches!(step.source, Source::Move(_))).count() as u64;
        self.vacate(&mut donors);
        let mut id = BlockId::NONE;
        for run in runs(plan.steps.iter().map(Step::range)) {
            id = self.occupy(run, lane, tick);
        }
        Ok(self.claim_site(id, lane, plan.site.addresses))
    }

    fn map_steps(&mut self, plan: &Plan, is_small: bool) -> DeviceResult<()> {
        let new_steps = || plan.steps.iter().filter(|step| !matches!(step.source, Source::Revive(_)));
        for step in new_steps() {
            let page = match step.donor() {
                Some(donor) => donor.page,
                None => self.create_page(step.bytes, is_small)?,
            };
            for (address, _) in self.pages.overlapping(step.range()).collect::<Vec<_>>() {
                self.pages.unmap(address)?;
            }
            self.pages.map(step.address, page)?;
        }
        runs(new_steps().map(Step::range)).into_iter().try_for_each(|run| self.pages.grant_access(run))
    }

    fn create_page(&mut self, bytes: u64, is_small: bool) -> DeviceResult<PageId> {
        let page = self.pages.create(bytes, is_small)?;
        self.stats.reserved_bytes.increase(is_small, bytes);
        self.stats.device_allocations += 1;
        Ok(page)
    }

    /// Takes idle pages out of their blocks. Their mappings stay, as aliases.
    pub(super) fn vacate(&mut self, donors: &mut [Donor]) {
        // Lowest first, since what lies above a cut keeps the block's id.
        donors.sort_unstable_by_key(|donor| donor.address);
        for group in
            donors.chunk_by(|low, high| low.block == high.block && low.address + low.bytes == high.address)
        {
            let (block, last) = (group[0].block, group[group.len() - 1]);
            let (stream, tick) = (self.heap.stream_of(block), self.heap.blocks[block].tick());
            let range = group[0].address..last.address + last.bytes;
            for (_, mapping) in self.pages.mappings.range_mut(range.clone()) {
                mapping.last_use = Some((stream, tick));
            }
            self.make_vacant(block, range);
        }
    }

    /// Makes part of a free block vacant, once its pages have left.
    pub fn make_vacant(&mut self, block: BlockId, range: Range<u64>) {
        let lane = self.heap.lane(self.heap.blocks[block].lane);
        let (arena, handle, bytes) = (lane.arena, lane.handle, range.end - range.start);
        self.private_pools.remove_held(self.heap.arenas[arena].pool, bytes);
        self.emit(MemoryAction::SegmentUnmap, range.start, bytes, handle);
        let id = self.heap.carve(block, arena, range);
        self.heap.make_vacant(id, arena);
    }

    /// Puts the pages mapped in a vacant range to use there, and returns the merged free block.
    pub(super) fn occupy(&mut self, range: Range<u64>, lane: LaneId, tick: u64) -> BlockId {
        let target = self.heap.lane(lane);
        let bytes = range.end - range.start;
        for (&address, mapping) in self.pages.mappings.range(range.clone()) {
            let page = &mut self.pages.pages[mapping.page];
            page.address = Some(address);
            if self.pages.loans.get(&mapping.page).is_some_and(|loan| loan.home == address) {
                self.pages.loans.remove(&mapping.page);
            }
            if page.is_small != target.is_small {
                self.stats.reserved_bytes.transfer(target.is_small, page.bytes);
                page.is_small = target.is_small;
            }
        }
        self.private_pools.add_held(self.heap.arenas[target.arena].pool, bytes);
        self.emit(MemoryAction::SegmentMap, range.start, bytes, target.handle);
        self.heap.fill(range, lane, tick)
    }

    /// Grows a block of `lane` over the other streams' blocks under a site. The lane is ordered after them.
    fn claim_site(&mut self, mut id: BlockId, lane: LaneId, site: Range<u64>) -> Option<BlockId> {
        while self.heap.blocks[id].address > site.start {
            id = self.claim(self.heap.blocks[id].below, lane, u64::MAX)?;
        }
        while self.heap.blocks[id].end() < site.end {
            id = self.claim(self.heap.blocks[id].above, lane, site.end - self.heap.blocks[id].end())?;
        }
        Some(id)
    }
}

//! Gives idle memory back to the driver. Nothing here waits.

use super::engine::Engine;
use super::heap::{ArenaId, BlockId};
use super::miss::Shortage;
use super::pages::PageId;
use super::segments::Segment;
use super::sharing::Reach;
use crate::device::DeviceResult;

impl Engine {
    /// Runs the `garbage_collection_threshold` reclaimer ahead of a growth by `bytes`.
    pub fn collect_garbage(&mut self, bytes: u64) -> Result<(), Shortage> {
        let Some(held_bytes_max) = self.budget.collection_bytes().map(|level| level.saturating_sub(bytes))
        else {
            return Ok(());
        };
        if self.held_bytes() <= held_bytes_max {
            return Ok(());
        }
        if self.heap.arenas[self.general[0]].has_pages {
            let is_cut_short = self.release_idle_pages(&self.general.clone(), held_bytes_max, u64::MAX)?;
            self.collection_owed_tick = is_cut_short.then(|| self.streams.now());
            return Ok(());
        }
        let has_garbage =
            self.idle_blocks_by_age(&self.general).into_iter().any(|id| self.is_idle_segment(id));
        if has_garbage && !self.may_be_capturing() {
            Err(Shortage::Collect { held_bytes_max })
        } else {
            Ok(())
        }
    }

    /// Releases what the last collection had to leave because it was still in use.
    pub fn resume_collection(&mut self) {
        if let (Some(tick), Some(held_bytes_max)) =
            (self.collection_owed_tick, self.budget.collection_bytes())
        {
            let is_cut_short =
                self.release_idle_pages(&self.general.clone(), held_bytes_max, tick) == Ok(true);
            self.collection_owed_tick = is_cut_short.then_some(tick);
        }
    }

    /// The free blocks that could hold a page or be a segment, longest idle first.
    fn idle_blocks_by_age(&self, arenas: &[ArenaId]) -> Vec<BlockId> {
        let bytes_min = self.pages.granularity_bytes;
        let blocks_of = |&arena: &ArenaId| {
            self.heap
                .free_blocks_of_arena(arena, if self.heap.arenas[arena].has_pages { bytes_min } else { 0 })
        };
        let mut ids: Vec<BlockId> = arenas.iter().flat_map(blocks_of).collect();
        ids.sort_by_key(|&id| self.heap.blocks[id].tick());
        ids
    }

    /// Releases pages that were freed by `tick_max`, down to `held_bytes_max`. Returns whether unfinished
    /// work kept it from getting there.
    fn release_idle_pages(
        &mut self,
        arenas: &[ArenaId],
        held_bytes_max: u64,
        tick_max: u64,
    ) -> DeviceResult<bool> {
        let mut is_cut_short = false;
        for id in self.idle_blocks_by_age(arenas) {
            let block = self.heap.blocks[id];
            let pages: Vec<_> = self.pages.movable_within(block.range()).collect();
            if pages.is_empty() || block.tick() > tick_max {
                continue;
            }
            // The block's work follows all work through its pages' aliases, so those may go too.
            if !self.streams.has_finished(self.heap.stream_of(id), block.tick()) {
                is_cut_short = true;
                continue;
            }
            for (address, mapping) in pages {
                if self.held_bytes() <= held_bytes_max {
                    return Ok(false);
                }
                self.pages.unmap(address)?;
                self.make_vacant(id, address..address + mapping.bytes);
                self.destroy_page(mapping.page)?;
            }
        }
        Ok(is_cut_short && self.held_bytes() > held_bytes_max)
    }

    fn destroy_page(&mut self, id: PageId) -> DeviceResult<()> {
        let page = self.pages.destroy(id)?;
        self.stats.reserved_bytes.decrease(page.is_small, page.bytes);
        self.stats.device_frees += 1;
        Ok(())
    }

    /// Releases the pages that a failed driver call left without a use.
    pub fn release_unused_pages(&mut self) -> DeviceResult<()> {
        let unused = self.pages.pages.iter().filter(|(_, page)| page.address.is_none());
        unused.map(|(id, _)| id).collect::<Vec<_>>().into_iter().try_for_each(|id| self.destroy_page(id))
    }

    /// Releases idle pages down to `held_bytes_max`, and adds the idle segments that should go to `detached`,
    /// for the caller to free without the lock. `synchronized_tick` is when a device-wide wait began, if one
    /// has just ended: without it, segments and private pools are left alone.
    pub fn release_idle(
        &mut self,
        held_bytes_max: u64,
        synchronized_tick: Option<u64>,
        detached: &mut Vec<Segment>,
    ) -> DeviceResult<()> {
        self.complete_finished_frees();
        let mut arenas = self.general.to_vec();
        arenas
            .extend(synchronized_tick.into_iter().flat_map(|tick| self.private_pools.abandoned_arenas(tick)));
        for &arena in &arenas {
            if let Some(&lane) = self.heap.arenas[arena].lanes.first() {
                self.close_seams(lane, Reach::Releasing);
            }
        }
        let (paged, plain): (Vec<ArenaId>, Vec<ArenaId>) =
            arenas.iter().partition(|&&arena| self.heap.arenas[arena].has_pages);
        if let Some(tick) = synchronized_tick {
            detached.append(&mut self.segments.orphans);
            let mut held_bytes =
                self.held_bytes() - detached.iter().map(|segment| segment.bytes).sum::<u64>();
            for id in self.idle_blocks_by_age(&plain) {
                let block = self.heap.blocks[id];
                let is_finished =
                    block.tick() <= tick || self.streams.has_finished(self.heap.stream_of(id), block.tick());
                if held_bytes > held_bytes_max && is_finished && self.is_idle_segment(id) {
                    held_bytes -= block.bytes;
                    detached.push(self.detach_segment(id, self.heap.lane(block.lane).arena));
                }
            }
        }
        self.release_unused_pages()?;
        self.release_idle_pages(&paged, held_bytes_max, u64::MAX)?;
        self.unmap_aliases(usize::MAX)?;
        paged.into_iter().try_for_each(|arena| self.unreserve_empty_ranges(arena))?;
        self.forget_empty_pools();
        Ok(())
    }
}

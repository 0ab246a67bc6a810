//! A full check of the pool's bookkeeping, for tests and fuzzing.

use super::engine::Engine;
use super::heap::{Block, BlockId, State};

macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err(format!($($message)+));
        }
    };
}

impl Engine {
    pub fn check_invariants(&mut self) -> Result<(), String> {
        let (mut backed_bytes, mut vacant_bytes, mut free_blocks, mut active_blocks) = (0, 0, 0, 0);
        for (id, block) in self.heap.blocks.iter() {
            self.check_links(id, block)?;
            self.check_backing(block)?;
            match block.state {
                State::Vacant => vacant_bytes += block.bytes,
                _ => backed_bytes += block.bytes,
            }
            free_blocks += usize::from(block.state == State::Free);
            active_blocks += u64::from(!matches!(block.state, State::Free | State::Vacant));
        }
        let mut binned_blocks = 0;
        for (lane, _) in &self.heap.lanes {
            for id in self.heap.free_blocks(lane as u32, 0) {
                let block = &self.heap.blocks[id];
                ensure!(
                    block.state == State::Free && block.lane == lane as u32,
                    "{block:?} is in lane {lane}'s bins"
                );
                binned_blocks += 1;
            }
        }
        ensure!(binned_blocks == free_blocks, "{binned_blocks} of {free_blocks} free blocks are in bins");

        let pages = self.pages.pages.iter().map(|(_, page)| page);
        let paged_bytes: u64 = pages.filter(|page| page.address.is_some()).map(|page| page.bytes).sum();
        let segment_bytes: u64 = self.segments.by_address.values().map(|segment| segment.bytes).sum();
        ensure!(backed_bytes == paged_bytes + segment_bytes, "blocks cover {backed_bytes} bytes of memory");
        ensure!(backed_bytes <= self.held_bytes(), "{backed_bytes} bytes are in blocks, but fewer are held");
        ensure!(
            paged_bytes + vacant_bytes == self.stats.address_space_bytes,
            "blocks do not tile the ranges"
        );
        let lane_blocks: u64 = self.heap.lanes.iter().map(|(_, lane)| lane.active_blocks).sum();
        let counted_blocks = self.stats().active_blocks.all.current;
        ensure!(
            [lane_blocks, counted_blocks] == [active_blocks; 2],
            "{active_blocks} active blocks are miscounted"
        );
        Ok(())
    }

    fn check_links(&self, id: BlockId, block: &Block) -> Result<(), String> {
        let (below, above) = (&self.heap.blocks[block.below], &self.heap.blocks[block.above]);
        ensure!(block.bytes > 0, "{block:?} is empty");
        ensure!(!block.below.is_some() || below.above == id, "{block:?} is not above {below:?}");
        ensure!(
            !block.above.is_some() || (above.below, above.address) == (id, block.end()),
            "{block:?} is not below {above:?}"
        );
        match block.state {
            State::Live | State::Shared => {
                ensure!(self.heap.find_live(block.address) == Some(id), "{block:?} is not in the live table");
                ensure!(
                    self.recorded_streams.contains_key(&id) == (block.state == State::Shared),
                    "{block:?} has the wrong streams"
                );
            }
            State::Free if above.state == State::Free => {
                ensure!(above.lane != block.lane, "{block:?} has not merged with {above:?}");
                ensure!(
                    self.heap.arenas[self.heap.lane(block.lane).arena].may_have_seams,
                    "{block:?} has an unnoticed seam"
                );
            }
            State::Vacant => {
                ensure!(above.state != State::Vacant, "{block:?} has not merged with {above:?}");
                let is_listed =
                    self.heap.arenas.iter().any(|(_, arena)| arena.vacant.get(&block.address) == Some(&id));
                ensure!(is_listed, "{block:?} is in no arena");
            }
            _ => {}
        }
        Ok(())
    }

    /// With the byte totals, this shows that pages in use lie under exactly the blocks that are not vacant.
    fn check_backing(&self, block: &Block) -> Result<(), String> {
        for (address, mapping) in self.pages.overlapping(block.range()) {
            let is_in_use = self.pages.is_in_use(address, &mapping);
            ensure!(
                is_in_use == (block.state != State::Vacant),
                "{block:?} lies on the mapping at {address:#x}"
            );
            ensure!(mapping.is_accessible || !is_in_use, "{block:?} is not accessible");
        }
        Ok(())
    }
}

//! Following a recording: starting from its layout, and breaking ties by its addresses.
//!
//! The model always hands out its own device's addresses. Each segment only remembers its recorded one.

use std::ops::Range;

use super::blocks::{BlockId, Owner, State};
use super::cache::Cache;
use super::model::PytorchModel;
use crate::allocators::error::{Error, Result};
use crate::allocators::interface::{Allocation, PoolId};
use crate::device::Stream;

/// A plain segment, or a run of mapped pages, at its recorded addresses.
pub struct RecordedSegment {
    /// Where it lay.
    pub addresses: Range<u64>,
    /// For a run of pages, where its reserved range starts.
    pub range_start: Option<u64>,
    /// The stream that owns it.
    pub stream: Stream,
    /// The pool that owns it.
    pub pool: PoolId,
    /// Whether it serves requests of up to 1 MiB.
    pub is_small: bool,
    /// Its blocks that are in use, by address, each with its requested size.
    pub blocks: Vec<(Range<u64>, u64)>,
}

impl PytorchModel {
    /// Recreates a segment, and returns an allocation for each of its blocks. Runs of one range must come in
    /// the order of their addresses. After an error the model is of no further use.
    pub fn adopt(&self, segment: &RecordedSegment) -> Result<Vec<Allocation>> {
        let cache = &mut self.state.lock().cache;
        let shelf =
            cache.shelf(Owner { pool: segment.pool, is_small: segment.is_small, stream: segment.stream });
        let mut rest = Some(match segment.range_start {
            Some(range_start) => cache.adopt_pages(shelf, range_start, &segment.addresses)?,
            None => {
                cache.expected_address = Some(segment.addresses.start);
                cache.add_plain(shelf, segment.addresses.end - segment.addresses.start)?
            }
        });
        let adopt_block = |(addresses, requested_bytes): &(Range<u64>, u64)| {
            let id = cache.isolate(rest.ok_or_else(impossible_layout)?, addresses)?;
            rest = cache.blocks[id].next.filter(|&next| cache.blocks[next].state == State::Free);
            Ok(Allocation::at(cache.hand_out(id, *requested_bytes)))
        };
        segment.blocks.iter().map(adopt_block).collect()
    }

    /// Says where the recording put the segment, if any, that the next allocation adds.
    pub fn expect_segment_at(&self, recorded_address: Option<u64>) {
        self.state.lock().cache.expected_address = recorded_address;
    }

    /// A live block's address in the recording's terms, if the recording had its segment.
    pub fn recorded_address(&self, address: u64) -> Option<u64> {
        let cache = &self.state.lock().cache;
        cache.blocks.recorded_address(&cache.blocks[*cache.live.get(&address)?])
    }

    /// Gives back the plain segment at these recorded addresses, and says whether it was there and idle.
    pub fn release_recorded(&self, addresses: Range<u64>) -> Result<bool> {
        let cache = &mut self.state.lock().cache;
        let bytes = addresses.end - addresses.start;
        let same_size = cache
            .blocks
            .shelves
            .iter()
            .flat_map(|s| s.free.at_least(bytes).take_while(|entry| entry.bytes == bytes));
        let found = same_size.map(|entry| entry.id).find(|&id| {
            cache.is_idle_plain_segment(id)
                && cache.blocks.recorded_address(&cache.blocks[id]) == Some(addresses.start)
        });
        Ok(found.map(|id| cache.release_plain(id)).transpose()?.is_some())
    }
}

impl Cache {
    fn adopt_pages(&mut self, shelf: u32, range_start: u64, addresses: &Range<u64>) -> Result<BlockId> {
        let tail = match self.blocks.shelves[shelf as usize].unmapped.last() {
            Some(&(_, tail)) => tail,
            None => {
                self.expected_address = Some(range_start);
                self.reserve_range(shelf)?
            }
        };
        let is_aligned = |address: u64| address.abs_diff(range_start).is_multiple_of(self.page_bytes(shelf));
        if !is_aligned(addresses.start) || !is_aligned(addresses.end) {
            return Err(impossible_layout());
        }
        let id = self.isolate(tail, addresses)?;
        self.blocks.put(id);
        self.map(id, addresses.end - addresses.start)?;
        Ok(id)
    }

    /// Cuts an idle block down to these recorded addresses, and leaves it off its shelf.
    fn isolate(&mut self, id: BlockId, addresses: &Range<u64>) -> Result<BlockId> {
        let start = self.blocks.recorded_address(&self.blocks[id]).ok_or_else(impossible_layout)?;
        if addresses.is_empty() || addresses.start < start || addresses.end - start > self.blocks[id].bytes {
            return Err(impossible_layout());
        }
        self.blocks.take(id);
        if addresses.start > start {
            let head = self.blocks.cut_head(id, addresses.start - start);
            self.blocks.put(head);
        }
        let bytes = addresses.end - addresses.start;
        if bytes < self.blocks[id].bytes {
            let tail = self.blocks.cut_tail(id, bytes);
            self.blocks.put(tail);
        }
        Ok(id)
    }
}

fn impossible_layout() -> Error {
    Error::InvalidArgument("PyTorch cannot have made the recorded layout with these settings".to_owned())
}

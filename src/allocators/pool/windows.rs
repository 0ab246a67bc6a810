//! Reserved addresses outside the segments.
//!
//! A slot cannot get a new page while work may still use the alias that its old page left. Rather than wait for
//! that work, the pool maps the block's pages in a *window* of fresh addresses, and the program uses those. The
//! block keeps its place in its segment, so no later choice of address changes.

use std::collections::BTreeMap;
use std::ops::Range;

use rustc_hash::FxHashMap;

use super::heap::BlockId;

#[derive(Default)]
pub struct Windows {
    /// Their ends, by their starts. A segment's addresses come here too, on their way back to the driver.
    ends: BTreeMap<u64, u64>,
    /// Where the program sees each block that it uses through a window, until the free completes.
    addresses: FxHashMap<BlockId, u64>,
    /// The same the other way round, until the free.
    live: FxHashMap<u64, BlockId>,
}

impl Windows {
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = Range<u64>> {
        self.ends.iter().map(|(&start, &end)| start..end)
    }

    pub fn containing(&self, address: u64) -> Option<Range<u64>> {
        let (&start, &end) = self.ends.range(..=address).next_back()?;
        (address < end).then_some(start..end)
    }

    pub fn add(&mut self, addresses: Range<u64>) {
        self.ends.insert(addresses.start, addresses.end);
    }

    pub fn remove(&mut self, address: u64) {
        self.ends.remove(&address);
    }

    pub fn open(&mut self, block: BlockId, address: u64) {
        self.addresses.insert(block, address);
        self.live.insert(address, block);
    }

    pub fn blocks(&self) -> impl Iterator<Item = (BlockId, u64)> {
        self.addresses.iter().map(|(&block, &address)| (block, address))
    }

    pub fn address_of(&self, block: BlockId) -> Option<u64> {
        self.addresses.get(&block).copied()
    }

    pub fn find_live(&self, address: u64) -> Option<BlockId> {
        self.live.get(&address).copied()
    }

    pub fn withdraw(&mut self, address: u64) -> Option<BlockId> {
        self.live.remove(&address)
    }

    /// Returns the address that the block had, if it was in a window.
    pub fn close(&mut self, block: BlockId) -> Option<u64> {
        self.addresses.remove(&block)
    }
}

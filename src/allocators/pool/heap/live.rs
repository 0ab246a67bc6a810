//! Finds a live block by its address: a hash table chained through the blocks' own links.

use super::block::{Block, BlockId};

pub struct LiveTable {
    /// A power of two of them, and at least as many as there are blocks.
    buckets: Vec<BlockId>,
    len: usize,
}

impl Default for LiveTable {
    fn default() -> Self {
        Self { buckets: vec![BlockId::NONE; 4096], len: 0 }
    }
}

impl LiveTable {
    #[inline(always)]
    fn bucket(&self, address: u64) -> usize {
        // Fibonacci hashing spreads the evenly spaced addresses that equal sizes produce.
        let hash = (address >> 9).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (((hash >> 32) * self.buckets.len() as u64) >> 32) as usize
    }

    #[inline(always)]
    pub fn insert(&mut self, blocks: &mut [Block], id: BlockId) {
        if self.len == self.buckets.len() {
            self.grow(blocks);
        }
        self.len += 1;
        self.link(blocks, id);
    }

    #[inline(always)]
    fn link(&mut self, blocks: &mut [Block], id: BlockId) {
        let block = &mut blocks[id];
        let bucket = self.bucket(block.address);
        block.right = std::mem::replace(&mut self.buckets[bucket], id);
    }

    #[cold]
    fn grow(&mut self, blocks: &mut [Block]) {
        let doubled = vec![BlockId::NONE; 2 * self.buckets.len()];
        for mut id in std::mem::replace(&mut self.buckets, doubled) {
            while id.is_some() {
                let next = blocks[id].right;
                self.link(blocks, id);
                id = next;
            }
        }
    }

    pub fn find(&self, blocks: &[Block], address: u64) -> Option<BlockId> {
        let chain =
            std::iter::successors(Some(self.buckets[self.bucket(address)]), |&id| Some(blocks[id].right));
        chain.take_while(|id| id.is_some()).find(|&id| blocks[id].address == address)
    }

    #[inline(always)]
    pub fn remove(&mut self, blocks: &mut [Block], address: u64) -> Option<BlockId> {
        let bucket = self.bucket(address);
        let (mut previous, mut id) = (BlockId::NONE, self.buckets[bucket]);
        while id.is_some() {
            let next = blocks[id].right;
            if blocks[id].address == address {
                if previous.is_some() {
                    blocks[previous].right = next;
                } else {
                    self.buckets[bucket] = next;
                }
                self.len -= 1;
                return Some(id);
            }
            (previous, id) = (id, next);
        }
        None
    }
}

//! Finds the lowest vacant block of a segment that may have room, without looking at the others.

use super::block::BlockId;

/// For each slot that starts a vacant block, a length that the run of idle blocks around it does not exceed.
#[derive(Default)]
pub struct Gaps {
    /// A power of two of them.
    blocks: Vec<BlockId>,
    /// Node `n` holds the larger of nodes `2n` and `2n + 1`. The second half are the slots.
    longest_bytes: Vec<u64>,
}

impl Gaps {
    pub fn set(&mut self, slot: usize, block: BlockId, bytes_max: u64) {
        if slot >= self.blocks.len() {
            self.grow((slot + 1).next_power_of_two());
        }
        self.blocks[slot] = block;
        let mut node = self.blocks.len() + slot;
        self.longest_bytes[node] = bytes_max;
        while node > 1 {
            node /= 2;
            self.refresh(node);
        }
    }

    pub fn remove(&mut self, slot: usize) {
        self.set(slot, BlockId::NONE, 0);
    }

    pub fn first_with(&self, bytes: u64) -> Option<BlockId> {
        let mut node = self.longest_bytes.get(1).filter(|&&longest| longest >= bytes).map(|_| 1)?;
        while node < self.blocks.len() {
            node = 2 * node + usize::from(self.longest_bytes[2 * node] < bytes);
        }
        Some(self.blocks[node - self.blocks.len()])
    }

    fn refresh(&mut self, node: usize) {
        self.longest_bytes[node] = self.longest_bytes[2 * node].max(self.longest_bytes[2 * node + 1]);
    }

    fn grow(&mut self, slots: usize) {
        let old = self.longest_bytes.split_off(self.blocks.len());
        self.blocks.resize(slots, BlockId::NONE);
        self.longest_bytes = vec![0; 2 * slots];
        self.longest_bytes[slots..slots + old.len()].copy_from_slice(&old);
        (1..slots).rev().for_each(|node| self.refresh(node));
    }
}

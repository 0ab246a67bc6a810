//! An arena's free blocks, in order of size and then of address.
//!
//! Sizes below 64 KiB have a bin each. Above that, each doubling has 64 bins. Two levels of bitmap find the next
//! occupied bin in constant time. Most bins hold one block; a crowded one is a tree (a treap), so it stays quick.

use super::block::{Block, BlockId};
use crate::allocators::interface::ALIGNMENT_BYTES;

const ROW_BINS: usize = 64;
const ROWS: usize = 32;
const BINS: usize = ROWS * ROW_BINS;

/// Size and address.
type Key = (u64, u64);

/// Monotonic in `bytes`. Everything from 64 TiB up shares the last bin.
#[inline(always)]
fn bin_of(bytes: u64) -> usize {
    let units = bytes / ALIGNMENT_BYTES;
    let shift = (units | ROW_BINS as u64).ilog2() - ROW_BINS.ilog2();
    (shift as usize * ROW_BINS + (units >> shift) as usize).min(BINS - 1)
}

#[inline(always)]
fn key_of(blocks: &[Block], id: BlockId) -> Key {
    (blocks[id].bytes, blocks[id].address)
}

pub struct Bins {
    /// Bit `r` is set if and only if `rows[r] != 0`.
    occupied_rows: u64,
    /// Bit `c` of `rows[r]` is set if and only if bin `r * ROW_BINS + c` has a block.
    rows: [u64; ROWS],
    roots: [BlockId; BINS],
}

impl Default for Bins {
    fn default() -> Self {
        Self { occupied_rows: 0, rows: [0; ROWS], roots: [BlockId::NONE; BINS] }
    }
}

impl Bins {
    #[inline(always)]
    pub fn insert(&mut self, blocks: &mut [Block], id: BlockId) {
        let block = &mut blocks[id];
        let bin = bin_of(block.bytes);
        (block.left, block.right, block.bin) = (BlockId::NONE, BlockId::NONE, bin as u16);
        let root = self.roots[bin];
        self.roots[bin] = if root.is_some() { tree_with(blocks, root, id) } else { id };
        self.rows[bin / ROW_BINS] |= 1 << (bin % ROW_BINS);
        self.occupied_rows |= 1 << (bin / ROW_BINS);
    }

    #[inline(always)]
    pub fn remove(&mut self, blocks: &mut [Block], id: BlockId) {
        let block = &blocks[id];
        let bin = usize::from(block.bin) % BINS;
        let is_alone = !block.left.is_some() & !block.right.is_some() & (self.roots[bin] == id);
        if !is_alone {
            self.roots[bin] = tree_without(blocks, self.roots[bin], id);
            return;
        }
        self.roots[bin] = BlockId::NONE;
        let row = &mut self.rows[bin / ROW_BINS];
        *row &= !(1 << (bin % ROW_BINS));
        self.occupied_rows &= !(u64::from(*row == 0) << (bin / ROW_BINS));
    }

    /// The first occupied bin after `bin`.
    #[inline(always)]
    fn occupied_after(&self, bin: usize) -> Option<usize> {
        let row = bin / ROW_BINS;
        let columns = self.rows[row % ROWS] & (!1 << (bin % ROW_BINS));
        if columns != 0 {
            return Some(row * ROW_BINS + columns.trailing_zeros() as usize);
        }
        let rows = self.occupied_rows & (!1 << row);
        let row = rows.trailing_zeros() as usize % ROWS;
        (rows != 0).then(|| row * ROW_BINS + self.rows[row].trailing_zeros() as usize)
    }

    #[inline(always)]
    fn first_from(&self, blocks: &[Block], key: Key) -> Option<BlockId> {
        let bin = bin_of(key.0);
        let (mut id, mut found) = (self.roots[bin], BlockId::NONE);
        while id.is_some() {
            let block = &blocks[id];
            (found, id) =
                if (block.bytes, block.address) >= key { (id, block.left) } else { (found, block.right) };
        }
        if !found.is_some() {
            found = self.roots[self.occupied_after(bin)? % BINS];
            while blocks[found].left.is_some() {
                found = blocks[found].left;
            }
        }
        Some(found)
    }

    /// The smallest block of at least `bytes`, and the lowest of those.
    #[inline(always)]
    pub fn smallest(&self, blocks: &[Block], bytes: u64) -> Option<BlockId> {
        self.first_from(blocks, (bytes, 0))
    }

    #[inline(always)]
    pub fn after(&self, blocks: &[Block], id: BlockId) -> Option<BlockId> {
        self.first_from(blocks, (blocks[id].bytes, blocks[id].address + 1))
    }

    pub fn at_least<'a>(&'a self, blocks: &'a [Block], bytes: u64) -> impl Iterator<Item = BlockId> + 'a {
        std::iter::successors(self.smallest(blocks, bytes), |&id| self.after(blocks, id))
    }

    pub fn largest_bytes(&self, blocks: &[Block]) -> u64 {
        let Some(row) = self.occupied_rows.checked_ilog2() else { return 0 };
        let mut id = self.roots[row as usize * ROW_BINS + self.rows[row as usize].ilog2() as usize];
        while blocks[id].right.is_some() {
            id = blocks[id].right;
        }
        blocks[id].bytes
    }
}

// Each tree is ordered by key, and a parent's scrambled id is above its children's, which keeps it shallow.

fn tree_with(blocks: &mut [Block], root: BlockId, id: BlockId) -> BlockId {
    let key = key_of(blocks, id);
    if !root.is_some() || id.scrambled() > root.scrambled() {
        (blocks[id].left, blocks[id].right) = split(blocks, root, key);
        return id;
    }
    if key < key_of(blocks, root) {
        blocks[root].left = tree_with(blocks, blocks[root].left, id);
    } else {
        blocks[root].right = tree_with(blocks, blocks[root].right, id);
    }
    root
}

fn tree_without(blocks: &mut [Block], root: BlockId, id: BlockId) -> BlockId {
    if root == id {
        return join(blocks, blocks[id].left, blocks[id].right);
    }
    if key_of(blocks, id) < key_of(blocks, root) {
        blocks[root].left = tree_without(blocks, blocks[root].left, id);
    } else {
        blocks[root].right = tree_without(blocks, blocks[root].right, id);
    }
    root
}

/// The trees below and above `key`.
fn split(blocks: &mut [Block], root: BlockId, key: Key) -> (BlockId, BlockId) {
    if !root.is_some() {
        (root, root)
    } else if key_of(blocks, root) < key {
        let (low, high) = split(blocks, blocks[root].right, key);
        blocks[root].right = low;
        (root, high)
    } else {
        let (low, high) = split(blocks, blocks[root].left, key);
        blocks[root].left = high;
        (low, root)
    }
}

fn join(blocks: &mut [Block], low: BlockId, high: BlockId) -> BlockId {
    if !low.is_some() || !high.is_some() {
        low.max(high)
    } else if low.scrambled() > high.scrambled() {
        blocks[low].right = join(blocks, blocks[low].right, high);
        low
    } else {
        blocks[high].left = join(blocks, low, blocks[high].left);
        high
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::super::block::Blocks;
    use super::*;
    use crate::support::units::{GIB, KIB, MIB};

    #[test]
    fn bins_rise_one_at_a_time_and_are_exact_below_64_kib() {
        for bytes in (ALIGNMENT_BYTES..64 * MIB).step_by(ALIGNMENT_BYTES as usize) {
            let step = bin_of(bytes + ALIGNMENT_BYTES) - bin_of(bytes);
            assert!(step == 1 || (step == 0 && bytes >= 64 * KIB), "{bytes}");
        }
        assert_eq!(bin_of(u64::MAX), BINS - 1);
    }

    #[test]
    fn crowded_bins_agree_with_a_sorted_map() {
        let (mut bins, mut blocks, mut sorted) = (Bins::default(), Blocks::default(), BTreeMap::new());
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..4000 {
            let bytes = [KIB, MIB, GIB][random.usize(..3)] + 512 * random.u64(..6);
            let found = bins.smallest(blocks.nodes(), bytes);
            assert_eq!(found, sorted.range((bytes, 0)..).next().map(|(_, &id)| id));
            if let Some(id) = found.filter(|_| random.u8(..5) < 2) {
                bins.remove(blocks.edit().nodes, id);
                sorted.remove(&key_of(blocks.nodes(), id));
                blocks.edit().remove(id);
            } else {
                let id = blocks.edit_to_add().add(Block {
                    bytes,
                    address: random.u64(..1 << 50),
                    ..Block::default()
                });
                bins.insert(blocks.edit().nodes, id);
                sorted.insert(key_of(blocks.nodes(), id), id);
            }
        }
        assert!(bins.at_least(blocks.nodes(), 0).eq(sorted.values().copied()));
        assert_eq!(bins.largest_bytes(blocks.nodes()), sorted.last_key_value().unwrap().0.0);
    }
}

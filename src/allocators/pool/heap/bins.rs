//! Size-class bins over free blocks. They index blocks; they never round a request.
//!
//! Sizes below 64 KiB have a bin each. Above that, each doubling has 64 bins, so the blocks of one bin
//! differ by under 1.6%. Two levels of bitmap find the next occupied bin in constant time.

use super::block::{BlockId, Blocks};
use crate::allocators::interface::ALIGNMENT_BYTES;

const ROW_BINS: usize = 64;
const ROWS: usize = 32;
const BINS: usize = ROWS * ROW_BINS;
/// How many blocks of a bin the fast path compares. A miss looks at the rest.
const SCAN_BLOCKS_MAX: usize = 8;

/// Monotonic in `bytes`. Everything from 64 TiB up shares the last bin.
#[inline(always)]
fn bin_of(bytes: u64) -> usize {
    let units = bytes / ALIGNMENT_BYTES;
    let shift = (units | ROW_BINS as u64).ilog2() - ROW_BINS.ilog2();
    (shift as usize * ROW_BINS + (units >> shift) as usize).min(BINS - 1)
}

#[inline(always)]
fn best_in_bin(blocks: &Blocks, head: BlockId, bytes: u64, by_address: bool) -> Option<BlockId> {
    let (mut best, mut best_key) = (None, (u64::MAX, 0));
    let (mut id, mut blocks_left) = (head, SCAN_BLOCKS_MAX);
    while id.is_some() && blocks_left > 0 {
        let block = &blocks[id];
        if block.bytes == bytes && !by_address {
            return Some(id);
        }
        if block.bytes >= bytes && (block.bytes, block.address) < best_key {
            (best, best_key) = (Some(id), (block.bytes, block.address));
        }
        (id, blocks_left) = (block.next, blocks_left - 1);
    }
    best
}

pub struct Bins {
    /// Bit `r` is set if and only if `rows[r] != 0`.
    occupied_rows: u64,
    /// Bit `c` of `rows[r]` is set if and only if bin `r * ROW_BINS + c` has a block.
    rows: [u64; ROWS],
    heads: [BlockId; BINS],
}

impl Default for Bins {
    fn default() -> Self {
        Self { occupied_rows: 0, rows: [0; ROWS], heads: [BlockId::NONE; BINS] }
    }
}

impl Bins {
    #[inline(always)]
    pub fn insert(&mut self, blocks: &mut Blocks, id: BlockId) {
        let block = &mut blocks[id];
        let bin = bin_of(block.bytes);
        let head = std::mem::replace(&mut self.heads[bin], id);
        (block.previous, block.next, block.bin) = (BlockId::NONE, head, bin as u16);
        blocks[head].previous = id;
        self.rows[bin / ROW_BINS] |= 1 << (bin % ROW_BINS);
        self.occupied_rows |= 1 << (bin / ROW_BINS);
    }

    /// Moves a block whose size has changed, if that changes its bin.
    #[inline(always)]
    pub fn refile(&mut self, blocks: &mut Blocks, id: BlockId) {
        if bin_of(blocks[id].bytes) != usize::from(blocks[id].bin) {
            self.remove(blocks, id);
            self.insert(blocks, id);
        }
    }

    #[inline(always)]
    pub fn remove(&mut self, blocks: &mut Blocks, id: BlockId) {
        let block = &blocks[id];
        let (previous, next, bin) = (block.previous, block.next, usize::from(block.bin) % BINS);
        blocks[next].previous = previous;
        if previous.is_some() {
            blocks[previous].next = next;
            return;
        }
        self.heads[bin] = next;
        let row = &mut self.rows[bin / ROW_BINS];
        *row &= !(u64::from(!next.is_some()) << (bin % ROW_BINS));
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

    /// A block of at least `bytes`, and within a bin's width of the smallest, in constant time.
    ///
    /// With `by_address`, the lowest of equal blocks wins rather than the last freed. The choice then does
    /// not depend on history, so a step that starts from the same layout repeats exactly.
    #[inline(always)]
    pub fn best_fit(&self, blocks: &Blocks, bytes: u64, by_address: bool) -> Option<BlockId> {
        let bin = bin_of(bytes);
        if let Some(id) = best_in_bin(blocks, self.heads[bin], bytes, by_address) {
            return Some(id);
        }
        let head = self.heads[self.occupied_after(bin)? % BINS];
        if by_address && blocks[head].next.is_some() {
            best_in_bin(blocks, head, bytes, true)
        } else {
            Some(head)
        }
    }

    /// Every block of at least `bytes`, by rising bin.
    pub fn at_least<'a>(&'a self, blocks: &'a Blocks, bytes: u64) -> impl Iterator<Item = BlockId> + 'a {
        std::iter::successors(Some(bin_of(bytes)), |&bin| self.occupied_after(bin))
            .flat_map(|bin| blocks.list(self.heads[bin]))
            .filter(move |&id| blocks[id].bytes >= bytes)
    }

    pub fn largest_bytes(&self, blocks: &Blocks) -> u64 {
        let Some(row) = self.occupied_rows.checked_ilog2() else { return 0 };
        let bin = row as usize * ROW_BINS + self.rows[row as usize].ilog2() as usize;
        // In a bin of one size, the head speaks for all.
        let compared = if bin < 2 * ROW_BINS { 1 } else { usize::MAX };
        blocks.list(self.heads[bin]).take(compared).map(|id| blocks[id].bytes).max().unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::super::block::Block;
    use super::*;
    use crate::support::units::{GIB, KIB, MIB};

    fn holding(sizes: &[u64]) -> (Bins, Blocks) {
        let (mut bins, mut blocks) = (Bins::default(), Blocks::default());
        for &bytes in sizes {
            let id = blocks.add(Block { bytes, ..Block::default() });
            bins.insert(&mut blocks, id);
        }
        (bins, blocks)
    }

    #[test]
    fn bins_rise_one_at_a_time_and_are_exact_below_64_kib() {
        for bytes in (ALIGNMENT_BYTES..64 * MIB).step_by(ALIGNMENT_BYTES as usize) {
            let step = bin_of(bytes + ALIGNMENT_BYTES) - bin_of(bytes);
            assert!(step == 1 || (step == 0 && bytes >= 64 * KIB), "{bytes}");
        }
        assert_eq!(bin_of(u64::MAX), BINS - 1);
    }

    #[test]
    fn the_exact_size_wins_within_its_bin() {
        let (bins, blocks) = holding(&[GIB + 1024, GIB + 2048, GIB + 512, 2 * GIB]);
        let found = |bytes| bins.best_fit(&blocks, bytes, true).map(|id| blocks[id].bytes);
        assert_eq!(found(GIB + 1024), Some(GIB + 1024));
        assert_eq!(found(GIB + 1536), Some(GIB + 2048));
        assert_eq!(found(GIB + 2560), Some(2 * GIB));
        assert_eq!(found(2 * GIB + 512), None);
        assert_eq!(bins.largest_bytes(&blocks), 2 * GIB);
    }

    #[test]
    fn the_full_search_finds_a_block_behind_a_crowd() {
        let mut sizes = vec![GIB; 100];
        sizes[0] = GIB + 512;
        let (bins, blocks) = holding(&sizes);
        assert_eq!(bins.at_least(&blocks, GIB + 512).count(), 1);
    }
}

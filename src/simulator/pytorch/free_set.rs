//! An ordered set of free blocks.

use std::collections::BTreeSet;

pub type BlockId = u32;

/// Most blocks leave the set again within a few operations, and so never reach the tree.
const RECENT_MAX: usize = 8;

/// Ordered by size, then rank. Two blocks can share both, once a replay has parted from its recording.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Entry {
    pub bytes: u64,
    pub rank: u64,
    pub id: BlockId,
}

#[derive(Default)]
pub struct FreeSet {
    /// In no order.
    recent: Vec<Entry>,
    older: BTreeSet<Entry>,
    evictions: usize,
}

impl FreeSet {
    #[inline]
    pub fn insert(&mut self, entry: Entry) {
        if self.recent.len() < RECENT_MAX {
            return self.recent.push(entry);
        }
        self.evictions += 1;
        self.older.insert(std::mem::replace(&mut self.recent[self.evictions % RECENT_MAX], entry));
    }

    #[inline]
    pub fn remove(&mut self, entry: Entry) {
        match self.recent.iter().position(|recent| recent.id == entry.id) {
            Some(index) => _ = self.recent.swap_remove(index),
            None => _ = self.older.remove(&entry),
        }
    }

    /// The entries of at least this size, in order.
    #[inline]
    pub fn at_least(&self, bytes: u64) -> impl Iterator<Item = Entry> {
        let mut least = Entry { bytes, rank: 0, id: 0 };
        std::iter::from_fn(move || {
            let mut first = self.older.range(least..).next();
            for entry in &self.recent {
                if *entry >= least && first.is_none_or(|first| entry < first) {
                    first = Some(entry);
                }
            }
            least = Entry { id: first?.id + 1, ..*first? };
            first.copied()
        })
    }

    pub fn largest_bytes(&self) -> Option<u64> {
        self.recent.iter().chain(self.older.last()).map(|entry| entry.bytes).max()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_a_sorted_list() {
        let (mut set, mut list, mut random) = (FreeSet::default(), Vec::new(), fastrand::Rng::with_seed(0));
        for id in 0..1000 {
            if random.usize(..if id < 500 { 100 } else { 10 }) < list.len() {
                set.remove(list.remove(random.usize(..list.len())));
            } else {
                list.push(Entry { bytes: random.u64(..20), rank: random.u64(..3), id });
                set.insert(list[list.len() - 1]);
                list.sort();
            }
            let bytes = random.u64(..22);
            assert!(set.at_least(bytes).eq(list.iter().copied().filter(|entry| entry.bytes >= bytes)));
            assert_eq!(set.largest_bytes(), list.last().map(|entry| entry.bytes));
        }
    }
}

//! Which of a region's addresses belong to segments.

use std::collections::BTreeMap;
use std::ops::Range;

/// One reservation, handed out from the low end so that segments share pages.
#[derive(Default)]
pub struct Space {
    pub addresses: Range<u64>,
    /// From start to end, merged with their neighbours.
    vacant: BTreeMap<u64, u64>,
}

impl Space {
    pub fn new(addresses: Range<u64>) -> Self {
        Self { vacant: BTreeMap::from([(addresses.start, addresses.end)]), addresses }
    }

    pub fn take(&mut self, bytes: u64) -> Option<Range<u64>> {
        let (&start, &end) = self.vacant.iter().find(|&(start, end)| end - start >= bytes)?;
        self.vacant.remove(&start);
        if start + bytes < end {
            self.vacant.insert(start + bytes, end);
        }
        Some(start..start + bytes)
    }

    pub fn give_back(&mut self, Range { start, end }: Range<u64>) {
        let end = self.vacant.remove(&end).unwrap_or(end);
        let before = self.vacant.range(..start).next_back().filter(|&(_, &its_end)| its_end == start);
        self.vacant.insert(before.map_or(start, |(&its_start, _)| its_start), end);
    }

    pub fn is_vacant(&self, addresses: &Range<u64>) -> bool {
        self.vacant.range(..=addresses.start).next_back().is_some_and(|(_, &end)| end >= addresses.end)
    }

    /// The gapless runs of segments, in order.
    pub fn taken(&self) -> impl Iterator<Item = Range<u64>> {
        let starts = [&self.addresses.start].into_iter().chain(self.vacant.values());
        let ends = self.vacant.keys().chain([&self.addresses.end]);
        starts.zip(ends).map(|(&start, &end)| start..end).filter(|run| !run.is_empty())
    }
}

//! Hands out virtual addresses. They ascend, so that runs repeat exactly.

use super::ranges::RangeMap;

/// What page sizes and mapped addresses are multiples of.
pub const GRANULE_BYTES: u64 = 2 << 20;

pub struct AddressSpace {
    next: u64,
    end: u64,
    /// Merged with their neighbours.
    freed: RangeMap<()>,
    prefers_freed: bool,
}

impl AddressSpace {
    pub fn new(start: u64, bytes: u64, prefers_freed: bool) -> Self {
        let next = start.next_multiple_of(GRANULE_BYTES);
        Self { next, end: start + bytes, freed: RangeMap::default(), prefers_freed }
    }

    pub fn take(&mut self, bytes: u64, alignment_bytes: u64) -> Option<u64> {
        let bytes = bytes.checked_next_multiple_of(GRANULE_BYTES)?;
        let alignment_bytes = alignment_bytes.max(GRANULE_BYTES);
        if self.prefers_freed {
            self.take_freed(bytes, alignment_bytes).or_else(|| self.take_fresh(bytes, alignment_bytes))
        } else {
            self.take_fresh(bytes, alignment_bytes).or_else(|| self.take_freed(bytes, alignment_bytes))
        }
    }

    pub fn give_back(&mut self, mut start: u64, bytes: u64) {
        let mut end = start + bytes.next_multiple_of(GRANULE_BYTES);
        end += self.freed.remove(end).map_or(0, |(after_bytes, ())| after_bytes);
        start = self.freed.containing(start - 1).map_or(start, |(before, ..)| before);
        self.freed.insert(start, end - start, ());
    }

    fn take_fresh(&mut self, bytes: u64, alignment_bytes: u64) -> Option<u64> {
        let start = fit(self.next, self.end, bytes, alignment_bytes)?;
        self.next = start + bytes;
        Some(start)
    }

    fn take_freed(&mut self, bytes: u64, alignment_bytes: u64) -> Option<u64> {
        let start =
            self.freed.iter().find_map(|(at, room, ())| fit(at, at + room, bytes, alignment_bytes))?;
        self.freed.cut(start, bytes, |()| {});
        Some(start)
    }
}

fn fit(from: u64, to: u64, bytes: u64, alignment_bytes: u64) -> Option<u64> {
    let start = from.checked_next_multiple_of(alignment_bytes)?;
    (start.checked_add(bytes)? <= to).then_some(start)
}

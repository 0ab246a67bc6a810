//! Maps from disjoint address ranges to values.

use std::collections::BTreeMap;

pub struct RangeMap<T>(BTreeMap<u64, (u64, T)>);

impl<T> Default for RangeMap<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T> RangeMap<T> {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn insert(&mut self, start: u64, bytes: u64, value: T) {
        self.0.insert(start, (bytes, value));
    }

    /// The size and value of the range that starts exactly here.
    pub fn get(&self, start: u64) -> Option<(u64, &T)> {
        self.0.get(&start).map(|(bytes, value)| (*bytes, value))
    }

    pub fn get_mut(&mut self, start: u64) -> Option<(u64, &mut T)> {
        self.0.get_mut(&start).map(|(bytes, value)| (*bytes, value))
    }

    pub fn remove(&mut self, start: u64) -> Option<(u64, T)> {
        self.0.remove(&start)
    }

    pub fn iter(&self) -> impl Iterator<Item = (u64, u64, &T)> {
        self.0.iter().map(|(start, (bytes, value))| (*start, *bytes, value))
    }

    /// The start, size and value of the last range that shares a byte with the given one.
    pub fn last_overlap(&self, start: u64, bytes: u64) -> Option<(u64, u64, &T)> {
        let (&found, (found_bytes, value)) = self.0.range(..start.saturating_add(bytes)).next_back()?;
        (bytes > 0 && found + found_bytes > start).then_some((found, *found_bytes, value))
    }

    /// The values of all ranges that share a byte with the given one.
    pub fn overlapping(&self, start: u64, bytes: u64) -> impl Iterator<Item = &T> {
        let earlier = self.0.range(..start.saturating_add(bytes)).rev();
        earlier
            .take_while(move |&(found, (found_bytes, _))| found + found_bytes > start)
            .map(|(_, (_, value))| value)
    }

    pub fn containing(&self, address: u64) -> Option<(u64, u64, &T)> {
        self.last_overlap(address, 1)
    }

    pub fn overlaps(&self, start: u64, bytes: u64) -> bool {
        self.last_overlap(start, bytes).is_some()
    }
}

impl<T: Clone> RangeMap<T> {
    /// Cuts a range out of the map, showing `visit` the value of each entry that loses bytes.
    pub fn cut(&mut self, start: u64, bytes: u64, mut visit: impl FnMut(&T)) {
        let end = start + bytes;
        while let Some((found, found_bytes, value)) = self.last_overlap(start, bytes) {
            visit(value);
            if found + found_bytes > end {
                let rest = value.clone();
                self.insert(end, found + found_bytes - end, rest);
            }
            if found < start {
                self.0.entry(found).and_modify(|entry| entry.0 = start - found);
            } else {
                self.0.remove(&found);
            }
            if found <= start {
                return;
            }
        }
    }
}

//! Pins, which keep memory at its addresses even while it is idle.

use std::ops::Range;

use super::engine::Engine;
use crate::allocators::error::{Error, Result};

impl Engine {
    /// Adds a pin to, or takes one from, every page or the segment behind `addresses`.
    pub fn change_pins(&mut self, addresses: Range<u64>, change: i64) -> Result<()> {
        let refusal = |what| {
            Error::InvalidArgument(format!("{:#x}..{:#x} is not {what}", addresses.start, addresses.end))
        };
        if addresses.is_empty() {
            return Ok(());
        }
        if let Some(segment) = self.segments.containing(&addresses) {
            segment.pins = segment.pins.checked_add_signed(change).ok_or_else(|| refusal("pinned"))?;
            return Ok(());
        }
        let (mut covered_end, mut pins) = (addresses.start, Vec::new());
        for (address, mapping) in self.pages.overlapping(addresses.clone()) {
            if address <= covered_end && self.pages.is_in_use(address, &mapping) {
                covered_end = address + mapping.bytes;
                let count = self.pages.pages[mapping.page].pins.checked_add_signed(change);
                pins.push((mapping.page, count.ok_or_else(|| refusal("pinned"))?));
            }
        }
        if covered_end < addresses.end {
            return Err(refusal("memory of this allocator"));
        }
        pins.into_iter().for_each(|(page, count)| self.pages.pages[page].pins = count);
        Ok(())
    }
}

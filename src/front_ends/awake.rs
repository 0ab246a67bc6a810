//! How much of what a pool holds has memory behind it. Regions sleep, and so do the segments that vLLM and
//! torch_memory_saver unmap, while the pool goes on counting them.

use std::ops::Range;
use std::sync::Arc;

use once_cell::sync::Lazy;
use parking_lot::Mutex;
use rangemap::RangeSet;

use super::service::DEVICES_MAX;
use super::{global, regions};
use crate::allocators::interface::{MemoryAction, MemoryEvent, Observer};

static COUNTS: [Lazy<Mutex<Count>>; DEVICES_MAX] = [const { Lazy::new(Mutex::default) }; DEVICES_MAX];

#[derive(Default)]
struct Count {
    held_bytes: u64,
    /// The pool's addresses that other code has unmapped.
    unmapped: RangeSet<u64>,
    figures: Figures,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Figures {
    pub sleeping_bytes: u64,
    pub peak_sleeping_bytes: u64,
    pub peak_awake_bytes: u64,
}

fn change(device: usize, change: impl FnOnce(&mut Count)) -> Figures {
    let (of_regions, count) = (regions::sleeping_bytes(device), &mut *COUNTS[device].lock());
    change(count);
    let figures = &mut count.figures;
    figures.sleeping_bytes =
        of_regions + count.unmapped.iter().map(|range| range.end - range.start).sum::<u64>();
    figures.peak_sleeping_bytes = figures.peak_sleeping_bytes.max(figures.sleeping_bytes);
    figures.peak_awake_bytes =
        figures.peak_awake_bytes.max(count.held_bytes.saturating_sub(figures.sleeping_bytes));
    *figures
}

pub(super) fn figures(device: usize) -> Figures {
    change(device, |_| {})
}

/// After a region has gone to sleep, or woken.
pub(super) fn recount_all() {
    global::devices().for_each(|device| _ = figures(device));
}

/// Whether `address` is held and has no memory behind it.
pub(super) fn sleeps_at(device: usize, address: u64) -> bool {
    regions::sleeps_at(device, address) || COUNTS[device].lock().unmapped.contains(&address)
}

/// Says that other code has mapped or unmapped some addresses, which need not be a pool's.
pub(super) fn note_foreign_mapping(addresses: Range<u64>, is_mapped: bool) {
    let owns = |&device: &usize| {
        global::existing(device).is_ok_and(|it| it.is_some_and(|it| it.owns(addresses.start)))
    };
    if let Some(device) = global::devices().find(owns).filter(|_| !addresses.is_empty()) {
        change(device, |count| {
            if is_mapped { count.unmapped.remove(addresses) } else { count.unmapped.insert(addresses) }
        });
    }
}

pub(super) fn observer(device: usize) -> Arc<dyn Observer> {
    Arc::new(HeldObserver(device))
}

struct HeldObserver(usize);

impl Observer for HeldObserver {
    fn observe(&self, MemoryEvent { action, address, bytes, .. }: MemoryEvent) {
        change(self.0, |count| match action {
            MemoryAction::SegmentAlloc | MemoryAction::SegmentMap => count.held_bytes += bytes,
            MemoryAction::SegmentFree | MemoryAction::SegmentUnmap if bytes > 0 => {
                count.held_bytes = count.held_bytes.saturating_sub(bytes);
                count.unmapped.remove(address..address + bytes);
            }
            _ => {}
        });
    }

    fn watches_blocks(&self) -> bool {
        false
    }
}

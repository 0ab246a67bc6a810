//! Adds to an out-of-memory error what holds the memory, so that no second run is needed to see it.

use std::cmp::Reverse;
use std::sync::atomic::{AtomicBool, Ordering};

use rustc_hash::FxHashMap;

use super::awake::{self, sleeps_at};
use super::global::global;
use super::service::DEVICES_MAX;
use crate::allocators::error::OutOfMemory;
use crate::allocators::interface::BlockState;

const SIZES_SHOWN: usize = 4;

static SPILL_WAS_FULL: [AtomicBool; DEVICES_MAX] = [const { AtomicBool::new(false) }; DEVICES_MAX];

/// For a failure of a process-wide allocator. A second call changes nothing.
pub(super) fn name_in(failure: &mut OutOfMemory) {
    let (device, Ok(allocator)) = (failure.device, global(failure.device)) else { return };
    SPILL_WAS_FULL[device].fetch_or(failure.holders.full_spill_bytes.is_some(), Ordering::Relaxed);
    let (mut counts, mut live_asleep_bytes) = (FxHashMap::<u64, u64>::default(), 0);
    let asleep_bytes = awake::figures(device).sleeping_bytes;
    for segment in allocator.snapshot().segments {
        let live = segment.blocks.iter().filter(|block| block.state == BlockState::Allocated);
        if asleep_bytes > 0 && sleeps_at(device, segment.address) {
            live_asleep_bytes += live.map(|block| block.requested_bytes).sum::<u64>();
        } else {
            live.for_each(|block| *counts.entry(block.requested_bytes).or_default() += 1);
        }
    }
    if failure.holders.sleeping_bytes == 0 {
        failure.holders.sleeping_bytes = asleep_bytes;
        failure.held_bytes = failure.held_bytes.saturating_sub(asleep_bytes);
        failure.live_bytes = failure.live_bytes.saturating_sub(live_asleep_bytes).min(failure.held_bytes);
    }
    let mut groups = Vec::from_iter(counts);
    groups.sort_unstable_by_key(|&(bytes, count)| Reverse((bytes * count, bytes)));
    groups.truncate(SIZES_SHOWN);
    failure.holders.largest_blocks = groups;
}

/// Whether a request on a device has failed because the spill had no room for it either.
#[cfg(target_os = "linux")]
pub(super) fn spill_was_full(device: usize) -> bool {
    SPILL_WAS_FULL[device].load(Ordering::Relaxed)
}

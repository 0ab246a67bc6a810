//! Allocators side by side.

use super::replay::{Outcome, Policy, ROOMY_BYTES, Setup, replay, smallest_device_bytes};
use crate::allocators::config::Config;
use crate::allocators::error::Result;
use crate::simulator::trace::{DeviceTrace, Trace};
use crate::support::units::GIB;

/// The sizes that cards are sold in.
const CARDS_GIB: [u64; 11] = [8, 12, 16, 24, 32, 40, 48, 80, 96, 141, 192];

/// The smallest real card with 15% to spare, or past the largest, that many whole GiB. A far larger device would
/// hide what an allocator does when memory is short, and change the size of its pages.
pub fn card_bytes(peak_live_bytes: u64) -> u64 {
    let needed_gib = (peak_live_bytes.min(ROOMY_BYTES) * 115).div_ceil(100 * GIB);
    (CARDS_GIB.into_iter().find(|&gib| gib >= needed_gib).unwrap_or(needed_gib) * GIB).min(ROOMY_BYTES)
}

/// How one allocator did on one trace.
#[derive(Clone, Debug)]
pub struct Score {
    /// Its replay.
    pub outcome: Outcome,
    /// The smallest device that it completes on.
    pub smallest_device_bytes: Option<u64>,
}

/// Replays a trace on the setup's device, and searches for the smallest that would do.
pub fn score(trace: &Trace, history: &DeviceTrace, setup: &Setup) -> Result<Score> {
    let smallest_device_bytes = smallest_device_bytes(trace, history, setup)?;
    Ok(Score { outcome: replay(trace, history, setup)?, smallest_device_bytes })
}

/// PyTorch as it comes, PyTorch with expandable segments, and cudapool.
pub fn usual_contenders() -> [(Policy, Config); 3] {
    let expandable = Config { expandable_segments: Some(true), ..Config::default() };
    [
        (Policy::Pytorch, Config::default()),
        (Policy::Pytorch, expandable),
        (Policy::Cudapool, Config::default()),
    ]
}

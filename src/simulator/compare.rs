//! What a comparison uses unless it is told otherwise.

use super::replay::{Policy, ROOMY_BYTES};
use crate::allocators::config::Config;
use crate::support::units::GIB;

/// The sizes that cards are sold in.
const CARDS_GIB: [u64; 11] = [8, 12, 16, 24, 32, 40, 48, 80, 96, 141, 192];

/// The smallest real card with 15% to spare, or past the largest, that many whole GiB. A far larger device would
/// hide what an allocator does when memory is short, and change the size of its pages.
pub fn card_bytes(peak_live_bytes: u64) -> u64 {
    let needed_gib = (peak_live_bytes.min(ROOMY_BYTES) * 115).div_ceil(100 * GIB);
    (CARDS_GIB.into_iter().find(|&gib| gib >= needed_gib).unwrap_or(needed_gib) * GIB).min(ROOMY_BYTES)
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

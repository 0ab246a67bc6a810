//! Allocators side by side.

use super::replay::{Outcome, Policy, Setup, replay, smallest_device_bytes};
use crate::allocators::config::Config;
use crate::allocators::error::Result;
use crate::simulator::trace::{DeviceTrace, Trace};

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

//! Tests the cures for fragmentation by replaying the failed run with each.

use rayon::prelude::*;
use serde::Serialize;

use crate::allocators::config::Config;
use crate::allocators::error::Result;
use crate::simulator::replay::{Outcome, Policy, Setup, replay};
use crate::simulator::trace::{DeviceTrace, Trace};

/// One replay.
#[derive(Clone, Debug, Serialize)]
pub struct Trial {
    pub policy: Policy,
    pub conf: String,
    pub fits: bool,
    pub peak_reserved_bytes: u64,
    pub driver_calls: u64,
}

impl Trial {
    pub fn new(setup: &Setup, outcome: &Outcome) -> Self {
        Self {
            policy: setup.policy,
            conf: setup.config.to_string(),
            fits: outcome.fits(),
            peak_reserved_bytes: outcome.peak_reserved_bytes(),
            driver_calls: outcome.driver_calls(),
        }
    }

    /// What the user does to get this allocator.
    pub(super) fn instruction(&self, recorded_conf: &str) -> String {
        match (self.policy, self.conf.as_str()) {
            (Policy::Pytorch, "") => "unset PYTORCH_CUDA_ALLOC_CONF".to_owned(),
            (Policy::Pytorch, conf) => format!("export PYTORCH_CUDA_ALLOC_CONF={conf}"),
            (Policy::Cudapool, "") if recorded_conf.is_empty() => {
                "cudapool run -- python train.py".to_owned()
            }
            // Even an empty value overrides PyTorch's variables.
            (Policy::Cudapool, conf) => format!("CUDAPOOL_ALLOC_CONF={conf} cudapool run -- python train.py"),
        }
    }
}

pub fn allocator_name(trial: &Trial) -> String {
    let name = if trial.policy == Policy::Pytorch { "PyTorch" } else { "cudapool" };
    if trial.conf.is_empty() { name.to_owned() } else { format!("{name}, {}", trial.conf) }
}

/// The allocator that a trace was recorded with. A key from a later PyTorch must not prevent a diagnosis.
pub fn recorded_setup(trace: &Trace) -> Setup {
    Setup::as_recorded(trace).unwrap_or_else(|_| Setup::new(Policy::Pytorch, Config::default()))
}

/// The usual alternatives to a setup, on the same device and under the same memory fraction.
pub fn rivals(recorded: &Setup) -> Vec<Setup> {
    let allocators = [(Policy::Pytorch, Some(true)), (Policy::Pytorch, None), (Policy::Cudapool, None)];
    let setups = allocators.into_iter().map(|(policy, expandable_segments)| {
        let config = Config {
            expandable_segments,
            memory_fraction: recorded.config.memory_fraction,
            ..Config::default()
        };
        Setup { policy, config, ..recorded.clone() }
    });
    setups.filter(|setup| !setup.is_same_allocator(recorded)).collect()
}

pub(super) fn try_rivals(trace: &Trace, device: &DeviceTrace, recorded: &Setup) -> Result<Vec<Trial>> {
    rivals(recorded).par_iter().map(|setup| Ok(Trial::new(setup, &replay(trace, device, setup)?))).collect()
}

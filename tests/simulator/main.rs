//! The trace readers, replay, the model of PyTorch, and the commands that are built on them.

mod bad_input;
mod commands;
mod csv_formats;
mod following;
mod model;
mod other_formats;
mod own_recordings;
mod pickling;
mod public_interface;
mod scenarios;
mod snapshot_layouts;
mod tuning;

use std::path::{Path, PathBuf};

use cudapool::internal::Trace;
use cudapool::internal::replay::{Outcome, Policy, Setup, replay};

fn project_file(relative: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(relative)
}

fn small_snapshot(name: &str) -> Trace {
    Trace::open(&project_file(&format!("tests/simulator/snapshots/{name}.pickle.gz"))).unwrap()
}

fn read(bytes: impl AsRef<[u8]>) -> Trace {
    Trace::read(bytes.as_ref()).unwrap()
}

fn scenario(text: &str) -> Trace {
    text.parse::<cudapool::internal::scenario::Scenario>().unwrap().trace().unwrap()
}

fn setup(policy: Policy, conf: &str) -> Setup {
    Setup::new(policy, conf.parse().unwrap())
}

fn run(trace: &Trace, setup: &Setup) -> Outcome {
    let outcome = replay(trace, trace.busiest_device().unwrap(), setup).unwrap();
    assert_eq!(outcome.counters.violations, 0);
    outcome
}

//! `cudapool gpu-check`.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use anyhow::Context;

use super::{Exit, output};
use crate::diagnosis::gpu_check::{self, Bench};

/// Tests the allocator on a real GPU, measures the driver, and writes one report
///
/// It needs an NVIDIA driver and 2 GiB of free device memory, and no toolkit. One check briefly asks for all
/// free memory, so use a device that runs nothing else. `simulate --costs` loads the report.
#[derive(clap::Args)]
pub struct Arguments {
    /// The device to check
    #[arg(long, value_name = "N", default_value_t = 0)]
    device: usize,
    /// Where to write the report
    #[arg(long, value_name = "FILE", default_value = "cudapool-gpu-check.txt")]
    report: PathBuf,
    /// Run fewer rounds, and verify only samples of each block
    #[arg(long)]
    quick: bool,
}

pub fn run(arguments: &Arguments) -> anyhow::Result<Exit> {
    let bench = Bench::open(arguments.device, arguments.quick)?;
    let cannot_write = || format!("cannot write {}", arguments.report.display());
    // Written piece by piece, so that a crash or a hang leaves a report of how far it got.
    let mut report = File::create(&arguments.report).with_context(cannot_write)?;
    let failures = gpu_check::run(&bench, |piece| {
        report.write_all(piece.as_bytes()).with_context(cannot_write)?;
        Ok(output::print(piece.trim_end())?)
    })?;
    output::print(format_args!("The report is in {}.", arguments.report.display()))?;
    Ok(Exit::success_if(failures == 0))
}

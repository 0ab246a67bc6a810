//! `cudapool gpu-check`.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use anyhow::Context;
use clap::builder::PossibleValuesParser;
use cudapool::files::{check_writable, is_stream, unused_name};

use super::exit::Exit;
use super::{input, output};
use crate::gpu_check::{self, Bench};

/// Tests the allocator on a real GPU, measures the driver, and writes one report
///
/// It needs an NVIDIA driver and 2 GiB of free device memory, and no toolkit. Two checks briefly take all
/// free memory, so use a device that runs nothing else. `simulate --costs` loads the report.
#[derive(clap::Args)]
pub struct Arguments {
    /// The device to check
    #[arg(long, value_name = "N", default_value_t = 0)]
    device: usize,
    /// Where to write the report [default: cudapool-gpu-check.txt, with a number if that name is taken]
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// Run fewer rounds, and verify only samples of each block
    #[arg(long)]
    quick: bool,
    /// Run only this check. It may be given more than once
    #[arg(long, value_name = "NAME", conflicts_with = "trace", hide_possible_values = true)]
    #[arg(value_parser = PossibleValuesParser::new(gpu_check::check_names()))]
    only: Vec<String>,
    /// Print the names of the checks, and run none
    #[arg(long)]
    list: bool,
    /// In place of the checks, replay these traces with real kernels: on PyTorch's policy, cudapool, the interposer
    /// and the driver's pool
    #[arg(long, value_name = "FILE", num_args = 1..)]
    trace: Vec<PathBuf>,
    /// Make driver calls until standard input ends. The check starts such copies of itself.
    #[arg(long, hide = true)]
    as_neighbour: bool,
}

pub fn run(arguments: &Arguments) -> anyhow::Result<Exit> {
    if arguments.list {
        gpu_check::check_names().try_for_each(output::print)?;
        return Ok(Exit::Success);
    }
    let bench = Bench::open(arguments.device, arguments.quick)?;
    if arguments.as_neighbour {
        return gpu_check::run_as_neighbour(&bench).map(|()| Exit::Success);
    }
    let traces =
        arguments.trace.iter().map(|path| input::load_trace(path)).collect::<anyhow::Result<Vec<_>>>()?;
    let named = arguments.trace.iter().zip(&traces);
    let histories = named
        .map(|(path, trace)| Ok((path.display().to_string(), input::choose_device(trace, None)?)))
        .collect::<anyhow::Result<Vec<_>>>()?;
    let default_path = || unused_name("cudapool-gpu-check.txt".as_ref(), |_| false);
    let path = arguments.report.clone().unwrap_or_else(default_path);
    let cannot_write = || format!("cannot write {}", path.display());
    check_writable(&path).with_context(cannot_write)?;
    // Written piece by piece, so that a crash or a hang leaves a report of how far it got.
    let mut report = File::options()
        .create(true)
        .write(true)
        .truncate(!is_stream(&path))
        .append(is_stream(&path))
        .open(&path)
        .with_context(cannot_write)?;
    let emit = |piece: &str| {
        report.write_all(piece.as_bytes()).with_context(cannot_write)?;
        Ok(output::print(piece.trim_end())?)
    };
    let failures = if histories.is_empty() {
        gpu_check::run(&bench, &arguments.only, emit)
    } else {
        gpu_check::run_traces(&bench, &histories, emit)
    }?;
    output::print(format_args!("The report is in {}.", path.display()))?;
    Ok(Exit::success_if(failures == 0))
}

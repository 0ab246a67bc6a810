//! `cudapool gpu-check`: everything that only a real device can confirm, in one report.

mod bench;
mod call_costs;
mod churn;
mod contract;
mod host_memory;
mod neighbours;
mod outcome;
mod programs;
mod safety_rules;
mod speed;
mod stream_rule;
mod trace_script;
mod traces;
mod trim;

use std::fmt::Write;
use std::time::Instant;

use anyhow::{Context, Result};

pub use bench::Bench;
use cudapool::simulator::trace::DeviceTrace;
use cudapool::units::Bytes;

use outcome::Outcome;

/// A check gives what it saw, or what went wrong.
type Check = fn(&Bench) -> Result<Outcome>;

/// A kernel's fault fails every check after it, so the measurements come before the checks that are likeliest to have one.
const CHECKS: &[(&str, Check)] = &[
    ("driver calls", call_costs::measure),
    ("reuse on one stream", contract::reuse_on_one_stream),
    ("bad requests", contract::bad_requests),
    ("out of memory at the limit", contract::out_of_memory_at_the_limit),
    ("out of memory on the device", contract::out_of_memory_on_the_device),
    ("record_stream", contract::recorded_streams),
    ("unrecorded readers", stream_rule::unrecorded_readers),
    ("cuCtxRecordEvent", stream_rule::context_events),
    ("destroyed streams", contract::destroyed_streams),
    ("debug setting", contract::debug_setting),
    ("data across page moves", churn::across_page_moves),
    ("data on a full device", churn::on_a_full_device),
    ("data under each setting", churn::under_each_setting),
    ("data across threads", churn::across_threads),
    ("graph replay", programs::graph_replay),
    ("training", programs::training),
    ("allocate and free", speed::measure),
    ("sleep and wake", host_memory::sleep_and_wake),
    ("spill", host_memory::spill),
    ("pinned pool", host_memory::pinned_pool),
    ("trim beside a capture", trim::beside_a_capture),
    ("rule 1 beside a capture", safety_rules::handles),
    ("rule 2 beside a capture", safety_rules::whole_context),
    ("rule 3 beside a capture", safety_rules::addresses),
    ("rule 4 beside a capture", safety_rules::captured_memory),
    ("rule 5 beside a capture", safety_rules::gone_streams),
];

/// In the order in which they run.
pub fn check_names() -> impl Iterator<Item = &'static str> {
    CHECKS.iter().map(|&(name, _)| name)
}

/// Runs the named checks, or all if none is named. Hands each piece of the report to `emit` as soon as it is known, and
/// returns the number of failures. All but the costs of driver calls are comments, so the report is also a cost profile.
pub fn run(bench: &Bench, names: &[String], emit: impl FnMut(&str) -> Result<()>) -> Result<usize> {
    let is_chosen = |name: &str| names.is_empty() || names.iter().any(|chosen| chosen == name);
    let checks: Vec<_> = CHECKS.iter().filter(|(name, _)| is_chosen(name)).collect();
    report(bench, checks.iter().map(|(name, check)| (*name, check(bench))), emit)
}

/// The same, with the replay of each named history as the only checks.
pub fn run_traces(
    bench: &Bench,
    histories: &[(String, &DeviceTrace)],
    emit: impl FnMut(&str) -> Result<()>,
) -> Result<usize> {
    report(
        bench,
        histories.iter().map(|(name, history)| (name.as_str(), traces::measure(bench, history))),
        emit,
    )
}

/// Makes driver calls until standard input ends, beside another process that times its own.
pub fn run_as_neighbour(bench: &Bench) -> Result<()> {
    neighbours::serve(|| call_costs::make_calls(bench))
}

fn report<'a>(
    bench: &Bench,
    outcomes: impl ExactSizeIterator<Item = (&'a str, Result<Outcome>)>,
    mut emit: impl FnMut(&str) -> Result<()>,
) -> Result<usize> {
    let (start, count, mut failures, mut skipped) = (Instant::now(), outcomes.len(), 0, 0);
    emit(&comment(&heading(bench).context("cannot describe the device")?))?;
    for (name, outcome) in outcomes {
        let outcome = outcome.and_then(|outcome| Ok(bench.device().synchronize().map(|()| outcome)?));
        failures += usize::from(outcome.is_err());
        skipped += usize::from(matches!(outcome, Ok(Outcome::Skipped(_))));
        emit(&match outcome {
            Ok(Outcome::Passed(seen)) => comment(&format!("ok       {name}: {seen}")),
            Ok(Outcome::Skipped(cause)) => comment(&format!("skipped  {name}: {cause}")),
            Ok(Outcome::Measured { table, costs }) => comment(&format!("\n{name}: {table}")) + &costs,
            Err(error) => comment(&format!("FAILED   {name}: {error:#}")),
        })?;
    }
    let seconds = start.elapsed().as_secs_f64();
    emit(&comment(&format!("\n{failures} of {count} checks failed, in {seconds:.0} s; {skipped} skipped")))?;
    Ok(failures)
}

fn heading(bench: &Bench) -> Result<String> {
    let (memory, version) = (bench.device().memory_info()?, bench.driver_version()?);
    let (major, minor) = bench.context.compute_capability()?;
    let mut text = format!("cudapool {} gpu-check", env!("CARGO_PKG_VERSION"));
    writeln!(text, "{}", if bench.is_quick { " --quick" } else { "" })?;
    write!(
        text,
        "device {}: {}, compute capability {major}.{minor}, ",
        bench.ordinal(),
        bench.context.name()?
    )?;
    writeln!(text, "driver for CUDA {}.{}", version / 1000, version % 1000 / 10)?;
    write!(text, "{} free of {}, ", Bytes(memory.free_bytes), Bytes(memory.total_bytes))?;
    match bench.device().granularity_bytes() {
        Some(bytes) => writeln!(text, "pages in multiples of {}\n", Bytes(bytes)),
        None => writeln!(text, "no virtual memory management\n"),
    }?;
    Ok(text)
}

fn comment(text: &str) -> String {
    text.lines().map(|line| format!("# {line}").trim_end().to_owned() + "\n").collect()
}

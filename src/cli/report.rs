//! `cudapool report`.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use serde_json::json;

use super::evidence::name_of;
use super::explain::explain_devices;
use super::input::{choose_device, load_trace, parse_capacity};
use super::{Exit, output, progress};
use crate::diagnosis::report::Report;

/// Write one self-contained HTML page: the verdict, memory over time, a map of the holes, the top call sites
#[derive(clap::Args)]
#[command(after_help = "Example:
  cudapool report snapshot.pickle --output report.html

Exit codes: 0 the page was written, 2 bad arguments or input.")]
pub struct Arguments {
    /// A PyTorch memory snapshot or a CSV, gzipped or not; - for standard input; or scenario:NAME
    trace: PathBuf,

    /// The page to write; - for standard output
    #[arg(short, long, value_name = "FILE", default_value = "report.html")]
    output: PathBuf,

    /// The device's size [default: what the process could reach when it failed, or else room to spare]
    #[arg(long, value_name = "SIZE", value_parser = parse_capacity)]
    capacity: Option<u64>,

    /// The device to show [default: the one that failed, or else the fullest]
    #[arg(long, value_name = "N")]
    device: Option<usize>,

    /// Print the verdict and the figures as one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments) -> anyhow::Result<Exit> {
    let Arguments { trace: path, output: page_path, capacity, device, json } = arguments;
    let to_stdout = page_path == Path::new("-");
    ensure!(!(to_stdout && *json), "the page and --json cannot both go to standard output");
    let is_the_trace =
        page_path.canonicalize().is_ok_and(|page| path.canonicalize().is_ok_and(|trace| trace == page));
    ensure!(!is_the_trace, "{}: the page would overwrite the trace", page_path.display());

    let trace = load_trace(path)?;
    let explanation = explain_devices(path, &trace, *device, *capacity)?;
    let history = choose_device(&trace, explanation.figures.device.map(|ordinal| ordinal as usize))?;
    let bar = progress::bar("replaying", 1);
    let advance = |columns| {
        bar.set_length(columns);
        bar.inc(1);
    };
    let report =
        Report::new(&trace, history, explanation, *capacity, &advance).with_context(|| name_of(path))?;
    drop(bar);

    let page = report.html();
    if to_stdout {
        output::print(page)?;
        return Ok(Exit::Success);
    }
    std::fs::write(page_path, &page).with_context(|| page_path.display().to_string())?;
    let judgement = &report.explanation.judgement;
    if *json {
        output::print_json(&json!({
            "output": page_path.to_string_lossy(),
            "page_bytes": page.len(),
            "verdict": judgement.verdict,
            "summary": judgement.summary,
            "replays": report.panels.iter().map(|panel| &panel.trial).collect::<Vec<_>>(),
        }))
    } else {
        output::print(format!(
            "{}: {}\nwrote {}",
            <&str>::from(judgement.verdict),
            judgement.summary,
            page_path.display()
        ))
    }?;
    Ok(Exit::Success)
}

//! `cudapool compare`: allocators and settings side by side.

use std::path::{Path, PathBuf};

use anyhow::Context;
use rayon::prelude::*;
use serde_json::{Value, json};

use super::input::{SCENARIO_PREFIX, choose_device, load_trace};
use super::replay_options::{ReplayOptions, check_modelled};
use super::{Exit, output, progress};
use crate::allocators::config::Settings;
use crate::simulator::compare::{Score, card_bytes, score, usual_contenders};
use crate::simulator::replay::{Policy, Setup, Start};
use crate::simulator::scenario::SCENARIOS;
use crate::simulator::trace::Trace;
use crate::support::units::Bytes;

/// Put allocators and settings side by side, on traces or on the built-in scenarios
#[derive(clap::Args)]
#[command(after_help = "Examples:
  cudapool compare
  cudapool compare snapshot.pickle --conf max_split_size_mb:128 --conf expandable_segments:True
  cudapool compare scenario:kv-cache,batch=32,seed=7 --capacity 8GiB

Without --capacity, each trace gets the smallest real card with 15% to spare over its live memory.

Exit codes: 0 some allocator completes each trace, 1 there is a trace that none does, 2 bad arguments or input.")]
pub struct Arguments {
    /// Snapshots, CSVs, or scenario:NAME[,KEY=VALUE...] [default: every scenario]
    traces: Vec<PathBuf>,

    /// Only this allocator; repeatable
    #[arg(long, value_enum, ignore_case = true, value_delimiter = ',')]
    policy: Vec<Policy>,

    /// Settings to try, on each allocator that takes them, besides the usual ones; repeatable
    #[arg(long, value_name = "STRING")]
    conf: Vec<Settings>,

    /// List the scenarios and their parameters
    #[arg(long, conflicts_with_all = ["traces", "policy", "conf"])]
    list: bool,

    #[command(flatten)]
    options: ReplayOptions,
}

struct Row {
    trace: String,
    device: usize,
    starts_late: bool,
    setup: Setup,
    score: Score,
    driver_seconds: f64,
}

pub fn run(arguments: &Arguments) -> anyhow::Result<Exit> {
    if arguments.list {
        return list_scenarios(arguments.options.json);
    }
    let every_scenario = SCENARIOS.map(|scenario| format!("{SCENARIO_PREFIX}{}", scenario.name).into());
    let paths = if arguments.traces.is_empty() { &every_scenario[..] } else { &arguments.traces };
    let mut groups: Vec<Vec<Row>> = Vec::new();
    for path in paths {
        let trace = load_trace(path)?;
        groups.push(compare(arguments, path, &trace).with_context(|| path.display().to_string())?);
    }
    if arguments.options.json {
        output::print_json(
            &json!({ "results": groups.iter().flatten().map(Row::json).collect::<Vec<_>>() }),
        )?;
    } else {
        output::print(table(&groups))?;
        for row in groups.iter().filter_map(|rows| rows.first()).filter(|row| row.starts_late) {
            let name = output::printable(&row.trace);
            output::print(format!(
                "{name} starts late, so the fragmentation that came before its history is left out."
            ))?;
        }
    }
    Ok(Exit::success_if(groups.iter().all(|rows| rows.iter().any(|row| row.score.outcome.fits()))))
}

fn compare(arguments: &Arguments, path: &Path, trace: &Trace) -> anyhow::Result<Vec<Row>> {
    let options = &arguments.options;
    let history = choose_device(trace, options.device)?;
    let setups = contenders(arguments, trace)?;
    let bar = progress::bar("replaying", setups.len() as u64);
    let starts_late = !history.older_buffers.is_empty();
    let row = |setup: Setup| {
        let setup = setup.on(options.capacity.unwrap_or(card_bytes(history.peak_live_bytes)));
        let score = score(trace, history, &setup)?;
        bar.inc(1);
        let driver_seconds = options.costs.time(&score.outcome.counters).as_secs_f64();
        Ok(Row {
            trace: path.display().to_string(),
            device: history.ordinal,
            starts_late,
            setup,
            score,
            driver_seconds,
        })
    };
    setups.into_par_iter().map(row).collect()
}

/// All start fresh, since the recorded layout would burden only the allocator that made it.
fn contenders(arguments: &Arguments, trace: &Trace) -> anyhow::Result<Vec<Setup>> {
    let policies = if arguments.policy.is_empty() {
        &[Policy::Pytorch, Policy::Cudapool][..]
    } else {
        &arguments.policy
    };
    let mut wanted = usual_contenders().to_vec();
    wanted.extend(Setup::as_recorded(trace).map(|recorded| (recorded.policy, recorded.config)));
    for settings in &arguments.conf {
        let takers = policies.iter().filter(|&&policy| check_modelled(policy, settings).is_ok());
        if takers.clone().next().is_none() {
            check_modelled(Policy::Pytorch, settings)?;
        }
        wanted.extend(takers.map(|&policy| (policy, settings.clone().into_config())));
    }

    let mut setups: Vec<Setup> = Vec::new();
    for &policy in policies {
        for (_, config) in wanted.iter().filter(|contender| contender.0 == policy) {
            let retries_failure = arguments.options.capacity.is_some();
            let setup = Setup {
                start: Start::Fresh,
                retries_failure,
                ..arguments.options.setup(policy, config.clone())
            };
            if !setups.iter().any(|earlier| earlier.is_same_allocator(&setup)) {
                setups.push(setup);
            }
        }
    }
    Ok(setups)
}

impl Row {
    fn json(&self) -> Value {
        let outcome = &self.score.outcome;
        json!({
            "trace": self.trace,
            "device": self.device,
            "policy": self.setup.policy,
            "conf": self.setup.config.to_string(),
            "capacity_bytes": self.setup.capacity_bytes,
            "fits": outcome.fits(),
            "peak_live_bytes": outcome.peak_live_bytes,
            "peak_reserved_bytes": outcome.peak_reserved_bytes(),
            "waste": outcome.fits().then(|| outcome.excess(outcome.peak_reserved_bytes())),
            "smallest_device_bytes": self.score.smallest_device_bytes,
            "driver_calls": outcome.driver_calls(),
            "driver_seconds": self.driver_seconds,
            "host_waits": outcome.counters.syncs,
            "stream_waits": outcome.counters.waits,
        })
    }

    /// Figures of a replay that stopped early would only mislead.
    fn cells(&self, is_first: bool) -> [String; 10] {
        let outcome = &self.score.outcome;
        let once = |text: String| if is_first { text } else { String::new() };
        let if_fits = |text: String| if outcome.fits() { text } else { "-".to_owned() };
        let name = Path::new(&self.trace)
            .file_name()
            .map_or(self.trace.as_str(), |name| name.to_str().unwrap_or_default());
        let held_bytes = outcome.peak_reserved_bytes();
        [
            once(
                name.trim_start_matches(SCENARIO_PREFIX)
                    .trim_end_matches(".gz")
                    .trim_end_matches(".pickle")
                    .to_owned(),
            ),
            format!("{} {}", self.setup.policy, self.setup.config).trim_end().to_owned(),
            once(self.setup.capacity_bytes.map_or(String::new(), |bytes| Bytes(bytes).to_string())),
            once(Bytes(outcome.peak_live_bytes).to_string()),
            if outcome.fits() { Bytes(held_bytes).to_string() } else { "no fit".to_owned() },
            if_fits(format!("{:.1}%", 100.0 * outcome.excess(held_bytes))),
            self.score.smallest_device_bytes.map_or("-".to_owned(), |bytes| Bytes(bytes).to_string()),
            if_fits(outcome.driver_calls().to_string()),
            if_fits(format!("{:.0} ms", 1e3 * self.driver_seconds)),
            if_fits(outcome.counters.syncs.to_string()),
        ]
    }
}

fn table(groups: &[Vec<Row>]) -> String {
    let header =
        ["trace", "allocator", "device", "live", "held", "waste", "min device", "calls", "stall", "waits"];
    let rows =
        groups.iter().flat_map(|rows| rows.iter().enumerate().map(|(index, row)| row.cells(index == 0)));
    output::table(std::iter::once(header.map(str::to_owned)).chain(rows), 2)
        + "\n\nSimulated, not measured on a GPU. min device: the smallest that the trace completes on. calls: the \
           driver's\nmemory calls. stall: their modelled time. waits: times the host waited for the device."
}

fn list_scenarios(as_json: bool) -> anyhow::Result<Exit> {
    let rows = SCENARIOS.map(|scenario| (scenario.name, scenario.summary, scenario.parameters.to_string()));
    if as_json {
        let described = rows.map(|(name, summary, parameters)| json!({ "name": name, "summary": summary, "parameters": parameters }));
        output::print_json(&json!({ "scenarios": described }))?;
    } else {
        output::print(output::table(rows.iter().flat_map(|row| [[row.0, row.1], ["", &row.2]]), 2))?;
    }
    Ok(Exit::Success)
}

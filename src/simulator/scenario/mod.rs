//! Seeded workloads that fragment memory in the ways that real ones do.

mod job;
mod programs;

use std::fmt;
use std::str::FromStr;

use job::{Done, Job};
pub use programs::SCENARIOS;

use crate::simulator::trace::{ReadErrorKind, Trace};

/// Bounds a scenario to about 30 million events.
const LAYER_STEPS_MAX: u64 = 1 << 19;

/// A workload with its parameters. As text it is `NAME` or `NAME,key=value,...`.
#[derive(Clone, Copy)]
pub struct Scenario {
    /// What it is called.
    pub name: &'static str,
    /// What it imitates.
    pub summary: &'static str,
    /// Its sizes and its seed.
    pub parameters: Parameters,
    write: fn(&mut Job) -> Done,
}

impl Scenario {
    /// The same parameters always give the same trace.
    pub fn trace(&self) -> Result<Trace, ReadErrorKind> {
        let mut job = Job::new(self.parameters);
        (self.write)(&mut job)?;
        job.program.finish()
    }
}

impl FromStr for Scenario {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.to_lowercase().replace('_', "-");
        let (name, pairs) = text.split_once([',', ':']).unwrap_or((&text, ""));
        let mut scenario =
            *SCENARIOS.iter().find(|scenario| scenario.name == name.trim()).ok_or_else(|| {
                format!(
                    "there is no such scenario; there are {}",
                    SCENARIOS.map(|scenario| scenario.name).join(", ")
                )
            })?;
        for pair in pairs.split(',').filter(|pair| !pair.trim().is_empty()) {
            let (key, value) = pair.split_once(['=', ':']).unwrap_or((pair, ""));
            scenario.parameters.set(key.trim(), value.trim())?;
        }
        let Parameters { steps, layers, experts, .. } = scenario.parameters;
        if steps * layers * experts > LAYER_STEPS_MAX {
            return Err(format!("steps times layers times experts must be at most {LAYER_STEPS_MAX}"));
        }
        Ok(scenario)
    }
}

/// The sizes of a scenario's transformer and of its work. `Display` gives the `key=value` pairs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Parameters {
    seed: u64,
    /// Training steps, generated tokens or experiments.
    steps: u64,
    batch: u64,
    /// The tokens in a text, or the most that there can be.
    length: u64,
    layers: u64,
    width: u64,
    experts: u64,
    streams: u64,
}

impl Parameters {
    /// Each with its name and its largest value. Those keep every size far below 2^60.
    fn fields(&mut self) -> [(&'static str, &mut u64, u64); 8] {
        [
            ("steps", &mut self.steps, 1 << 16),
            ("batch", &mut self.batch, 1 << 12),
            ("length", &mut self.length, 1 << 20),
            ("layers", &mut self.layers, 1 << 10),
            ("width", &mut self.width, 1 << 16),
            ("experts", &mut self.experts, 1 << 8),
            ("streams", &mut self.streams, 1 << 6),
            ("seed", &mut self.seed, u64::MAX),
        ]
    }

    fn set(&mut self, key: &str, value: &str) -> Result<(), String> {
        let names = self.fields().map(|field| field.0).join(", ");
        let (_, field, most) = (self.fields().into_iter().find(|field| field.0 == key))
            .ok_or_else(|| format!("{key:?} is not a parameter; there are {names}"))?;
        let least = u64::from(key != "seed");
        *field = (value.parse().ok().filter(|number| (least..=most).contains(number)))
            .ok_or_else(|| format!("{key} must be a whole number from {least} to {most}"))?;
        Ok(())
    }
}

impl fmt::Display for Parameters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&{ *self }.fields().map(|(name, value, _)| format!("{name}={value}")).join(","))
    }
}

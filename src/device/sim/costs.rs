//! What driver calls would cost on a GPU. Time spent waiting for queued work is not modelled.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use super::machine::{Call, Counters};

/// No call takes a minute: a larger figure is in the wrong unit.
const MICROS_MAX: f64 = 60e6;

/// Microseconds for each kind of call. Calls on pages are charged per page, not per byte.
///
/// As text it is one line for each call, such as `cuMemCreate 29`. Calls left out keep the default.
#[derive(Clone, Debug, PartialEq)]
pub struct CallCosts([f64; Call::ALL.len()]);

impl CallCosts {
    /// The built-in profiles, the default first.
    pub const PROFILES: [&str; 2] = ["vattention", "kvcached"];

    /// A profile of published figures for 2 MiB pages: those of the vAttention paper, or the slower means
    /// of kvcached's benchmark on an A100.
    pub fn profile(name: &str) -> Option<Self> {
        use Call::*;
        let changes: &[_] = match name {
            "vattention" => &[],
            "kvcached" => {
                &[(Reserve, 19.0), (CreatePage, 193.0), (Map, 1.5), (GrantAccess, 36.0), (Unmap, 26.0)]
            }
            _ => return None,
        };
        Some(changes.iter().fold(Self::default(), |costs, &(call, micros)| costs.with(call, micros)))
    }

    /// Replaces the cost of one call.
    #[must_use]
    pub fn with(mut self, call: Call, micros: f64) -> Self {
        self.0[call as usize] = micros;
        self
    }

    /// The cost of one call.
    pub fn micros(&self, call: Call) -> f64 {
        self.0[call as usize]
    }

    /// The modelled time of all the counted calls.
    pub fn time(&self, counters: &Counters) -> Duration {
        let micros: f64 = Call::ALL.iter().map(|&call| counters.calls(call) as f64 * self.micros(call)).sum();
        Duration::try_from_secs_f64(micros / 1e6).unwrap_or(Duration::MAX)
    }
}

impl Default for CallCosts {
    fn default() -> Self {
        Self(Call::ALL.map(|call| match call {
            // vAttention, table 3.
            Call::Reserve | Call::Map => 2.0,
            Call::CreatePage => 29.0,
            Call::GrantAccess => 38.0,
            Call::Unmap => 34.0,
            Call::ReleasePage => 23.0,
            Call::Unreserve => 1.0,
            // harrism/cuda_event_benchmark, on a V100.
            Call::CreateEvent => 0.42,
            Call::DestroyEvent => 0.12,
            Call::RecordEvent | Call::RecordContextEvent => 0.24,
            Call::QueryEvent => 1.0,
            Call::StreamWaitEvent => 0.25,
            // A GTX 1650 under Windows: no figures for a Linux server were found.
            Call::Allocate => 112.0,
            Call::Free => 399.0,
            // sgl-project/sglang#25225.
            Call::MemoryInfo => 10.0,
            // These cost by the byte, which is not modelled.
            Call::AllocatePinned | Call::FreePinned | Call::Copy => 0.0,
            // No published figures.
            Call::SynchronizeEvent | Call::Synchronize | Call::CaptureId | Call::StreamId => 0.0,
        }))
    }
}

impl fmt::Display for CallCosts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "# microseconds for each call")?;
        Call::ALL.iter().try_for_each(|&call| writeln!(f, "{} {}", call.name(), self.micros(call)))
    }
}

impl FromStr for CallCosts {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut measured = [None; Call::ALL.len()];
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        for (index, line) in text.split(['\n', '\r']).enumerate() {
            let complain = |cause: String| format!("line {} of the call costs: {cause}", index + 1);
            let Some((call, micros)) = parse_line(line).map_err(complain)? else { continue };
            if measured[call as usize].replace(micros).is_some_and(|earlier| earlier != micros) {
                return Err(complain(format!("{} has another cost further up", call.name())));
            }
        }
        if measured.iter().all(Option::is_none) {
            return Err("the call costs are empty: expected lines such as `cuMemCreate 29`".into());
        }
        let published = Self::default();
        Ok(Self(Call::ALL.map(|call| measured[call as usize].unwrap_or(published.micros(call)))))
    }
}

fn parse_line(line: &str) -> Result<Option<(Call, f64)>, String> {
    let line = line.split_once('#').map_or(line, |(before, _comment)| before);
    let fields =
        line.split(|c: char| c.is_whitespace() || ",;:=\"".contains(c)).filter(|field| !field.is_empty());
    let (name, figure) = match fields.collect::<Vec<_>>()[..] {
        [] => return Ok(None),
        [name, figure] => (name, figure),
        _ => return Err("expected a driver call and its microseconds, such as `cuMemCreate 29.5`".into()),
    };
    let call = Call::ALL.into_iter().find(|call| call.name().eq_ignore_ascii_case(name));
    let call = call.ok_or_else(|| format!("{name:?} is none of {}", Call::ALL.map(Call::name).join(", ")))?;
    let micros = figure.parse().ok().filter(|micros| (0.0..=MICROS_MAX).contains(micros));
    Ok(Some((call, micros.ok_or_else(|| format!("{figure:?} is not a number of microseconds"))?)))
}

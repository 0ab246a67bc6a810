//! Says why a job ran out of memory, from its log or its snapshots.

mod history;
mod holes;
mod sites;
#[cfg(test)]
mod tests;
mod trend;
mod trials;
mod verdict;

pub use history::explain_trace;
pub use holes::{Holes, block_bytes};
use serde::Serialize;
pub use sites::Site;
pub use trend::Trend;
pub use trials::{Trial, allocator_name, recorded_setup, rivals};
pub use verdict::{Judgement, Verdict, judge};

use super::message::{Figures, Log};

const HOW_TO_RECORD: &str = "To record a snapshot, call torch.cuda.memory._record_memory_history() at the start, \
    and torch.cuda.memory._dump_snapshot(\"oom.pickle\") where the error is caught.";

/// A verdict, and all that is known about one device of one process.
#[derive(Clone, Debug, Serialize)]
pub struct Explanation {
    #[serde(flatten)]
    pub judgement: Judgement,
    /// The file, and the place in it.
    pub origin: String,
    /// At the failure or, if there was none, at the peak.
    pub figures: Figures,
    /// What only a trace shows.
    #[serde(flatten)]
    pub history: Option<History>,
    /// The other ranks, devices or files.
    pub others: Vec<Other>,
}

/// What a trace shows of the moment of failure, or of the peak.
#[derive(Clone, Debug, Default, Serialize)]
pub struct History {
    /// How many events came before it.
    pub moment: usize,
    /// "failure", "peak" or "dump".
    #[serde(skip)]
    pub moment_name: &'static str,
    /// When the request failed, in Unix microseconds, if that was recorded.
    #[serde(skip)]
    pub failure_time_us: Option<u64>,
    /// The source line whose request failed.
    pub failed_at: Option<String>,
    /// The lines that allocated what was live.
    pub live_sites: Vec<Site>,
    /// The lines whose tensors keep idle memory from going back to the driver.
    pub pinning_sites: Vec<Site>,
    pub holes: Option<Holes>,
    pub trend: Option<Trend>,
    /// The same requests, replayed with other allocators in the same memory.
    pub replays: Vec<Trial>,
}

/// One line about another rank, device or file.
#[derive(Clone, Debug, Serialize)]
pub struct Other {
    pub origin: String,
    pub verdict: Verdict,
    pub figures: Figures,
}

impl Explanation {
    /// Chooses the one verdict among those of several ranks or devices, and lists the rest under it.
    ///
    /// The first failure is the cause, as others may only have followed from it. A trace outranks a message,
    /// which says less. Where nothing failed, the one with the most live memory is the one to watch.
    pub fn combine(mut all: Vec<Self>) -> Option<Self> {
        let rank = |explanation: &Self| {
            let failed = explanation.judgement.verdict != Verdict::NoFailure;
            let time_us = explanation.history.as_ref().and_then(|history| history.failure_time_us);
            let weight = if failed {
                explanation.figures.known() as u64
            } else {
                explanation.figures.live_bytes.unwrap_or(0)
            };
            (!failed, explanation.history.is_none(), time_us.unwrap_or(u64::MAX), std::cmp::Reverse(weight))
        };
        let index = (0..all.len()).min_by_key(|&index| rank(&all[index]))?;
        let mut chosen = all.remove(index);
        for Self { judgement, origin, figures, others, .. } in all {
            chosen.others.push(Other { origin, verdict: judgement.verdict, figures });
            chosen.others.extend(others);
        }
        Some(chosen)
    }
}

/// Explains the log in the file called `name`.
pub fn explain_log(name: &str, log: &Log) -> Explanation {
    let each = log.messages.iter().map(|message| {
        let mut judgement = judge(&message.figures);
        if log.message_count > log.messages.len() {
            let count = log.message_count;
            judgement.unknown.push(format!("Which of the log's {count} errors were caught. Each process's last is judged."));
        }
        judgement.unknown.push(format!(
            "A message cannot show which lines hold the memory, whether it leaks, or whether a setting would let \
             the whole job finish. {HOW_TO_RECORD}"
        ));
        let rank = message.rank.map_or(String::new(), |rank| format!(", rank {rank}"));
        let origin = format!("{name}, line {}{rank}", message.line_number);
        Explanation { judgement, origin, figures: message.figures.clone(), history: None, others: Vec::new() }
    });
    Explanation::combine(each.collect()).unwrap_or_else(|| {
        let mut judgement =
            Judgement::new(Verdict::NoFailure, "This text holds no out-of-memory error from a GPU.");
        if log.host_ran_out {
            judgement
                .advice
                .push("The host ran out of RAM, which no GPU allocator setting affects.".to_owned());
        }
        Explanation {
            judgement,
            origin: name.to_owned(),
            figures: Figures::default(),
            history: None,
            others: Vec::new(),
        }
    })
}

//! Reads out-of-memory messages, from a pasted error or a whole log.

mod figures;
mod log;
#[cfg(test)]
mod tests;

use std::io::{self, BufRead};

pub use figures::{Figures, Source};
use log::{Passage, Writer};
use rustc_hash::FxHashMap;

/// A job has fewer processes than this; further writers are counted and not kept.
const WRITERS_MAX: usize = 4096;

/// Errors that say the GPU's memory ran out, and give no figures.
const BARE_FAILURES: [&str; 10] = [
    "cudaoutofmemory",
    "hipoutofmemory",
    "cudaerroroutofmemory",
    "hiperroroutofmemory",
    "cudadrivererroroutofmemory",
    "cudaruntimeerror2outofmemory",
    "cudafailure2outofmemory",
    "allocationondevice",
    "statusallocfailed",
    "cudaerrormemoryallocation",
];
const HOST_FAILURES: [&str; 3] = ["youtriedtoallocate", "outofmemorykill", "cgroupoutofmemory"];

/// One failure.
#[derive(Clone, Debug)]
pub struct Message {
    /// Where it starts, counted from 1.
    pub line_number: usize,
    pub rank: Option<u32>,
    pub figures: Figures,
}

/// What a log says about memory.
#[derive(Debug, Default)]
pub struct Log {
    /// The last failure of each process, since it survived the earlier ones. Those with the most figures come
    /// first, and among equals the earliest, which the others may only have followed.
    pub messages: Vec<Message>,
    /// How many messages with figures there are in all.
    pub message_count: usize,
    /// The log speaks of the host's memory running out.
    pub host_ran_out: bool,
}

impl Log {
    /// Reads a log of any length in constant memory.
    pub fn read(text: impl BufRead) -> io::Result<Self> {
        let mut found = Self::default();
        let mut last: FxHashMap<(Writer, Option<u32>), Message> = FxHashMap::default();
        log::passages(text, |passage| {
            found.host_ran_out |= HOST_FAILURES.iter().any(|phrase| passage.text.0.contains(phrase));
            for figures in failures(&passage) {
                found.message_count += usize::from(figures.known() > 0);
                let key = (passage.writer, figures.device);
                let replaces = |kept: &Message| kept.figures.known() <= figures.known();
                if last.get(&key).map_or(last.len() < WRITERS_MAX, replaces) {
                    last.insert(
                        key,
                        Message { line_number: passage.line_number, rank: passage.writer.rank, figures },
                    );
                }
            }
        })?;
        found.messages =
            last.into_values().filter(|m| m.figures.known() > 0 || found.message_count == 0).collect();
        found
            .messages
            .sort_by_key(|m| (std::cmp::Reverse(m.figures.known()), m.line_number, m.figures.device));
        Ok(found)
    }
}

fn failures(passage: &Passage) -> Vec<Figures> {
    let text = passage.text.0.as_str();
    let mut starts: Vec<usize> = (figures::STARTS.iter())
        .flat_map(|phrase| text.match_indices(phrase).map(|(start, _)| start))
        .filter(|&start| !text[..start].ends_with("you"))
        .collect();
    starts.sort_unstable();
    let ends = starts.iter().skip(1).copied().chain([text.len()]);
    let mut found: Vec<Figures> =
        starts.iter().zip(ends).map(|(&start, end)| Figures::read(&text[start..end])).collect();
    found.retain(|figures| figures.known() > 0);
    if let (Some(first), Some((_, after))) = (found.first_mut(), text.split_once("allocationondevice")) {
        first.device = log::leading_number(after).or(first.device);
    }
    if found.is_empty() {
        // A paste may also have lost its start.
        let figures = Figures::read(text);
        if figures.known() >= 3 {
            found.push(figures);
        } else if BARE_FAILURES.iter().any(|phrase| text.contains(phrase)) {
            found.push(Figures::default());
        }
    }
    found
}

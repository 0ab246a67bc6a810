//! The rules behind the verdicts of docs/diagnosis.md. The first that applies decides.

use cudapool::units::{Bytes, GIB, MIB};

use super::shortage::{OVERHEAD_BYTES_MAX, ROUNDING_BYTES, Shortage, full, idle_matters, one_huge_request};
use crate::diagnosis::environment::{Clue, Environment};
use crate::diagnosis::explain::advice::{
    FIND_OTHERS, LARGEST_GRAPH_FIRST, PASTE_ALL, cure, for_vendor, raise_the_cap, why_not_expandable,
};
use crate::diagnosis::explain::judgement::{Judgement, Verdict};
use crate::diagnosis::libraries::Role;
use crate::diagnosis::message::{Figures, Source};

/// The driver keeps the last of its free memory for page tables, and the allocator asks in whole segments.
const DRIVER_MARGIN_BYTES: u64 = 64 * MIB;
/// No single device is larger.
pub const DEVICE_BYTES_MAX: u64 = 512 * GIB;
/// No mistake in a shape gives this much, but bytes that were never a size do.
pub const SHAPE_BYTES_MAX: u64 = 1 << 50;

pub const FIND_THE_GARBAGE: &str = "Look for a size that overflowed, was negative or was never set.";

/// The verdict on a failure.
pub fn judge(figures: &Figures, environment: &Environment) -> Judgement {
    let decided = (more_free_than_there_is(figures))
        .or_else(|| too_large(figures, environment))
        .or_else(|| impossible(figures, environment))
        .or_else(|| capped(figures, environment))
        .or_else(|| refused_with_room(figures, environment));
    let mut judgement = decided.unwrap_or_else(|| match figures.free_bytes {
        Some(free) => Shortage::new(figures, free, environment).judge(),
        None => without_free_figure(figures, environment),
    });
    if let Some(private) =
        figures.private_idle_bytes.filter(|&bytes| bytes >= figures.held_or_zero_bytes() / 50)
    {
        let can_expand = figures.source == Source::PyTorch && why_not_expandable(environment).is_none();
        let or_expand = if can_expand {
            format!(" {}=expandable_segments:True lets such blocks merge.", environment.variable())
        } else {
            String::new()
        };
        let advice = format!(
            "{} of the live figure is idle inside CUDA graphs' or other private pools. {LARGEST_GRAPH_FIRST}{or_expand}",
            Bytes(private)
        );
        let is_enough = Some(private + figures.free_bytes.unwrap_or(0)) >= figures.request_bytes;
        let place = if is_enough && judgement.verdict == Verdict::Full { 0 } else { judgement.advice.len() };
        judgement.advice.insert(place, advice);
    }
    judgement.advice.iter_mut().for_each(|advice| *advice = for_vendor(advice, environment));
    judgement
}

/// The verdict where a replay has shown that idle memory was enough, whatever its share.
pub fn fragmented(figures: &Figures, environment: &Environment) -> Judgement {
    let shortage = Shortage::new(figures, figures.free_bytes.unwrap_or(0), environment);
    let mut judgement = shortage.fragmented(figures.idle_bytes.unwrap_or(0));
    judgement.arithmetic.splice(..0, figures.free_bytes.map(|_| shortage.first_step()));
    judgement
}

fn more_free_than_there_is(figures: &Figures) -> Option<Judgement> {
    let (total, free) = (figures.total_bytes?, figures.free_bytes?);
    (free > total + ROUNDING_BYTES).then(|| {
        Judgement::new(Verdict::Inconsistent, "More is free than the device has, so the figures cannot be trusted.")
            .because(format!("{} free > {} on the device", Bytes(free), Bytes(total)))
            .advise(
                "A GPU that shares the host's memory (unified memory) can be misreported in this way, and the \
                 allocator then stops at the smaller figure. Check the share that the firmware and the driver give \
                 the GPU, and update the driver and PyTorch.",
            )
    })
}

fn too_large(figures: &Figures, environment: &Environment) -> Option<Judgement> {
    let request = figures.request_bytes?;
    let (room, name) = match (figures.total_bytes, figures.free_bytes) {
        (Some(total), _) => (total, "on the whole device"),
        (None, Some(free)) if figures.source == Source::Snapshot => {
            (free + figures.held_or_zero_bytes(), "within this process's reach")
        }
        _ => (DEVICE_BYTES_MAX, "on any device"),
    };
    let mut judgement = (request > room).then(|| one_huge_request(request, room, name))?;
    let has_collective = environment.has(Clue::BrokenCollective);
    if request >= SHAPE_BYTES_MAX || (has_collective && request > DEVICE_BYTES_MAX) {
        judgement.summary = "The size of the request is garbage, and memory is not the fault.".to_owned();
        judgement.advice = vec![if has_collective {
            "Fix the collective that the log shows: it failed, or the ranks made different calls, and this rank then \
             took other bytes for a size. Look at the first error of every rank."
                .to_owned()
        } else {
            format!(
                "{FIND_THE_GARBAGE} With several ranks, the usual cause is a collective that failed or that the ranks \
                 did not all make, as in broadcast_object_list."
            )
        }];
    }
    Some(judgement)
}

fn impossible(figures: &Figures, environment: &Environment) -> Option<Judgement> {
    let (total, held, free) =
        (figures.total_bytes?, figures.held_or_zero_bytes(), figures.free_bytes.unwrap_or(0));
    (held + free > total + ROUNDING_BYTES).then(|| {
        if environment.has(Clue::EngineSleeps) || (environment.runs(Role::Engine) && !environment.has(Clue::Windows)) {
            let summary = "The device is full. PyTorch's figures exceed it because they still count the memory of a sleeping engine.";
            return Judgement::new(Verdict::Full, summary)
                .because(format!("{} held + {} free - {} device = at least {} asleep", Bytes(held), Bytes(free), Bytes(total), Bytes(held + free - total)))
                .advise("The engine's share is not the fault while it sleeps. In the trainer, use a smaller micro-batch, a chunked loss, or offload the optimizer.")
                .doubt("How much of the rest was live, since the sleeping memory hides that.");
        }
        Judgement::new(Verdict::Inconsistent, "The figures add up to more than the device has, so they cannot be trusted.")
            .because(format!("{} held + {} free > {} on the device", Bytes(held), Bytes(free), Bytes(total)))
            .advise(
                "On Windows and WSL the driver spills into host memory, so a job can outgrow the device before it \
                 fails. Then it needs to hold less, and no allocator setting will help.",
            )
            .advise(
                "Otherwise a library has released memory behind PyTorch's back (vLLM's sleep mode does), or the \
                 message was edited. Compare with nvidia-smi.",
            )
    })
}

fn capped(figures: &Figures, environment: &Environment) -> Option<Judgement> {
    let limit = figures.limit_bytes.filter(|&limit| figures.total_bytes.is_none_or(|total| limit < total))?;
    let (request, free) = (figures.request_bytes?, figures.free_bytes?);
    let (held, idle) = (figures.held_or_zero_bytes(), figures.idle_bytes.unwrap_or(0));
    let live_would_fit = held - idle + request <= limit;
    let refused_by_cap = figures.live_bytes.is_none() || held + request + ROUNDING_BYTES > limit;
    let device_has_room = request <= free || (request <= free + idle && !live_would_fit);
    (refused_by_cap && device_has_room).then(|| {
        let mut judgement =
            Judgement::new(Verdict::Capped, "A memory limit refused the request; the device has room.");
        if figures.live_bytes.is_some() {
            let sum =
                format!("{} held + {} requested = {}", Bytes(held), Bytes(request), Bytes(held + request));
            judgement = judgement.because(format!("{sum}, against {} allowed", Bytes(limit)));
        }
        judgement = judgement
            .because(format!("{} is free on the device", Bytes(free)))
            .advise(raise_the_cap(environment));
        if live_would_fit && idle > 0 {
            let advice = format!(
                "If the limit must stay, {} under it is idle. {}",
                Bytes(idle),
                cure(figures.source, environment)
            );
            judgement = judgement.advise(advice);
        }
        judgement
    })
}

fn refused_with_room(figures: &Figures, environment: &Environment) -> Option<Judgement> {
    let (request, free) = (figures.request_bytes?, figures.free_bytes?);
    if free <= request + request / 100 + DRIVER_MARGIN_BYTES {
        return None;
    }
    let judgement = if figures.source == Source::Snapshot {
        Judgement::new(
            Verdict::Capped,
            "The device had room, so a memory limit most likely refused the request.",
        )
        .advise(raise_the_cap(environment))
        .doubt("A snapshot does not record the limit. The error message does, as \"allowed\".")
    } else {
        let mut judgement =
            Judgement::new(Verdict::Inconsistent, "The driver refused a request although it reported room for it.").advise(
                "On Windows and WSL, GPU memory must be backed by host memory: check RAM and the page file. \
                 Elsewhere, look for a quota on a shared GPU, a `ulimit -v`, or a process that held the memory a \
                 moment earlier.",
            );
        if figures.source == Source::MallocAsync {
            judgement = judgement.advise(cure(figures.source, environment));
        } else if figures.source == Source::PyTorch && why_not_expandable(environment).is_none() {
            judgement = judgement.advise(format!(
                "{}=expandable_segments:True asks the driver in another way, and has been reported to cure this.",
                environment.variable()
            ));
        }
        judgement
    };
    Some(judgement.because(format!("{} requested < {} free", Bytes(request), Bytes(free))))
}

fn without_free_figure(figures: &Figures, environment: &Environment) -> Judgement {
    const UNKNOWN: &str = "Whether live tensors, idle cache or another process filled the device.";
    if let Some(judgement) = by_device_size(figures, environment) {
        return judgement;
    }
    if figures.known() > 0 {
        return Judgement::new(Verdict::Inconsistent, "The figures that decide the cause are missing.")
            .advise(if figures.source == Source::Snapshot {
                "Give --capacity, or the error message."
            } else {
                PASTE_ALL
            })
            .doubt(UNKNOWN);
    }
    if figures.source == Source::MallocAsync {
        let mut judgement = full(figures, environment).doubt(UNKNOWN);
        judgement.summary += " This is PyTorch's cudaMallocAsync backend, whose message gives no figures.";
        return judgement.advise(cure(figures.source, environment));
    }
    if environment.has(Clue::PinsHostMemory) || environment.has(Clue::Unsloth) {
        let summary = "The error gives no figures, and came while the host's memory was being pinned.";
        return Judgement::new(Verdict::Inconsistent, summary)
            .advise(if environment.has(Clue::Unsloth) {
                "Unsloth's checkpointing offloads to pinned host memory, which WSL limits. Pass use_gradient_checkpointing=True in place of \"unsloth\"."
            } else {
                "Set pin_memory=False in the DataLoader or the offloading, or use fewer workers or a lower prefetch_factor."
            })
            .advise(FIND_OTHERS)
            .doubt("Whether the host refused to pin more, or that thread found the device full.");
    }
    if environment.has(Clue::StartsCuda) {
        let summary = "CUDA could not even start on the device, so something else fills it.";
        return Judgement::new(Verdict::OtherProcess, summary).advise(FIND_OTHERS).doubt(
            "The error gives no figures. On WSL, or under `ulimit -v`, it also comes with an empty device.",
        );
    }
    Judgement::new(Verdict::Inconsistent, "The GPU ran out of memory, but the error gives no figures to judge by.")
        .advise(
            "If the error goes on with \"Tried to allocate\", paste all of it. Otherwise it probably came from \
             outside the caching allocator: while the CUDA context, cuBLAS or NCCL started, or host memory was \
             pinned. Check with nvidia-smi whether another process fills the device.",
        )
        .doubt(UNKNOWN)
}

/// A cut message lacks the free figure, and so does the profiler.
fn by_device_size(figures: &Figures, environment: &Environment) -> Option<Judgement> {
    let (request, live, total) = (figures.request_bytes?, figures.live_bytes?, figures.total_bytes?);
    let (held, overhead) = (figures.held_or_zero_bytes(), (total / 5).min(OVERHEAD_BYTES_MAX));
    let has_idle = idle_matters(held - live, held);
    let judgement = if live + request > total || (live + request > total - overhead && !has_idle) {
        full(figures, environment)
    } else if held + request <= total - overhead {
        figures.idle_bytes?;
        Judgement::new(
            Verdict::OtherProcess,
            "The allocator left room, so something else held it, or a limit was set.",
        )
        .because(format!("{} held", Bytes(held)))
        .advise(FIND_OTHERS)
    } else if has_idle {
        fragmented(figures, environment)
    } else {
        full(figures, environment)
    };
    let sum = format!(
        "{} live + {} requested = {}, of {}",
        Bytes(live),
        Bytes(request),
        Bytes(live + request),
        Bytes(total)
    );
    let judgement = judgement.because(sum);
    Some(if live + request > total { judgement } else { judgement.doubt("How much the driver had free.") })
}

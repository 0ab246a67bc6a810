//! From the figures of a failure to one verdict, with its arithmetic. docs/diagnosis.md gives the rules in order.

mod shortage;

use serde::Serialize;

use self::shortage::Shortage;
use crate::diagnosis::message::{Figures, Source};
use crate::support::units::{Bytes, GIB, MIB};

/// Messages print sizes with two decimals, so a sum of them may be off by this much.
const ROUNDING_BYTES: u64 = 24 * MIB;
/// The driver keeps the last of its free memory for page tables, and the allocator asks in whole segments.
const DRIVER_MARGIN_BYTES: u64 = 64 * MIB;
/// A CUDA context with its libraries' kernels, plus a desktop, rarely takes more.
const OVERHEAD_BYTES_MAX: u64 = 2 * GIB;
/// No single device is larger.
const DEVICE_BYTES_MAX: u64 = 512 * GIB;

/// Why a job ran out of memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(into = "&str")]
pub enum Verdict {
    /// One request exceeds the device.
    TooLarge,
    /// Live tensors fill it.
    Full,
    /// Idle memory would cover the request, were it in one piece.
    Fragmented,
    /// Something other than this allocator holds the memory.
    OtherProcess,
    /// A setting forbids using memory that is free.
    Capped,
    /// The figures contradict each other, or too few are left.
    Inconsistent,
    NoFailure,
}

impl From<Verdict> for &str {
    fn from(verdict: Verdict) -> Self {
        match verdict {
            Verdict::TooLarge => "too_large",
            Verdict::Full => "full",
            Verdict::Fragmented => "fragmented",
            Verdict::OtherProcess => "other_process",
            Verdict::Capped => "capped",
            Verdict::Inconsistent => "inconsistent",
            Verdict::NoFailure => "no_failure",
        }
    }
}

/// A verdict and its reasons.
#[derive(Clone, Debug, Serialize)]
pub struct Judgement {
    pub verdict: Verdict,
    /// False when a figure that could change the verdict is missing.
    pub certain: bool,
    pub summary: String,
    pub arithmetic: Vec<String>,
    /// What to change.
    pub advice: Vec<String>,
    /// What the input cannot tell.
    pub unknown: Vec<String>,
}

impl Judgement {
    pub fn new(verdict: Verdict, summary: impl Into<String>) -> Self {
        let summary = summary.into();
        Self { verdict, certain: true, summary, arithmetic: vec![], advice: vec![], unknown: vec![] }
    }

    fn because(mut self, step: String) -> Self {
        self.arithmetic.push(step);
        self
    }

    fn advise(mut self, advice: impl Into<String>) -> Self {
        self.advice.push(advice.into());
        self
    }

    fn doubt(mut self, unknown: impl Into<String>) -> Self {
        self.certain = false;
        self.unknown.push(unknown.into());
        self
    }
}

const USE_LESS: &str = "Hold less at once: a smaller batch or shorter sequences, activation checkpointing, mixed \
    precision, no gradients during evaluation, or a sharded or quantised model.";
const PASTE_ALL: &str = "Paste the whole message, from \"Tried to allocate\" to its last figure.";

/// The verdict on a failure.
pub fn judge(figures: &Figures) -> Judgement {
    let decided = too_large(figures).or_else(|| impossible(figures)).or_else(|| capped(figures));
    let mut judgement =
        decided.or_else(|| refused_with_room(figures)).unwrap_or_else(|| match figures.free_bytes {
            Some(free) => Shortage::new(figures, free).judge(),
            None => without_free_figure(figures),
        });
    if let Some(private) = figures.private_idle_bytes.filter(|&bytes| bytes >= held_bytes(figures) / 50) {
        judgement.advice.push(format!(
            "{} of the live figure is idle inside CUDA graphs' or other private pools, where no setting reaches \
             it. Capture fewer or smaller graphs, or let them share one pool.",
            Bytes(private)
        ));
    }
    judgement
}

/// The verdict where a replay has shown that idle memory was enough, whatever its share.
pub(super) fn fragmented(figures: &Figures) -> Judgement {
    let shortage = Shortage::new(figures, figures.free_bytes.unwrap_or(0));
    let mut judgement = shortage.fragmented(figures.idle_bytes.unwrap_or(0));
    judgement.arithmetic.insert(0, shortage.first_step());
    judgement
}

fn held_bytes(figures: &Figures) -> u64 {
    figures.live_bytes.unwrap_or(0).saturating_add(figures.idle_bytes.unwrap_or(0))
}

fn too_large(figures: &Figures) -> Option<Judgement> {
    let request = figures.request_bytes?;
    let (room, name) = match (figures.total_bytes, figures.free_bytes) {
        (Some(total), _) => (total, "on the whole device"),
        (None, Some(free)) if figures.source == Source::Snapshot => {
            (free + held_bytes(figures), "within this process's reach")
        }
        _ => (DEVICE_BYTES_MAX, "on any device"),
    };
    (request > room).then(|| one_huge_request(request, room, name))
}

fn one_huge_request(request: u64, room: u64, name: &str) -> Judgement {
    Judgement::new(
        Verdict::TooLarge,
        "One tensor needs more than all the memory there is. No allocator setting will help.",
    )
    .because(format!("{} requested > {} {name}", Bytes(request), Bytes(room)))
    .advise(
        "Check the shapes at the line that failed: an unintended broadcast, a full attention matrix or the \
             logits of a whole batch are the usual causes. If the size is intended, compute it in chunks.",
    )
}

fn impossible(figures: &Figures) -> Option<Judgement> {
    let (total, held, free) = (figures.total_bytes?, held_bytes(figures), figures.free_bytes.unwrap_or(0));
    (held + free > total + ROUNDING_BYTES).then(|| {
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

fn capped(figures: &Figures) -> Option<Judgement> {
    let limit = figures.limit_bytes.filter(|&limit| figures.total_bytes.is_none_or(|total| limit < total))?;
    let (request, free) = (figures.request_bytes?, figures.free_bytes?);
    let (held, idle) = (held_bytes(figures), figures.idle_bytes.unwrap_or(0));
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
        judgement = judgement.because(format!("{} is free on the device", Bytes(free))).advise(RAISE_THE_CAP);
        if live_would_fit && idle > 0 {
            let advice =
                format!("If the limit must stay, {} under it is idle. {}", Bytes(idle), cure(figures.source));
            judgement = judgement.advise(advice);
        }
        judgement
    })
}

const RAISE_THE_CAP: &str = "Raise or remove the limit: torch.cuda.set_per_process_memory_fraction() in the program \
    or a library, or per_process_memory_fraction or memory_limit_mb in the settings.";

fn refused_with_room(figures: &Figures) -> Option<Judgement> {
    let (request, free) = (figures.request_bytes?, figures.free_bytes?);
    if free <= request + request / 100 + DRIVER_MARGIN_BYTES {
        return None;
    }
    let judgement = if figures.source == Source::Snapshot {
        Judgement::new(
            Verdict::Capped,
            "The device had room, so a memory limit most likely refused the request.",
        )
        .advise(RAISE_THE_CAP)
        .doubt("A snapshot does not record the limit. The error message does, as \"allowed\".")
    } else {
        Judgement::new(Verdict::Inconsistent, "The driver refused a request although it reported room for it.")
            .advise(
                "No allocator setting will help. On Windows and WSL, GPU memory must be backed by host memory: \
                 check RAM and the page file. Elsewhere, look for a quota on a shared GPU, a `ulimit -v`, or a \
                 process that held the memory a moment earlier.",
            )
    };
    Some(judgement.because(format!("{} requested < {} free", Bytes(request), Bytes(free))))
}

fn without_free_figure(figures: &Figures) -> Judgement {
    if let (Some(request), Some(live), Some(total)) =
        (figures.request_bytes, figures.live_bytes, figures.total_bytes)
        && live + request > total - (total / 5).min(OVERHEAD_BYTES_MAX)
    {
        let (sum, device) = (Bytes(live + request), Bytes(total));
        let judgement = full().because(format!(
            "{} live + {} requested = {sum}, of {device}",
            Bytes(live),
            Bytes(request)
        ));
        return if live + request > total {
            judgement
        } else {
            judgement.doubt("The free and idle figures are cut off.")
        };
    }
    let judgement = if figures.known() == 0 {
        Judgement::new(Verdict::Inconsistent, "The GPU ran out of memory, but the error gives no figures to judge by.")
            .advise(
                "If the error goes on with \"Tried to allocate\", paste all of it. Otherwise it probably came from \
                 outside the caching allocator: while the CUDA context, cuBLAS or NCCL started, or host memory was \
                 pinned. Check with nvidia-smi whether another process fills the device.",
            )
    } else {
        Judgement::new(
            Verdict::Inconsistent,
            "The message is cut short before the figures that decide the cause.",
        )
        .advise(PASTE_ALL)
    };
    judgement.doubt("Whether live tensors, idle cache or another process filled the device.")
}

fn full() -> Judgement {
    Judgement::new(Verdict::Full, "Live tensors fill the device. No allocator setting will help.")
        .advise(USE_LESS)
}

fn cure(source: Source) -> &'static str {
    match source {
        Source::PyTorch | Source::Snapshot => {
            "Try PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or run the job under cudapool. Do not guess at \
             max_split_size_mb, which can multiply the memory held: `cudapool tune` replays a snapshot to find out."
        }
        Source::OldPyTorch => {
            "This PyTorch is older than 2.1. Upgrade, then try PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True. \
             On this release max_split_size_mb may help, but it can also multiply the memory held."
        }
        Source::MallocAsync => "Try PYTORCH_CUDA_ALLOC_CONF=backend:native,expandable_segments:True.",
        Source::Cudapool => {
            "cudapool moves idle pages to avoid this, unless expandable_segments or move_pages is False: remove \
             those. What remains shares pages with live tensors, or lies in private pools."
        }
    }
}

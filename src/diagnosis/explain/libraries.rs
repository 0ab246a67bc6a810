//! Verdicts on the failures of libraries other than a caching allocator, and on PyTorch's statistics.

use super::advice::{FIND_OTHERS, cure, how_to_record, use_less};
use super::judgement::{Judgement, Verdict};
use super::verdict::{DEVICE_BYTES_MAX, OVERHEAD_BYTES_MAX, idle_matters};
use crate::diagnosis::environment::Environment;
use crate::diagnosis::message::{Figures, Library, Message};
use crate::support::units::Bytes;

/// What is said of one library.
struct Guide {
    name: &'static str,
    /// What to change when it fails.
    advice: &'static str,
    /// What sets its own limit.
    limit: &'static str,
    /// What its message leaves open.
    unknown: &'static str,
}

const WHO_HELD_IT: &str = "Whether this program or another filled the device.";

fn guide(library: Library) -> Guide {
    let (name, advice, limit, unknown) = match library {
        Library::Cupy => (
            "CuPy's pool",
            "Work on smaller arrays, in place where possible, and delete those that are done with. If another library \
             in the process caches GPU memory, empty its cache or let the two share one pool.",
            "CUPY_GPU_MEMORY_LIMIT, or the pool's set_limit()",
            "How much of what the pool holds is idle: compare its used_bytes() with total_bytes().",
        ),
        Library::Nccl => (
            "NCCL",
            "Leave it headroom: cap the cache with a memory fraction below 1 (in a serving engine, lower its share of \
             the device), or call empty_cache() before the collective. A warm-up collective at the start makes NCCL \
             allocate while there is room.",
            "",
            "How much the cache held idle, and whether several ranks share this GPU. NCCL_DEBUG=INFO names the device.",
        ),
        Library::LlamaCpp => (
            "llama.cpp",
            "Put fewer layers on the GPU (--n-gpu-layers), shorten the context (--ctx-size), lower --ubatch-size, or \
             use a smaller quantisation. With several GPUs, change --tensor-split.",
            "",
            WHO_HELD_IT,
        ),
        Library::Jax => (
            "JAX",
            "Use a smaller batch, jax.checkpoint, or donated arguments. By default JAX takes 75% of the device at the \
             start and no more: raise XLA_PYTHON_CLIENT_MEM_FRACTION or, on a shared device, set \
             XLA_PYTHON_CLIENT_PREALLOCATE=false.",
            "XLA_PYTHON_CLIENT_MEM_FRACTION",
            "How full its pool was. jax.profiler.save_device_memory_profile() records that.",
        ),
        Library::Tensorflow => (
            "TensorFlow",
            "Use a smaller batch or input. TensorFlow takes nearly all free memory at the start, so on a shared device \
             set TF_FORCE_GPU_ALLOW_GROWTH=true. If its pool has room, TF_GPU_ALLOCATOR=cuda_malloc_async may help.",
            "memory_limit in the logical device's configuration",
            "How full its pool was. The lines `Limit:` and `InUse:`, later in its log, say so.",
        ),
        Library::OnnxRuntime => (
            "ONNX Runtime's arena",
            "Use a smaller batch or input, and set the provider's arena_extend_strategy to kSameAsRequested, so that \
             the arena does not double.",
            "the provider's gpu_mem_limit",
            "Whether this was the GPU's memory or the host's: the same arena serves both. Check the session's providers.",
        ),
        Library::Rmm => (
            "RMM",
            "Its pool could not grow, past either its maximum or the device. Raise maximum_pool_size if one is set; \
             otherwise work on smaller partitions, or turn on spilling or managed memory.",
            "maximum_pool_size, or the limiting adaptor's allocation_limit",
            "Whether the pool's own maximum or the device stopped it: RMM words both alike.",
        ),
        Library::Vllm => (
            "vLLM",
            "Lower max_num_seqs or gpu_memory_utilization: the key-value cache left too little for the work beside it.",
            "gpu_memory_utilization",
            WHO_HELD_IT,
        ),
        Library::Sglang => ("SGLang", "Lower --mem-fraction-static.", "--mem-fraction-static", WHO_HELD_IT),
        Library::Mps => (
            "PyTorch's MPS backend",
            "Use a smaller batch or model, and close other programs: the GPU shares the host's memory.",
            "PYTORCH_MPS_HIGH_WATERMARK_RATIO, past which the machine may swap",
            WHO_HELD_IT,
        ),
        Library::Rust => (
            "The Rust program",
            "Allocate through cudapool's pool: `stream.pooled()` with cudarc, or `cudapool::interpose!()` with candle. \
             Its error gives the figures, and CUDAPOOL_ALLOC_CONF=record:True writes a snapshot to explain.",
            "",
            WHO_HELD_IT,
        ),
        Library::Any | Library::Pytorch | Library::MallocAsync => {
            ("The program", "Hold less at once.", "", WHO_HELD_IT)
        }
    };
    Guide { name, advice, limit, unknown }
}

/// A request that a library could not serve.
pub fn refused(library: Library, figures: &Figures) -> Judgement {
    let Guide { name, advice, unknown, .. } = guide(library);
    let (request, held) = (figures.request_bytes.unwrap_or(0), figures.held_or_zero_bytes());
    let what = figures
        .request_bytes
        .map_or("ran out of memory".to_owned(), |bytes| format!("could not allocate {}", Bytes(bytes)));
    let failed = format!(
        "{name} {what}{}",
        figures.device.map_or(String::new(), |device| format!(" on device {device}"))
    );
    let sum = format!("{} held + {} requested = {}", Bytes(held), Bytes(request), Bytes(held + request));
    let room = figures.limit_bytes.into_iter().chain(figures.total_bytes).min();
    let judgement = match room {
        _ if request > figures.total_bytes.unwrap_or(DEVICE_BYTES_MAX) => {
            Judgement::new(Verdict::TooLarge, format!("{failed}, which is more than the device has."))
        }
        _ if library == Library::Nccl => {
            let summary = format!(
                "{failed}. It allocates outside the cache, so idle cached memory is not released for it."
            );
            Judgement { unknown: vec![unknown.to_owned()], ..Judgement::new(Verdict::OutsideCache, summary) }
        }
        Some(room) if held > 0 && held + request > room - (room / 10).min(OVERHEAD_BYTES_MAX) => {
            Judgement::new(
                Verdict::Full,
                format!("{failed}, because it had filled the memory that it may use."),
            )
            .because(format!("{sum}, of {}", Bytes(room)))
            .doubt(if figures.limit_bytes.is_some() {
                "Whether the device has room beyond that limit."
            } else {
                unknown
            })
        }
        Some(room) if figures.live_bytes.is_some() && figures.limit_bytes.is_some() => {
            Judgement::new(Verdict::Fragmented, format!("{failed}, although its pool had room in all."))
                .because(format!("{sum}, of {}", Bytes(room)))
                .doubt(
                    "Whether the pool was in pieces, or another process kept it from growing to its limit.",
                )
        }
        _ => {
            let size = room
                .map_or("; the device's size is not known, so give --capacity".to_owned(), |bytes| {
                    format!(", of {}", Bytes(bytes))
                });
            let mut judgement = Judgement::new(
                Verdict::Undetermined,
                format!("{failed}. The figures that would tell why are missing."),
            )
            .doubt(unknown);
            judgement.arithmetic.extend((held > 0).then(|| format!("{sum}{size}")));
            judgement
        }
    };
    let judgement = judgement.advise(advice);
    if judgement.verdict == Verdict::Undetermined {
        judgement.advise("Check with nvidia-smi whether another process holds memory on the device.")
    } else {
        judgement
    }
}

/// A request that a library's own limit refused.
pub fn over_limit(message: &Message) -> Judgement {
    let (Guide { name, advice, limit, .. }, figures) = (guide(message.library), &message.figures);
    let known = [
        (figures.request_bytes, "requested"),
        (figures.held_bytes, "held"),
        (figures.limit_bytes, "allowed"),
        (message.values.get("available"), "left under the limit"),
    ];
    let known: Vec<String> =
        known.iter().filter_map(|(bytes, role)| Some(format!("{} {role}", Bytes((*bytes)?)))).collect();
    Judgement {
        arithmetic: Vec::from_iter((!known.is_empty()).then(|| known.join(", "))),
        unknown: vec!["Whether the device has room beyond the limit.".to_owned()],
        ..Judgement::new(Verdict::Capped, format!("{name} refused a request because of its own limit."))
    }
    .advise(format!("Raise the limit: {limit}."))
    .advise(advice)
}

/// An engine that found too little free memory when it started.
pub fn device_taken(message: &Message) -> Judgement {
    let Guide { name, limit, .. } = guide(message.library);
    let (Some(free), Some(total)) =
        (message.figures.free_bytes, message.figures.total_bytes.filter(|&bytes| bytes > 0))
    else {
        return Judgement::new(
            Verdict::OtherProcess,
            format!("Some devices were in use before {name} started."),
        )
        .advise(FIND_OTHERS);
    };
    let (used, share) = (total.saturating_sub(free), (100.0 * free as f64 / total as f64).floor() / 100.0);
    let judgement =
        Judgement::new(Verdict::OtherProcess, format!("{} was in use before {name} started.", Bytes(used)))
            .because(format!("{} device - {} free = {} in use", Bytes(total), Bytes(free), Bytes(used)));
    let lower =
        format!("A {limit} of {share:.2} or less passes this check, if the model fits in that share.");
    // That little is the CUDA context and a desktop, which cannot be stopped.
    if used < OVERHEAD_BYTES_MAX {
        judgement.advise(lower).advise(FIND_OTHERS)
    } else {
        judgement.advise(FIND_OTHERS).advise(lower)
    }
}

/// An engine whose budget leaves too little for its key-value cache.
pub fn small_cache(message: &Message) -> Judgement {
    let (Guide { name, limit, .. }, value) = (guide(message.library), |name| message.values.get(name));
    let summary =
        format!("{name}'s budget leaves too little for its key-value cache. No allocator setting will help.");
    let mut judgement = Judgement::new(Verdict::OverBudget, summary);
    if let (Some(needed), Some(available)) = (value("request"), value("available")) {
        judgement =
            judgement.because(format!("{} needed > {} left for the cache", Bytes(needed), Bytes(available)));
    }
    match (value("tokens"), value("wanted tokens")) {
        (Some(tokens), Some(wanted)) => {
            judgement = judgement
                .because(format!("the budget holds {tokens} tokens, and one request may have {wanted}"))
                .advise(format!("Lower max_model_len to {tokens} or less."));
        }
        (_, Some(wanted)) => judgement = judgement.advise(format!("Lower max_model_len from {wanted}.")),
        _ => {}
    }
    judgement.advise(format!(
        "Raise {limit} if the device has room, or make room with a quantised model or tensor parallelism."
    ))
}

/// PyTorch's statistics, once they count a failure. They are printed later, so their peaks say most.
pub fn statistics(message: &Message, environment: &Environment) -> Judgement {
    let (figures, value) = (&message.figures, |name| message.values.get(name));
    let counts = format!("failed requests: {}; retries: {}", value("count").unwrap_or(0), message.recoveries);
    let unknown = "The failed request and the state at that moment, which the error message gives.";
    let undetermined = || {
        Judgement::new(Verdict::Undetermined, "A request failed, and these statistics do not tell why.")
            .advise(how_to_record(environment))
    };
    let (Some(peak_live), Some(peak_held)) = (value("peak live"), value("peak held")) else {
        return undetermined().because(counts).doubt(unknown);
    };
    let excess = peak_held.saturating_sub(peak_live);
    // Expandable segments never count as split, and the rest of the idle memory is released before a failure.
    let stuck = value("peak split").map_or(excess, |split| split.min(excess));
    let is_far_from_full = figures.total_bytes.is_some_and(|total| peak_held < total / 2);
    let mut judgement = if idle_matters(stuck, peak_held) {
        Judgement::new(Verdict::Fragmented, "Much memory was idle, in pieces that could not be released.")
            .advise(cure(figures.source, environment))
    } else if idle_matters(excess, peak_held) || is_far_from_full {
        undetermined()
    } else {
        Judgement::new(Verdict::Full, "Nearly all that PyTorch held was in live tensors.")
            .advise(use_less(environment))
    }
    .because(counts)
    .because(format!(
        "{} peak held - {} peak live = {}",
        Bytes(peak_held),
        Bytes(peak_live),
        Bytes(excess)
    ));
    if let (Some(split), Some(held)) = (value("split"), value("held")) {
        judgement = judgement.because(format!(
            "{} of the {} held is idle and non-releasable",
            Bytes(split),
            Bytes(held)
        ));
    }
    judgement.doubt(unknown)
}

/// An allocator that reached the device's limit and recovered.
pub fn pressure(message: &Message, environment: &Environment) -> Judgement {
    let times =
        if message.recoveries == 1 { "once".to_owned() } else { format!("{} times", message.recoveries) };
    if message.library != Library::Pytorch {
        let Guide { name, .. } = guide(message.library);
        let summary =
            format!("No fatal failure, but {name} ran short of memory {times} and chose a slower way.");
        return Judgement::new(Verdict::Pressure, summary).advise("A smaller batch may run faster.");
    }
    let summary = format!(
        "No fatal failure, but the allocator hit the device's limit and flushed its cache {times}. Each flush waits for the GPU, which is slow."
    );
    Judgement::new(Verdict::Pressure, summary).advise(format!(
        "Give a snapshot to `cudapool tune`, which finds the settings that avoid it. {}",
        how_to_record(environment)
    ))
}

//! What libraries say about memory. A new wording is one row; `phrase` has the notation.
//!
//! PyTorch's own message with figures is not here, as it is read even when cut or reordered: see `figures`.

use self::Library::*;
use self::Meaning::*;
use crate::diagnosis::environment::Clue::{
    self, Amd, BatchOfOne, BrokenCollective, Checkpointing, ExpandableByShortVariable, ExpandableIsOn,
    JoinsOutputs, LacksExpandable, MaxSplitIsSet, MixedPrecision, NoGradients, OtherVendor, Quantised,
    ReadsShortVariable, Sharded,
};

/// Who reports a failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Library {
    /// The wording does not tell. The log's other lines may.
    Any,
    Pytorch,
    MallocAsync,
    Mps,
    Vllm,
    Sglang,
    Cupy,
    Nccl,
    LlamaCpp,
    Jax,
    Tensorflow,
    OnnxRuntime,
    Rmm,
    /// cudarc, candle or another Rust program.
    Rust,
}

/// What a wording tells.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Meaning {
    /// A caching allocator failed, with the figures that decide why.
    Shortage,
    /// A request failed.
    Refused,
    /// A request failed on the library's own limit.
    OverLimit,
    /// An engine found too little of the device free when it started.
    DeviceTaken,
    /// An engine's budget leaves too little for its key-value cache.
    SmallCache,
    /// `count` failed requests and `so far` retries, with the allocator's statistics.
    Statistics,
    /// The GPU's memory ran out, and no more is said.
    Bare,
    /// The allocator reached the device's limit and recovered: `count` times, or `so far` in all, or else once.
    Pressure,
    /// The host's memory ran out.
    Host,
    /// It speaks of running out of memory.
    Vague,
    /// More figures for a failure of this library.
    Detail,
    /// The library is in use.
    Names,
    /// A fact about the job.
    Shows(Clue),
    /// PyTorch's `release`.
    Release,
}

/// The library, the meaning, and the phrases. The first phrase must match; the others may follow within a few lines.
pub(super) type Wording = (Library, Meaning, &'static [&'static str]);

/// Of the failures and warnings that one line matches, the first here counts.
#[rustfmt::skip]
pub(super) const WORDINGS: &[Wording] = &[
    (Any, Host, &["you tried to allocate"]),
    (Any, Host, &["DefaultCPUAllocator: not enough memory"]),
    (Any, Host, &["Out of memory: Kill"]),
    (Any, Host, &["cgroup out of memory"]),
    (Any, Host, &["oom-kill event"]),
    (Any, Host, &["invoked oom-killer"]),
    (Any, Host, &["OOMKilled: true"]),
    (Any, Host, &["Reason: OOMKilled"]),
    (Any, Host, &["task {count}: Out Of Memory"]),
    (Any, Host, &["Unable to allocate {request} for an array with shape"]),
    (Any, Host, &["killed due to the node running low on memory"]),
    (Any, Host, &["OOM when allocating tensor with shape … device:CPU:0 by allocator"]),
    (Any, Host, &["failed to allocate CPU buffer of size"]),

    (Pytorch, Statistics, &["CUDA OOMs: {count} | cudaMalloc retries: {so far}", "Allocated memory {live} {peak live}",
        "GPU reserved memory {held} {peak held}", "Non-releasable memory {split} {peak split}"]),
    (Pytorch, Statistics, &["num_alloc_retries: {so far} … num_ooms: {count}"]),
    (Pytorch, Statistics, &["num_ooms: {count}"]),
    (Pytorch, Statistics, &["{count} CUDA OOM errors thrown"]),
    (Pytorch, Pressure, &["{count} pytorch allocator cache flushes since last step"]),
    (Pytorch, Pressure, &["{so far} CUDA memory allocation retries"]),
    (Pytorch, Pressure, &["num_alloc_retries: {so far}"]),
    (Pytorch, Pressure, &["memory mapping failed with OOM on device {device}"]),
    (Pytorch, Pressure, &["memory allocation failed with OOM on device {device}"]),
    (Mps, OverLimit, &["MPS backend out of memory (MPS allocated: {held}", "max allowed: {limit}", "Tried to allocate {request}"]),
    (Rust, Shortage, &["OutOfMemory device: {device}, request_bytes: {request}, live_bytes: {live}, held_bytes: {held}",
        "limit_bytes: {limit}", "device_free_bytes: {free}", "device_total_bytes: {total}"]),

    (Vllm, DeviceTaken, &["Free memory on device … ({free:GiB}/{total}) on startup is less than desired",
        "GPU memory utilization … {request}). Decrease"]),
    (Vllm, SmallCache, &["max seq len ({wanted tokens}) is larger than the maximum number of tokens",
        "stored in KV cache ({tokens})"]),
    (Vllm, SmallCache, &["max seq len ({wanted tokens}), ({request} KV cache is needed",
        "available KV cache memory ({available})", "estimated maximum model length is {tokens}"]),
    (Vllm, SmallCache, &["No available memory for the cache blocks"]),
    (Vllm, Refused, &["out of memory occurred when warming up"]),
    (Sglang, SmallCache, &["Not enough memory. Please try to increase --mem-fraction-static"]),
    (Sglang, DeviceTaken, &["memory capacity is unbalanced"]),

    (Cupy, OverLimit, &["Out of memory allocating {request} (allocated so far: {held}, limit set to: {limit}"]),
    (Cupy, Refused, &["Out of memory allocating {request} (allocated so far: {held}"]),
    (Cupy, Refused, &["out of memory to allocate {request} (total"]),
    (Cupy, Refused, &["cupy.cuda.memory.OutOfMemoryError: Out of memory allocating {request}"]),

    (Nccl, Refused, &["Failed to CUDA calloc {request}"]),
    (Nccl, Refused, &["Failed to CUDA calloc async {request}"]),
    (Nccl, Refused, &["Failed to CUDA malloc {request}"]),
    (Nccl, Refused, &["NCCL WARN Cuda failure … out of memory"]),

    (LlamaCpp, Refused, &["allocating {request} on device {device}: cudaMalloc failed"]),
    (LlamaCpp, Refused, &["failed to allocate CUDA{device} buffer of size {request}"]),
    (LlamaCpp, Refused, &["failed to allocate ROCm{device} buffer of size {request}"]),
    (LlamaCpp, Refused, &["failed to allocate Vulkan{device} buffer of size {request}"]),
    (LlamaCpp, Refused, &["ggml_vulkan: Device memory allocation of size {request} failed"]),
    (LlamaCpp, Refused, &["unable to allocate CUDA{device} buffer"]),
    (LlamaCpp, Refused, &["unable to allocate ROCm{device} buffer"]),
    (LlamaCpp, Refused, &["failed to allocate buffer for kv cache"]),

    (Tensorflow, Pressure, &["ran out of memory trying to allocate … The caller indicates that this is not a failure"]),
    (Tensorflow, Pressure, &["Garbage collection: deallocate free memory regions"]),
    (Tensorflow, Refused, &["ran out of memory trying to allocate {request}"]),
    (Tensorflow, Refused, &["OOM when allocating tensor with shape[{shape}] and type {type}"]),
    (Tensorflow, Refused, &["OOM when allocating tensor"]),
    (Tensorflow, Refused, &["({request}) from device: CUDA_ERROR_OUT_OF_MEMORY"]),
    (Tensorflow, Refused, &["failed to allocate memory [Op:"]),
    (Tensorflow, Refused, &["Dst tensor is not initialized"]),
    (Tensorflow, Detail, &["Limit: {limit} InUse: {live} MaxInUse"]),
    (Jax, Refused, &["Out of memory while trying to allocate {request}"]),
    (Jax, Refused, &["RESOURCE_EXHAUSTED: Out of memory allocating {request}"]),
    (Jax, Refused, &["Failed to allocate request for {request} (…) on device ordinal {device}"]),
    (Jax, Refused, &["Attempting to allocate … That was not possible"]),

    (OnnxRuntime, OverLimit, &["Available memory of {available} is smaller than requested bytes of {request}"]),
    (OnnxRuntime, Refused, &["Failed to allocate memory for requested buffer of size {request}"]),
    (OnnxRuntime, Refused, &["Failed to find a free memory block despite calling Extend", "rounded_bytes={request}"]),
    (OnnxRuntime, Refused, &["CUDA failure 2: out of memory ; GPU={device}"]),

    (Rmm, OverLimit, &["limiting_resource_adaptor … Exceeded memory limit", "(failed to allocate {request}"]),
    (Rmm, Refused, &["Maximum pool size exceeded", "(failed to allocate {request}", "current/max/try size = {held}, {limit}"]),
    (Rmm, Refused, &["std::bad_alloc: out_of_memory", "(failed to allocate {request}"]),
    (Rmm, Refused, &["RMM_ERROR_OUT_OF_MEMORY"]),

    (Any, Refused, &["Out of memory allocating {request}"]),
    (Cupy, Bare, &["CUDADriverError: CUDA_ERROR_OUT_OF_MEMORY"]),
    (Rust, Bare, &["DriverError(CUDA_ERROR_OUT_OF_MEMORY"]),
    (MallocAsync, Bare, &["Allocation on device"]),
    (Any, Bare, &["CUDA out of memory"]),
    (Any, Bare, &["HIP out of memory"]),
    (Any, Bare, &["CUDA error: out of memory"]),
    (Any, Bare, &["HIP error: out of memory"]),
    (Any, Bare, &["ROCm error: out of memory"]),
    (Any, Bare, &["CUDA driver error: out of memory"]),
    (Any, Bare, &["CUDA runtime error (2) : out of memory"]),
    (Any, Bare, &["Cuda failure 2 'out of memory'"]),
    (Any, Bare, &["Cuda failure 'out of memory'"]),
    (Any, Bare, &["cudaMalloc failed: out of memory"]),
    (Any, Bare, &["Triton Error [CUDA]: out of memory"]),
    (Any, Bare, &["_STATUS_ALLOC_FAILED"]),
    (Any, Bare, &["cudaErrorMemoryAllocation"]),

    (Any, Vague, &["out of memory"]),
    (Any, Vague, &["out of device memory"]),
    (Any, Vague, &["out of GPU memory"]),
    (Any, Vague, &["out of VRAM"]),
    (Any, Vague, &["OOM"]),
    (Any, Vague, &["MemoryError"]),
    (Any, Vague, &["bad_alloc"]),
    (Any, Vague, &["bad allocation"]),
    (Any, Vague, &["RESOURCE_EXHAUSTED"]),
    (Any, Vague, &["memory exhausted"]),
    (Any, Vague, &["not enough … memory"]),
    (Any, Vague, &["not have enough … memory"]),
    (Any, Vague, &["not enough VRAM"]),
    (Any, Vague, &["insufficient … memory"]),
    (Any, Vague, &["memory is insufficient"]),
    (Any, Vague, &["requires more … memory"]),
    (Any, Vague, &["exceeded … memory limit"]),
    (Any, Vague, &["memory limit exceeded"]),
    (Any, Vague, &["failed to allocate"]),
    (Any, Vague, &["Failed to CUDA … alloc"]),
    (Any, Vague, &["unable to allocate"]),
    (Any, Vague, &["cannot allocate"]),
    (Any, Vague, &["can't allocate"]),
    (Any, Vague, &["could not allocate"]),
    (Any, Vague, &["couldn't allocate"]),
    (Any, Vague, &["allocation failed"]),
    (Any, Vague, &["allocation failure"]),
    (Any, Vague, &["memory allocation of {request} failed"]),
    (Any, Vague, &["alloc failed"]),

    (Pytorch, Names, &["torch"]),
    (Pytorch, Names, &["RuntimeError: CUDA error: out"]),
    (Pytorch, Names, &["RuntimeError: CUDA error: CUBLAS"]),
    (Pytorch, Names, &["RuntimeError: CUDA out of memory"]),
    (Pytorch, Names, &["RuntimeError: CUDA runtime error"]),
    (Pytorch, Names, &["RuntimeError: HIP"]),
    (Cupy, Names, &["cupy.cuda"]),
    (Cupy, Names, &["cupy_backends"]),
    (Nccl, Names, &["ncclUnhandledCudaError"]),
    (LlamaCpp, Names, &["ggml"]),
    (LlamaCpp, Names, &["llama runner"]),
    (Jax, Names, &["jaxlib"]),
    (Jax, Names, &["jax/_src"]),
    (Jax, Names, &["JaxRuntimeError"]),
    (Tensorflow, Names, &["tensorflow.python"]),
    (Tensorflow, Names, &["tensorflow/python"]),
    (Tensorflow, Names, &["tensorflow/core"]),
    (OnnxRuntime, Names, &["onnxruntime"]),
    (Rmm, Names, &["RMM"]),
    (Rmm, Names, &["rmm/mr"]),
    (Rust, Names, &["panicked at"]),
    (Rust, Names, &["RUST_BACKTRACE"]),
    (Rust, Names, &["cudarc::"]),
    (Rust, Names, &["candle_core"]),

    (Any, Release, &["PyTorch version: {release}"]),
    (Any, Shows(Clue::PredatesCudapool), &["total capacty"]),
    (Any, Shows(Clue::PredatesCudapool), &["try setting max_split_size_mb to avoid"]),
    (Any, Shows(Amd), &["HIP out of memory"]),
    (Any, Shows(Amd), &["HIP error"]),
    (Any, Shows(Amd), &["try setting PYTORCH_HIP_ALLOC_CONF"]),
    (Any, Shows(Amd), &["c10/hip/"]),
    (Any, Shows(OtherVendor), &["XPU out of memory"]),
    (Any, Shows(OtherVendor), &["NPU out of memory"]),
    (Any, Shows(OtherVendor), &["MUSA out of memory"]),
    (Any, Shows(Clue::Windows), &["Platform: Windows"]),
    (Any, Shows(Clue::Windows), &["OS: Microsoft Windows"]),
    (Any, Shows(ReadsShortVariable), &["try setting PYTORCH_ALLOC_CONF"]),
    (Any, Shows(LacksExpandable), &["expandable_segments not supported"]),
    (Any, Shows(ExpandableIsOn), &["expandable_segments:True"]),
    (Any, Shows(ExpandableIsOn), &["expandable_segments: memory mapping failed"]),
    (Any, Shows(ExpandableByShortVariable), &["PYTORCH_ALLOC_CONF=expandable_segments:True"]),
    (Any, Shows(MaxSplitIsSet), &["max_split_size_mb:{count}"]),
    (Any, Shows(Clue::Vllm), &["site-packages/vllm/"]),
    (Any, Shows(Clue::Vllm), &["dist-packages/vllm/"]),
    (Any, Shows(Clue::Vllm), &["gpu_memory_utilization"]),
    (Any, Shows(JoinsOutputs), &["torch_pad_and_concatenate"]),
    (Any, Shows(JoinsOutputs), &["in nested_concat"]),
    (Any, Shows(JoinsOutputs), &["in dim_zero_cat"]),
    (Any, Shows(BrokenCollective), &["collective operation timeout"]),
    (Any, Shows(BrokenCollective), &["gather_object"]),
    (Any, Shows(BrokenCollective), &["broadcast_object_list"]),
    (Any, Shows(BrokenCollective), &["DistBackendError"]),
    (Any, Shows(Checkpointing), &["gradient_checkpointing=True"]),
    (Any, Shows(Checkpointing), &["gradient checkpointing enabled"]),
    (Any, Shows(Checkpointing), &["incompatible with gradient checkpointing"]),
    (Any, Shows(Checkpointing), &["torch/utils/checkpoint.py\", line"]),
    (Any, Shows(MixedPrecision), &["bf16=True"]),
    (Any, Shows(MixedPrecision), &["fp16=True"]),
    (Any, Shows(MixedPrecision), &["mixed_precision: bf16"]),
    (Any, Shows(MixedPrecision), &["mixed_precision: fp16"]),
    (Any, Shows(MixedPrecision), &["Automatic Mixed Precision (AMP)"]),
    (Any, Shows(MixedPrecision), &["autocast_mode.py\", line"]),
    (Any, Shows(Quantised), &["load_in_4bit=True"]),
    (Any, Shows(Quantised), &["load_in_8bit=True"]),
    (Any, Shows(Sharded), &["torch/distributed/fsdp"]),
    (Any, Shows(Sharded), &["deepspeed/runtime/zero/stage3"]),
    (Any, Shows(BatchOfOne), &["batch_size={batch}"]),
    (Any, Shows(BatchOfOne), &["batch size per device = {batch}"]),
    (Any, Shows(NoGradients), &["in decorate_context"]),
];

/// Words before a phrase that make it a tip, and no report of what happened.
#[rustfmt::skip]
pub(super) const HEDGES: [&str; 14] = [
    "ifyouarerunning", "ifyourun", "ifyouencounter", "ifyousee", "ifyouget", "toavoid", "toprevent", "maycause",
    "cancause", "mayleadto", "incaseof", "trysetting", "considersetting", "youcanset",
];

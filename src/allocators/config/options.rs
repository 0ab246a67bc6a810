//! The table of options.

use super::builder::ConfigBuilder;
use super::divisions::Divisions;
use super::kinds::{Choice, Count, Flag, Kind, Mebibytes, OrOff, PowerOfTwo, Seconds, Share, Text, Unset};
use super::values::Config;

/// One row of the table.
#[derive(Debug)]
pub struct OptionSpec {
    /// Its name in a settings string.
    pub key: &'static str,
    /// A PyTorch release known to take this key, the earliest such. `None` for cudapool's own options.
    pub pytorch_since: Option<&'static str>,
    /// What it does. Empty for a key of PyTorch's that is checked and then ignored.
    pub help: &'static str,
    /// Describes the values that it takes.
    pub expects: fn() -> String,
    /// Stores a typed value, and returns its correct spelling.
    pub(super) apply: fn(&mut Config, &str) -> Result<String, String>,
    /// The stored value, spelled so that `apply` restores it.
    pub(super) show: fn(&Config) -> String,
}

impl OptionSpec {
    /// Whether PyTorch itself takes this key. It refuses a string that holds any other.
    pub fn in_pytorch(&self) -> bool {
        self.pytorch_since.is_some()
    }

    /// Whether it changes anything in cudapool.
    pub fn has_effect(&self) -> bool {
        !self.help.is_empty()
    }

    /// The option of this name, whatever its letter case and the marks between its words.
    pub fn named(typed: &str) -> Option<&'static Self> {
        let typed = letters(typed);
        OPTIONS.iter().find(|option| letters(option.key) == typed)
    }

    /// The option that a misspelled name most likely stands for.
    pub(super) fn nearest(typed: &str) -> Option<&'static Self> {
        let typed = letters(typed);
        let likeness = |option: &Self| {
            // People rarely mean one of the ignored keys, several of which resemble a useful one.
            let preference = if option.has_effect() { 0.05 } else { 0.0 };
            strsim::sorensen_dice(&letters(option.key), &typed) + preference
        };
        let scored = OPTIONS.iter().map(|option| (option, likeness(option)));
        scored.filter(|&(_, score)| score > 0.35).max_by(|a, b| a.1.total_cmp(&b.1)).map(|(option, _)| option)
    }
}

fn letters(name: &str) -> String {
    name.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

/// An effective row is `key(builder's argument) => Config's field: kind, PyTorch release;` under its help.
/// An ignored row is `key: kind, PyTorch release;`.
macro_rules! options {
    (
        effective { $( $(#[doc = $help:literal])+ $key:ident($argument:ty) => $field:ident: $kind:expr, $since:expr; )* }
        ignored { $( $ignored_key:ident: $ignored_kind:expr, $ignored_since:literal; )* }
    ) => {
        pub(super) static OPTIONS: &[OptionSpec] = &[
            $(OptionSpec {
                key: stringify!($key),
                pytorch_since: $since,
                help: concat!($($help),+).trim_ascii(),
                expects: || $kind.expects(),
                apply: |config, text| {
                    config.$field = $kind.parse(text)?;
                    Ok($kind.respell(text, &config.$field))
                },
                show: |config| $kind.show(&config.$field),
            },)*
            $(OptionSpec {
                key: stringify!($ignored_key),
                pytorch_since: Some($ignored_since),
                help: "",
                expects: || $ignored_kind.expects(),
                apply: |_, text| $ignored_kind.parse(text).map(|value| $ignored_kind.show(&value)),
                show: |_| String::new(),
            },)*
        ];

        impl ConfigBuilder {
            $(
                $(#[doc = $help])+
                pub fn $key(self, value: $argument) -> Self {
                    self.with(stringify!($key), value)
                }
            )*
        }
    };
}

options! {
    effective {
        /// `True` backs the pool with pages that are mapped on demand, and `False` with plain segments from
        /// `cuMemAlloc`. Unset, it uses pages wherever the device has them.
        expandable_segments(bool) => expandable_segments: Unset(Flag), Some("2.1");
        /// A miss that would take the pool past this share of its limit uses idle pages instead, and gives back the
        /// idle memory that is still above it. It needs no memory fraction to be set.
        garbage_collection_threshold(f64) => garbage_collection_threshold: Unset(Share::Inside), Some("1.13");
        /// Blocks of this size or more are never cut up for smaller requests. With pages, such requests get
        /// addresses of their own. It must be at least `large_segment_size_mb`.
        max_split_size_mb(u64) => max_split_size_bytes: Unset(Mebibytes { least: 1 }), Some("1.13");
        /// With segments, a request of `max_split_size_mb` or more takes an idle block only if less than this
        /// much is left over. It must be at least `large_segment_size_mb`, which is also its value when unset.
        max_non_split_rounding_mb(u64) => max_non_split_rounding_bytes: Unset(Mebibytes { least: 1 }), Some("2.6");
        /// The size of a page for blocks above 1 MiB, and of the plain segments that requests of 1 to 10 MiB share.
        large_segment_size_mb(u64) => large_segment_bytes: Mebibytes { least: 11 }, Some("2.11");
        /// Rounds each request up to one of this many steps between two powers of two, so that similar sizes
        /// share blocks. A list such as `[256:1,512:2,>:8]` gives the count by size in MiB.
        roundup_power2_divisions(u32) => roundup_divisions: Divisions, Some("1.13");
        /// The pool holds at most this share of the device.
        per_process_memory_fraction(f64) => memory_fraction: Share::Closed, Some("2.10");
        /// The pool holds at most this much. With a memory fraction too, the lower limit applies.
        memory_limit_mb(u64) => memory_limit_bytes: Unset(Mebibytes { least: 1 }), None;
        /// Like `garbage_collection_threshold`, but for this share above the peak of live memory. Below 0.03, pages
        /// shrink in proportion. It costs driver calls and waits, so set it only to leave room for others. In Rust,
        /// `off` is `None`.
        max_waste(Option<f64>) => max_waste: OrOff(Share::Closed), None;
        /// `False` forbids all moving of pages, so that no page is ever reached through a second address.
        move_pages(bool) => move_pages: Flag, None;
        /// `False` applies PyTorch's rule to every stream: memory leaves one only once the whole device has been
        /// seen to finish, even if the stream has gone or its frees are ordered, as those of cudarc are.
        share_streams(bool) => share_streams: Flag, None;
        /// `False` has the host wait where a stream would be ordered behind another in order to take its memory.
        cross_stream_waits(bool) => cross_stream_waits: Flag, None;
        /// `True` checks trusted streams too, such as PyTorch's own. Each allocation then asks the driver whether
        /// its stream is capturing, so that a graph which other code captures there gets memory of its own.
        check_streams(bool) => check_streams: Flag, None;
        /// Lets the process-wide allocators serve a request that would otherwise fail from host memory, up to this
        /// much for each device. It is many times slower, and needs CUDA 12.2.
        spill_mb(u64) => spill_bytes: Unset(Mebibytes { least: 0 }), None;
        /// `True` makes PyTorch take pinned host memory from cudapool, which does not round it up to a power of two.
        host_pool(bool) => host_pool: Flag, None;
        /// The process-wide allocators give their cache back after this long with no allocation. Unset, only the
        /// interposer does, after a second.
        idle_release_s(Option<f64>) => idle_release: Unset(OrOff(Seconds)), None;
        /// `True` makes the process-wide allocators keep a history, and write it as a PyTorch snapshot at exit and
        /// on running out of memory. `CUDAPOOL_SNAPSHOT_PATH` names the file.
        record(bool) => record: Flag, None;
        /// The number of newest events that `record` keeps for each device.
        record_max_entries(u64) => record_max_entries: Count, None;
        /// `True` makes the process-wide allocators print, at exit, what is still allocated, by tag.
        report_leaks(bool) => report_leaks: Flag, None;
        /// `True` makes the process-wide allocators poison fresh and freed blocks and check guard bytes around
        /// them. It is slow: every free waits for the device.
        debug(bool) => debug: Flag, None;
    }
    ignored {
        backend: Choice(&["native", "cudaMallocAsync"]), "2.0";
        roundup_bypass_threshold_mb: Mebibytes { least: 0 }, "1.13";
        release_lock_on_cudamalloc: Flag, "2.2";
        release_lock_on_hipmalloc: Flag, "2.2";
        graph_capture_record_stream_reuse: Flag, "2.9";
        throw_on_cudamalloc_oom: Flag, "2.12";
        expandable_segments_reserve: Text, "2.15";
        expandable_segments_reserve_by_class: Text, "2.15";
        pinned_use_cuda_host_register: Flag, "2.6";
        pinned_use_hip_host_register: Flag, "2.6";
        pinned_use_background_threads: Flag, "2.6";
        pinned_free_catch_all: Flag, "2.12";
        pinned_num_register_threads: PowerOfTwo { most: 128 }, "2.2";
        pinned_reserve_segment_size_mb: Mebibytes { least: 1 }, "2.10";
        pinned_max_round_threshold_mb: Mebibytes { least: 0 }, "2.13";
        pinned_max_cached_size_mb: Mebibytes { least: 0 }, "2.13";
    }
}

// What torch.cuda.memory._record_memory_history asked for, and the library's events as PyTorch's entries.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <deque>
#include <mutex>
#include <optional>

#include "callers.hpp"
#include "glue.hpp"

namespace cudapool {

using torch_alloc::RecordContext;
using torch_alloc::TraceEntry;
using Annotation = decltype(torch_alloc::SnapshotInfo::external_annotations)::value_type;
using Stack = std::shared_ptr<c10::GatheredContext>;

// In the order of TraceEntry::Action. Only newer releases have the last.
inline constexpr const char* kActionNames[] = {"alloc",        "free_requested", "free_completed", "segment_alloc",
                                               "segment_free", "segment_map",    "segment_unmap",  "snapshot",
                                               "oom",          "annotate"};

inline std::optional<TraceEntry::Action> action_named(std::string_view name) {
  const auto found = std::ranges::find(kActionNames, name);
  return found == std::end(kActionNames) ? std::nullopt : std::optional(TraceEntry::Action(found - kActionNames));
}

// The context that the library keeps with a block, a segment or an event.
struct CallSite {
  Stack stack;
  bool shows_in_history;  // and not only on its block
  std::string compile_context;

  explicit operator bool() const { return stack || !compile_context.empty(); }
  static Stack stack_of(const void* data) { return data ? static_cast<const CallSite*>(data)->stack : nullptr; }
};

template <class Entry>
void set_metadata(Entry& entry, const char* text) {
  if constexpr (requires { entry.user_metadata_; }) entry.user_metadata_ = text;
}

// Nothing, for an event of a kind that PyTorch lacks.
inline std::optional<TraceEntry> trace_entry(const cudapool_internal_event& event) {
  const auto action = action_named(event.action);
  if (!action) return std::nullopt;
  const auto* site = static_cast<const CallSite*>(event.context);
  TraceEntry entry(*action, event.device, event.address, event.size, reinterpret_cast<cudaStream_t>(event.stream),
                   {event.pool.high, event.pool.low}, 0, site && site->shows_in_history ? site->stack : nullptr,
                   site && !site->compile_context.empty() ? site->compile_context : "N/A");
  set_metadata(entry, event.tag);
  entry.time_.t_ = event.time_us;
  return entry;
}

class History {
 public:
  struct Options {
    torch_alloc::CreateContextFn gather_stack;
    size_t max_entries;
    RecordContext stacks_for;
    unsigned skipped_actions;  // bit i: TraceEntry::Action i
  };

  static inline thread_local std::vector<std::string> compile_contexts;

  bool is_enabled() const { return is_enabled_.load(std::memory_order_relaxed); }
  bool shows(TraceEntry::Action action) const { return !(skipped_actions_ >> action & 1); }

  // No options turn it off.
  void set(std::optional<Options> options, bool clear) {
    const std::lock_guard lock(mutex_);
    if (standing_) {
      clear = false;
      if (!options) options = standing_;
      options->max_entries = std::max(options->max_entries, standing_->max_entries);
    }
    options_ = options.value_or(Options{});
    check(cudapool_internal_record_history(options_.max_entries, clear));
    skipped_actions_ = options_.skipped_actions;
    gather_stack_ = options_.gather_stack;
    stacks_for_ = options_.stacks_for;
    is_enabled_ = options.has_value();
    if (clear || !options) annotations_.clear(), block_annotations_.clear();
  }

  // Under record:True, a program that starts and stops a history of its own must not cut that one short.
  void keep_for_good() {
    const std::lock_guard lock(mutex_);
    standing_ = options_;
  }

  // Takes the interpreter's lock, so it must run before the library takes its own.
  Stack stack_if(RecordContext wanted) const {
    const auto gather = gather_stack_.load();
    return gather && stacks_for_.load() >= wanted ? gather() : nullptr;
  }

  cudapool_internal_object call_site_if(RecordContext wanted) const {
    return hand_over(CallSite{stack_if(wanted), stacks_for_.load() >= RecordContext::ALLOC,
                              compile_contexts.empty() ? "" : compile_contexts.back()});
  }

  void annotate(Annotation entry) { keep(annotations_, std::move(entry)); }
  void annotate(TraceEntry entry) { keep(block_annotations_, std::move(entry)); }

  void add_annotations_to(torch_alloc::SnapshotInfo& snapshot) {
    const std::lock_guard lock(mutex_);
    snapshot.external_annotations.assign(annotations_.begin(), annotations_.end());
    for (const TraceEntry& entry : block_annotations_) {
      auto& trace = snapshot.device_traces.at(entry.device_);
      const auto time = [](const TraceEntry& other) { return other.time_.t_; };
      trace.insert(std::ranges::upper_bound(trace, time(entry), {}, time), entry);
    }
  }

 private:
  template <class Entry>
  void keep(std::deque<Entry>& entries, Entry entry) {
    entry.time_.t_ = std::chrono::system_clock::now().time_since_epoch() / std::chrono::microseconds(1);
    const std::lock_guard lock(mutex_);
    entries.push_back(std::move(entry));
    while (entries.size() > options_.max_entries) entries.pop_front();
  }

  // Copies of the options, for readers that take no lock.
  std::atomic<bool> is_enabled_{false};
  std::atomic<torch_alloc::CreateContextFn> gather_stack_{nullptr};
  std::atomic<RecordContext> stacks_for_{RecordContext::NEVER};
  std::atomic<unsigned> skipped_actions_{0};

  std::mutex mutex_;
  Options options_{};
  std::optional<Options> standing_;
  std::deque<Annotation> annotations_;
  std::deque<TraceEntry> block_annotations_;
};

// Never destroyed: tensors are still freed while static destructors run.
inline History& history = *new History;

// PyTorch's own trackers, those of the NCCL process groups, act on segments only.
inline bool is_part_of_pytorch(const torch_alloc::AllocatorTraceTracker& tracker) {
  const auto* function = tracker.target<void (*)(const TraceEntry&)>();
  return function && is_in_library(reinterpret_cast<void*>(*function), "libtorch_cuda.so");
}

inline void add_tracker(torch_alloc::AllocatorTraceTracker tracker) {
  const auto hear = [](void* data, const cudapool_internal_event* event) noexcept {
    try {
      if (auto entry = trace_entry(*event)) {
        entry->time_.approx_t_ = c10::getApproximateTime();
        (*static_cast<decltype(tracker)*>(data))(*entry);
      }
    } catch (const std::exception& error) {
      fprintf(stderr, "cudapool: a trace tracker failed: %s\n", error.what());
    }
  };
  TORCH_CHECK(tracker, "cudapool: the trace tracker is empty");
  const bool hears_of_blocks = !is_part_of_pytorch(tracker);
  check(cudapool_internal_add_tracker({hand_over(std::move(tracker)), hear, hears_of_blocks}));
}

}  // namespace cudapool

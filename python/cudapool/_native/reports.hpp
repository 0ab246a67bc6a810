// The library's statistics, layout and history, in PyTorch's structures.
#pragma once

#include <climits>
#include <unordered_map>

#include "glue.hpp"
#include "history.hpp"
#include "settings.hpp"

namespace cudapool {

inline c10::CachingAllocator::StatArray stat_array(const cudapool_sized_gauge& sized) {
  auto stat = [](const cudapool_gauge& gauge) {
    return c10::CachingAllocator::Stat{int64_t(gauge.current), int64_t(gauge.peak), int64_t(gauge.increased),
                                       int64_t(gauge.decreased)};
  };
  return {stat(sized.all), stat(sized.small), stat(sized.large)};
}

inline torch_alloc::DeviceStats device_stats(DeviceIndex device) {
  const cudapool_stats ours = raw_stats(device);
  torch_alloc::DeviceStats stats;
  stats.allocation = stat_array(ours.allocated_blocks);
  stats.segment = stat_array(ours.segments);
  stats.active = stat_array(ours.active_blocks);
  stats.inactive_split = stat_array(ours.inactive_split_blocks);
  stats.allocated_bytes = stat_array(ours.allocated_bytes);
  stats.reserved_bytes = stat_array(ours.reserved_bytes);
  stats.active_bytes = stat_array(ours.active_bytes);
  stats.inactive_split_bytes = stat_array(ours.inactive_split_bytes);
  stats.requested_bytes = stat_array(ours.requested_bytes);
  stats.num_alloc_retries = ours.retries;
  stats.num_ooms = ours.out_of_memory_errors;
  stats.num_sync_all_streams = ours.host_waits;
  stats.num_device_alloc = ours.device_allocations;
  stats.num_device_free = ours.device_frees;
  stats.max_split_size = settings().max_split_size;
  return stats;
}

// Collects one snapshot. Its callbacks run beneath the library, so an exception waits until that has returned.
class SnapshotBuilder {
 public:
  static torch_alloc::SnapshotInfo build(int device_count, MempoolId_t pool, bool with_history, bool with_regions) {
    SnapshotBuilder builder(pool, with_regions);
    builder.info_.device_traces.resize(device_count);
    builder.info_.config_metadata = settings();
    const cudapool_internal_visitor visitor{&builder, forward<cudapool_internal_segment>,
                                            forward<cudapool_internal_block>,
                                            with_history ? forward<cudapool_internal_event> : nullptr};
    check(cudapool_internal_snapshot(&visitor));
    if (builder.failure_) std::rethrow_exception(builder.failure_);
    if (with_history) history.add_annotations_to(builder.info_);
    return std::move(builder.info_);
  }

 private:
  SnapshotBuilder(MempoolId_t pool, bool with_regions) : pool_(pool), with_regions_(with_regions) {}

  template <class Item>
  static void forward(void* target, const Item* item) noexcept {
    auto* builder = static_cast<SnapshotBuilder*>(target);
    try {
      if (!builder->failure_) builder->add(*item);
    } catch (...) {
      builder->failure_ = std::current_exception();
    }
  }

  template <class Segment>
  static void set_serial(Segment& segment, uint64_t serial) {
    if constexpr (requires { segment.registration_counter; }) segment.registration_counter = serial & INT_MAX;
  }

  void add(const cudapool_internal_segment& ours) {
    const MempoolId_t pool{ours.pool.high, ours.pool.low};
    in_wanted_segment_ = (pool_ == MempoolId_t{0, 0} || pool_ == pool) && (with_regions_ || !ours.may_sleep);
    if (!in_wanted_segment_) return;
    auto& segment = info_.segments.emplace_back();
    segment.device = ours.device;
    segment.address = ours.address;
    segment.total_size = ours.size;
    segment.stream = reinterpret_cast<cudaStream_t>(ours.stream);
    segment.is_large = !ours.is_small;
    segment.is_expandable = ours.is_expandable;
    segment.owner_private_pool_id = pool;
    segment.context_when_allocated = CallSite::stack_of(ours.context);
    set_serial(segment, ours.serial);
  }

  void add(const cudapool_internal_block& ours) {
    if (!in_wanted_segment_) return;
    auto& segment = info_.segments.back();
    auto& block = segment.blocks.emplace_back();
    block.size = ours.size;
    block.requested_size = ours.requested_size;
    block.allocated = ours.is_allocated;
    block.active = ours.is_active;
    block.context_when_allocated = CallSite::stack_of(ours.context);
    segment.allocated_size += ours.is_allocated ? ours.size : 0;
    segment.active_size += ours.is_active ? ours.size : 0;
    segment.requested_size += ours.requested_size;
  }

  void add(const cudapool_internal_event& ours) {
    auto entry = trace_entry(ours);
    if (!entry) return;
    // As in PyTorch, a free that completes at once shows where it was asked for, and a segment that goes with no
    // stack of its own shows where it came from.
    const auto action = entry->action_;
    if (action == TraceEntry::FREE_COMPLETED && last_free_ && last_free_->addr_ == ours.address) {
      entry->context_ = last_free_->context_;
      entry->compile_context_ = last_free_->compile_context_;
    }
    last_free_ = action == TraceEntry::FREE_REQUESTED ? entry : std::nullopt;
    if (action == TraceEntry::SEGMENT_ALLOC || action == TraceEntry::SEGMENT_MAP) {
      segment_stacks_[ours.address] = entry->context_;
    } else if ((action == TraceEntry::SEGMENT_FREE || action == TraceEntry::SEGMENT_UNMAP) && !entry->context_) {
      entry->context_ = segment_stacks_[ours.address];
    }
    if (history.shows(action)) info_.device_traces.at(ours.device).push_back(std::move(*entry));
  }

  const MempoolId_t pool_;
  const bool with_regions_;
  std::optional<TraceEntry> last_free_;
  std::unordered_map<uint64_t, Stack> segment_stacks_;
  torch_alloc::SnapshotInfo info_;
  bool in_wanted_segment_ = false;
  std::exception_ptr failure_;
};

}  // namespace cudapool

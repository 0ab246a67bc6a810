// PyTorch's allocator of pinned host memory, forwarded to libcudapool when the settings say host_pool:True.
#pragma once

#include <ATen/core/CachingHostAllocator.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAStream.h>

#include <atomic>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <optional>

#include "glue.hpp"

namespace cudapool {

// Calls a method of PyTorch's own allocator that only some releases have.
#define IF_REPLACED_HAS(call, otherwise)        \
  [&](auto* replaced) {                         \
    if constexpr (requires { replaced->call; }) \
      return replaced->call;                    \
    else                                        \
      return otherwise;                         \
  }(replaced_)

class HostAllocator final : public at::HostAllocator {
 public:
  // Does nothing unless the settings ask for it, or if it has been done.
  static void install_if_wanted() {
    at::HostAllocator* const current = at::getHostAllocator(at::kCUDA);
    if (!cudapool_internal_host_pool_is_wanted() || dynamic_cast<HostAllocator*>(current)) return;
    // Never destroyed: tensors are still freed while static destructors run.
    at::setHostAllocator(at::kCUDA, new HostAllocator(current), /*priority=*/UINT8_MAX);
  }

  at::DataPtr allocate(size_t size) override {
    if (size == 0) return {nullptr, nullptr, free_block, at::DeviceType::CPU};
    if (C10_UNLIKELY(open_host_mem_pools_ > 0)) return replaced_->allocate(size);
    void* pointer = cudapool_host_malloc(size, pinning_device());
    if (!pointer) check(cudapool_last_status());
    at::DataPtr block{pointer, pointer, free_block, at::DeviceType::CPU};
    // A kernel in the graph may use the block, and only copies are recorded.
    if (C10_UNLIKELY(open_captures_)) {
      const auto stream = c10::cuda::getCurrentCUDAStream();
      if (const auto graph = graph_of(stream)) record(pointer, stream, graph);
    }
    return block;
  }

  void copy_data(void* to, const void* from, size_t size) const override { std::memcpy(to, from, size); }

  // A view has its block in `context`, and a tensor that only borrows the memory has it in `pointer`.
  bool record_event(void* pointer, void* context, c10::Stream any_stream) override {
    const c10::cuda::CUDAStream stream(any_stream);
    const auto graph = C10_UNLIKELY(open_captures_) ? graph_of(stream) : std::nullopt;
    return record(context, stream, graph) || record(pointer, stream, graph) ||
           replaced_->record_event(pointer, context, any_stream);
  }

  void empty_cache() override {
    check(cudapool_host_empty_cache());
    replaced_->empty_cache();
  }

  at::HostStats get_stats() override {
    cudapool_stats ours;
    cudapool_internal_times pinning{}, freeing{};
    check(cudapool_host_get_stats(&ours, sizeof ours));
    check(cudapool_internal_host_get_times(&pinning, &freeing));
    at::HostStats stats;
    fill_gauges(stats, ours);
    fill_times(stats.host_alloc_time, pinning);
    fill_times(stats.host_free_time, freeing);
    stats.num_host_alloc = ours.device_allocations;
    stats.num_host_free = ours.device_frees;
    return stats;
  }

  void reset_accumulated_stats() override { check(cudapool_internal_host_reset_totals()); }
  void reset_peak_stats() override { check(cudapool_internal_host_reset_peaks()); }

  // Graph captures. Without `override`, these also compile where the base class lacks them.

  void begin_allocate_to_pool(c10::MempoolId_t pool, std::function<bool(c10::Stream)> filter) {
    check(cudapool_internal_host_begin_capture(pinning_device()));
    const std::lock_guard lock(graphs_lock_);
    graphs_[pool].users++;
    graphs_[pool].is_in_capture = std::move(filter);
    open_captures_++;
  }

  void end_allocate_to_pool(c10::MempoolId_t pool) {
    {
      const std::lock_guard lock(graphs_lock_);
      const auto graph = graphs_.find(pool);
      TORCH_CHECK(graph != graphs_.end() && graph->second.is_in_capture, "cudapool: this pool is in no capture");
      graph->second.is_in_capture = nullptr;
      open_captures_--;
    }
    check(cudapool_internal_host_end_capture());
  }

  // Destructors call this, at exit and in forked children too, so a failure is not raised.
  void release_pool(c10::MempoolId_t pool) {
    const std::lock_guard lock(graphs_lock_);
    const auto graph = graphs_.find(pool);
    if (graph == graphs_.end()) return IF_REPLACED_HAS(release_pool(pool), void());
    if (--graph->second.users > 0) return;
    if (graph->second.is_in_capture) {
      open_captures_--;
      cudapool_internal_host_end_capture();
    }
    graphs_.erase(graph);
    cudapool_internal_host_release_graph(pool_id(pool));
  }

  // A HostMemPool's memory stays PyTorch's own.

  void create_pool(c10::MempoolId_t pool) { IF_REPLACED_HAS(create_pool(pool), void()); }
  bool retain_pool(c10::MempoolId_t pool) { return IF_REPLACED_HAS(retain_pool(pool), false); }
  bool is_host_mem_pool(c10::MempoolId_t pool) { return IF_REPLACED_HAS(is_host_mem_pool(pool), false); }
  int get_pool_use_count(c10::MempoolId_t pool) { return IF_REPLACED_HAS(get_pool_use_count(pool), 0); }

  void begin_allocate_current_thread_to_pool(c10::MempoolId_t pool) {
    IF_REPLACED_HAS(begin_allocate_current_thread_to_pool(pool), void());
    open_host_mem_pools_++;
  }

  void end_allocate_current_thread_to_pool(c10::MempoolId_t pool) {
    IF_REPLACED_HAS(end_allocate_current_thread_to_pool(pool), void());
    open_host_mem_pools_--;
  }

 private:
  struct Graph {
    int users = 0;
    std::function<bool(c10::Stream)> is_in_capture;  // empty between captures
  };

  explicit HostAllocator(at::HostAllocator* replaced) : replaced_(replaced) {}

  static void free_block(void* pointer) {
    const cudapool_status status = cudapool_host_free(pointer);
    if (status != CUDAPOOL_OK && status != CUDAPOOL_UNAVAILABLE) fprintf(stderr, "cudapool: %s\n", cudapool_last_error());
  }

  // Any context will do, and a new one would cost device memory.
  static int pinning_device() {
    static const int device = c10::cuda::getDeviceIndexWithPrimaryContext().value_or(c10::cuda::current_device());
    return device;
  }

  static bool record(void* pointer, c10::cuda::CUDAStream stream, const std::optional<cudapool_pool_id>& graph) {
    bool is_ours = false;
    trust_if_pytorchs(stream, stream.device_index());
    check(cudapool_internal_host_record(pointer, stream.device_index(), stream.stream(), graph ? &*graph : nullptr,
                                        &is_ours));
    return is_ours;
  }

  std::optional<cudapool_pool_id> graph_of(c10::Stream stream) {
    const std::lock_guard lock(graphs_lock_);
    for (const auto& [pool, graph] : graphs_) {
      if (graph.is_in_capture && graph.is_in_capture(stream)) return pool_id(pool);
    }
    return std::nullopt;
  }

  // A template, because older releases have other fields.
  static void fill_gauges(auto& stats, const cudapool_stats& ours) {
    const auto stat = [](const cudapool_sized_gauge& sized) {
      const cudapool_gauge& all = sized.all;
      return at::Stat{int64_t(all.current), int64_t(all.peak), int64_t(all.increased), int64_t(all.decreased)};
    };
    if constexpr (requires { stats.active_requests; }) {
      stats.active_requests = stat(ours.allocated_blocks);
      stats.active_bytes = stat(ours.allocated_bytes);
      stats.allocations = stat(ours.segments);
      stats.allocated_bytes = stat(ours.reserved_bytes);
    } else {
      stats.allocation = stat(ours.allocated_blocks);
      stats.allocated_bytes = stat(ours.allocated_bytes);
      stats.segment = stat(ours.segments);
      stats.reserved_bytes = stat(ours.reserved_bytes);
    }
  }

  static void fill_times(at::DurationStat& stat, const cudapool_internal_times& ours) {
    stat.count = ours.calls;
    stat.total = ours.total_micros;
    stat.min = ours.least_micros;
    stat.max = ours.most_micros;
  }

  // It still owns what was pinned before the switch.
  at::HostAllocator* const replaced_;
  static inline thread_local int open_host_mem_pools_ = 0;
  std::atomic<int> open_captures_{0};
  std::mutex graphs_lock_;
  std::map<c10::MempoolId_t, Graph> graphs_;
};

#undef IF_REPLACED_HAS

}  // namespace cudapool

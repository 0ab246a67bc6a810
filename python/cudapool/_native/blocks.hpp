// Allocating and freeing: the fast path, the path for histories, profilers and regions, and running out of memory.
#pragma once

#include <c10/core/impl/GPUTrace.h>
#include <c10/cuda/CUDAGuard.h>

#include <atomic>

#include "callers.hpp"
#include "glue.hpp"
#include "history.hpp"
#include "uncached.hpp"

namespace cudapool {

// Observers are only ever added, so a list needs no lock.
struct ObserverNode {
  torch_alloc::OutOfMemoryObserver observer;
  ObserverNode* next;
};
inline std::atomic<ObserverNode*> observers;

inline bool is_watched() {
  return history.is_enabled() || c10::impl::GPUTrace::get_trace() || c10::memoryProfilingEnabled();
}

inline void report_to_profiler(void* pointer, const cudapool_internal_usage& usage) {
  if (usage.change_bytes == 0) return;
  c10::reportMemoryUsageToProfiler(pointer, usage.change_bytes, usage.allocated_bytes, usage.reserved_bytes,
                                   c10::Device(c10::kCUDA, usage.device));
}

C10_NOINLINE inline void* allocate_slowly(size_t size, DeviceIndex device, cudaStream_t stream) {
  cudapool_internal_usage usage{};
  const cudapool_internal_object call_site = history.call_site_if(RecordContext::STATE);
  const auto allocate = [&] {
    return cudapool_internal_malloc_watched(size, device, stream, call_site,
                                            c10::memoryProfilingEnabled() ? &usage : nullptr);
  };
  void* pointer = cudapool_internal_may_sleep() && is_for_pytorch_itself(size) ? kept_awake(allocate) : allocate();
  report_to_profiler(pointer, usage);
  if (const auto* sanitizer = c10::impl::GPUTrace::get_trace(); sanitizer && pointer) {
    (*sanitizer)->trace_gpu_memory_allocation(c10::kCUDA, reinterpret_cast<uintptr_t>(pointer));
  }
  return pointer;
}

C10_NOINLINE inline void free_watched(void* pointer) {
  if (const auto* sanitizer = c10::impl::GPUTrace::get_trace()) {
    (*sanitizer)->trace_gpu_memory_deallocation(c10::kCUDA, reinterpret_cast<uintptr_t>(pointer));
  }
  cudapool_internal_usage usage{};
  cudapool_internal_free_watched(pointer, history.call_site_if(RecordContext::ALL),
                                 c10::memoryProfilingEnabled() ? &usage : nullptr);
  report_to_profiler(pointer, usage);
}

inline void free_block(void* pointer) {
  if (C10_UNLIKELY(uncached.has_blocks()) && uncached.free(pointer)) return;
  if (C10_UNLIKELY(is_watched() && pointer)) return free_watched(pointer);
  cudapool_internal_free(pointer);
}

inline void* try_allocate(size_t size, DeviceIndex device, cudaStream_t stream) {
  if (C10_UNLIKELY(is_watched() || cudapool_internal_may_sleep())) return allocate_slowly(size, device, stream);
  return cudapool_malloc(size, device, stream);
}

inline std::pair<size_t, size_t> free_and_total_bytes(DeviceIndex device) {
  const c10::cuda::CUDAGuard guard(device);
  size_t free = 0, total = 0;
  C10_CUDA_CHECK(cudaMemGetInfo(&free, &total));
  return {free, total};
}

// PyTorch keeps tensors that it has sent to other processes until one of these callbacks collects them.
inline bool run_free_memory_callbacks() {
  bool freed = false;
  for (const auto& name : c10::FreeCudaMemoryCallbacksRegistry()->Keys()) {
    freed |= c10::FreeCudaMemoryCallbacksRegistry()->Create(name)->Execute();
  }
  return freed;
}

// PyTorch runs them at each miss. A miss cannot be foreseen from here, so a process that has sent a tensor runs them
// before each large allocation.
inline std::atomic<bool> has_sent_a_tensor{false};
inline constexpr size_t kSmallBytesMax = 1 << 20;

C10_NOINLINE inline void* retry_or_throw(size_t size, DeviceIndex device, cudaStream_t stream) {
  if (cudapool_last_status() != CUDAPOOL_OUT_OF_MEMORY) check(cudapool_last_status());
  // Such a size comes from an overflow, which no advice on memory would help with.
  TORCH_CHECK_WITH(OutOfMemoryError, size >> 60 == 0, "CUDA out of memory. Tried to allocate more than 1EB memory.");
  const std::string message = cudapool_last_error();
  if (run_free_memory_callbacks()) {
    if (void* pointer = try_allocate(size, device, stream)) return pointer;
  }
  const cudapool_stats stats = raw_stats(device);
  c10::reportOutOfMemoryToProfiler(size, stats.allocated_bytes.all.current, stats.reserved_bytes.all.current,
                                   c10::Device(c10::kCUDA, device));
  for (const ObserverNode* node = observers; node; node = node->next) {
    node->observer(device, size, stats.limit_bytes, free_and_total_bytes(device).first);
  }
  C10_THROW_ERROR(OutOfMemoryError, message);
}

inline void* allocate_block(size_t size, DeviceIndex device, cudaStream_t stream) {
  if (size == 0) return nullptr;
  if (C10_UNLIKELY(uncached.applies())) {
    // If the driver has no room, the library either has some in its cache or words the error.
    if (void* pointer = uncached.allocate(size)) return pointer;
  }
  if (C10_UNLIKELY(has_sent_a_tensor.load(std::memory_order_relaxed)) && size > kSmallBytesMax) {
    run_free_memory_callbacks();
  }
  void* pointer = try_allocate(size, device, stream);
  return C10_LIKELY(pointer) ? pointer : retry_or_throw(size, device, stream);
}

inline void* allocate_on_current_stream(size_t size, DeviceIndex device) {
  const auto stream = c10::cuda::getCurrentCUDAStream(device);
  trust_if_pytorchs(stream, device);
  return allocate_block(size, device, stream.stream());
}

}  // namespace cudapool

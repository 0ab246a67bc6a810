// Private pools: where their memory comes from, and which allocations they serve.
#pragma once

#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>

#include <atomic>
#include <optional>
#include <thread>

#include "callers.hpp"
#include "glue.hpp"

namespace cudapool {

using torch_alloc::CUDAAllocator;
using StreamFilter = std::function<bool(cudaStream_t)>;

// A pool's allocator may be Python code, such as vLLM's, in which the garbage collector can drop another pool.
// The library would wait for itself if it were asked to release memory then.
class SourceCall {
 public:
  SourceCall() { depth_++; }
  ~SourceCall() { depth_--; }
  static bool is_under_way() { return depth_ > 0; }

 private:
  static inline thread_local int depth_ = 0;
};

// The segments of a MemPool that brings its own allocator, such as ncclMemAlloc.
inline cudapool_internal_source segment_source(std::shared_ptr<CUDAAllocator> source, DeviceIndex device) {
  using Source = std::pair<std::shared_ptr<CUDAAllocator>, DeviceIndex>;
  return {{new Source(std::move(source), device), [](void* data) { delete static_cast<Source*>(data); }},
          [](void* data, size_t size, cudaStream_t stream) noexcept -> void* {
            try {
              const auto& [allocator, device] = *static_cast<Source*>(data);
              const c10::cuda::CUDAGuard guard(device);
              const c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
              const SourceCall call;
              return allocator->raw_alloc_with_stream(size, stream);
            } catch (const std::exception& error) {
              fprintf(stderr, "cudapool: a MemPool's allocator failed: %s\n", error.what());
              return nullptr;
            }
          },
          [](void* data, void* pointer) noexcept {
            try {
              const auto& [allocator, device] = *static_cast<Source*>(data);
              const c10::cuda::CUDAGuard guard(device);
              const SourceCall call;
              allocator->raw_delete(pointer);
            } catch (const std::exception& error) {
              fprintf(stderr, "cudapool: a MemPool's allocator failed to free: %s\n", error.what());
            }
          }};
}

// PyTorch opens every scope with a bare function, so what it is for has to be seen from its answers. That of
// use_mem_pool takes any stream on this thread and none on another. That of a capture never takes the legacy stream.
inline bool means_this_thread(const StreamFilter& filter) {
  const auto answers = [&](cudaStream_t stream, bool expected) noexcept {
    try {
      return filter(stream) == expected;
    } catch (const std::exception&) {
      return false;
    }
  };
  bool is_so = answers(nullptr, true) && answers(cudaStreamPerThread, true);
  if (is_so) std::thread([&] { is_so = answers(nullptr, false); }).join();
  return is_so;
}

// If so, a custom all-reduce may export a graph's memory.
inline std::atomic<bool> has_other_ranks{false};

// Set while this thread begins a capture for torch.compile, whose one pool serves every compiled function.
inline thread_local bool is_capture_for_pytorch = false;

// The pool of the capture whose scope this thread has open.
inline thread_local std::optional<MempoolId_t> capture_pool;

inline void begin_scope(DeviceIndex device, MempoolId_t pool, StreamFilter filter) {
  const auto accepts = [](void* data, cudaStream_t stream) noexcept {
    try {
      return (*static_cast<StreamFilter*>(data))(stream);
    } catch (const std::exception&) {
      // The stream's capture status could not be read. A private pool is safe whether or not it captures.
      return true;
    }
  };
  const bool may_export = has_other_ranks;
  if (!means_this_thread(filter)) {
    const auto begin = [&, object = hand_over(std::move(filter))] {
      return cudapool_internal_pool_begin_filter(device, pool_id(pool), may_export, object, accepts);
    };
    capture_pool = pool;
    return check(is_capture_for_pytorch ? kept_awake(begin) : begin());
  }
  // torch.compile's pool comes to be here. A MemPool exists already.
  check(cudapool_internal_pool_retain(device, pool_id(pool), may_export));
  const cudapool_status status = cudapool_pool_begin_thread(device, pool_id(pool));
  cudapool_pool_release(device, pool_id(pool));
  check(status);
}

inline void end_scope(DeviceIndex device, MempoolId_t pool) {
  // At a conditional node PyTorch ends a scope and begins another, while the capture goes on.
  if (capture_pool == pool) {
    capture_pool.reset();
    const auto stream = c10::cuda::getCurrentCUDAStream(device);
    trust_if_pytorchs(stream, device);
    check(cudapool_internal_follow_capture(device, stream.stream()));
  }
  check(cudapool_internal_pool_end(device, pool_id(pool)));
}

}  // namespace cudapool

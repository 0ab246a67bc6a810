// torch.cuda.caching_allocator_enable(False). As in PyTorch, such blocks come from cudaMalloc and count in no figure.
#pragma once

#include <c10/cuda/CUDAException.h>

#include <atomic>
#include <mutex>
#include <unordered_set>

#include "glue.hpp"

namespace cudapool {

class Uncached {
 public:
  std::atomic<bool> is_wanted{false};

  // A graph or a MemPool needs its memory to stay, so while one is being filled the library serves everything.
  bool applies() const { return is_wanted.load(std::memory_order_relaxed) && open_scopes_ == 0; }
  void note_scope_opened() { open_scopes_++; }

  void note_scope_closed() {
    if (--open_scopes_ == 0) release_freed();
  }

  // Null if the driver has no room.
  void* allocate(size_t size) {
    void* pointer = nullptr;
    const cudaError_t error = cudaMalloc(&pointer, size);
    if (error == cudaErrorMemoryAllocation) return (void)cudaGetLastError(), nullptr;
    C10_CUDA_CHECK(error);
    const std::lock_guard lock(mutex_);
    live_.insert(pointer);
    has_blocks_ = true;
    return pointer;
  }

  bool has_blocks() const { return has_blocks_.load(std::memory_order_relaxed); }

  bool owns(void* pointer) {
    if (!has_blocks()) return false;
    const std::lock_guard lock(mutex_);
    return live_.contains(pointer);
  }

  // Whether the block was one of these.
  C10_NOINLINE bool free(void* pointer) {
    {
      const std::lock_guard lock(mutex_);
      if (!live_.erase(pointer)) return false;
      has_blocks_ = !live_.empty();
      freed_.push_back(pointer);
    }
    // cudaFree would spoil a capture.
    if (open_scopes_ == 0) release_freed();
    return true;
  }

 private:
  void release_freed() {
    std::unique_lock lock(mutex_);
    const auto freed = std::exchange(freed_, {});
    lock.unlock();
    // It fails only at exit, in a forked child, or with an error that the next call reports too.
    for (void* pointer : freed) cudaFree(pointer);
  }

  std::atomic<int> open_scopes_{0};
  std::atomic<bool> has_blocks_{false};
  std::mutex mutex_;
  std::unordered_set<void*> live_;
  std::vector<void*> freed_;
};

// Never destroyed: tensors are still freed while static destructors run.
inline Uncached& uncached = *new Uncached;

}  // namespace cudapool

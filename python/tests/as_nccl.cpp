// Asks PyTorch what its NCCL process groups ask, for test_frameworks.py.
#define PYTORCH_C10_DRIVER_API_SUPPORTED  // as in PyTorch's own build
#include <c10/cuda/CUDAAllocatorConfig.h>
#include <c10/cuda/CUDACachingAllocator.h>

namespace allocator = c10::cuda::CUDACachingAllocator;

extern "C" bool skips_ordinary_memory() { return allocator::CUDAAllocatorConfig::expandable_segments(); }

extern "C" void attach(void (*hear)(int action, int device, size_t address, size_t size, size_t pool)) {
  allocator::attachAllocatorTraceTracker([hear](const allocator::TraceEntry& entry) {
    hear(entry.action_, entry.device_, entry.addr_, entry.size_, entry.mempool_.second);
  });
}

// register_mem_pool sorts a pool's segments by this. -2 where PyTorch has no such counter.
extern "C" int registration_counter(size_t address) {
  for (const auto& segment : allocator::snapshot().segments) {
    if (segment.address != address) continue;
    return [](const auto& found) {
      if constexpr (requires { found.registration_counter; }) return found.registration_counter;
      return -2;
    }(segment);
  }
  return -1;
}

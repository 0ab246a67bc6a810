// Plain segments come through the calls that PyTorch would make, so that the tools which hook those see them.
#pragma once

#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include "glue.hpp"

namespace cudapool {

// The runtime remembers a failure, and PyTorch would report it after its next kernel.
inline uint32_t forgotten(cudaError_t error) {
  if (error != cudaSuccess) (void)cudaGetLastError();
  return error;
}

template <class Function>
void* library_of(Function* function) {
  Dl_info place{};
  dladdr(reinterpret_cast<void*>(function), &place);
  return place.dli_fbase;
}

inline cudapool_internal_segment_calls segment_calls() {
  return {[](uint64_t* address, size_t size) { return forgotten(cudaMalloc(reinterpret_cast<void**>(address), size)); },
          [](uint64_t address) { return forgotten(cudaFree(reinterpret_cast<void*>(address))); },
          /*are_hooked=*/library_of<cudaError_t(void**, size_t)>(cudaMalloc) != library_of(cudaGetDeviceCount)};
}

}  // namespace cudapool

// Handles for other processes. They start as PyTorch's own do, so that a receiver without cudapool can open them.
#pragma once

#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAFunctions.h>
#include <unistd.h>

#include "glue.hpp"
#include "uncached.hpp"

namespace cudapool {

template <class T>
void append(std::string& handle, const T& value) {
  handle.append(reinterpret_cast<const char*>(&value), sizeof value);
}

// A version, a kind, and for the kind 'e' a list of descriptors. PyTorch does not read as far as the ticket.
inline std::string pages_handle(const cudapool_internal_shared_pages& pages) {
  constexpr bool kNamesHandleType = CUDAPOOL_TORCH_MINOR >= 13;
  // PyTorch refuses an unknown version with a plain error, but an unknown kind with an internal assertion.
  std::string handle{pages.descriptor_count == 0 ? '\x7f' : kNamesHandleType ? '\3' : '\2', 'e'};
  if (pages.descriptor_count > 0) {
    for (const uint64_t word : {uint64_t(getpid()), pages.page_bytes, pages.descriptor_count}) append(handle, word);
    if (kNamesHandleType) append(handle, uint64_t{1});  // a file descriptor
    for (size_t i = 0; i < pages.descriptor_count; i++) append(handle, pages.descriptors[i]);
  }
  return handle.append(reinterpret_cast<const char*>(pages.ticket), pages.ticket_bytes);
}

inline torch_alloc::ShareableHandle share(void* pointer) {
  torch_alloc::ShareableHandle shared{};
  void* base = pointer;
  if (!uncached.owns(pointer)) {
    const auto sink = [](void* target, const cudapool_internal_shared_pages* pages) noexcept {
      *static_cast<decltype(shared)*>(target) = {ptrdiff_t(pages->offset_bytes), pages_handle(*pages)};
    };
    check(cudapool_internal_share_pages(pointer, sink, &shared));
    if (!shared.handle.empty()) return shared;
    size_t segment_size;
    check(cudapool_get_segment(pointer, &base, &segment_size));
  }
  cudaIpcMemHandle_t segment;
  C10_CUDA_CHECK(cudaIpcGetMemHandle(&segment, base));
  shared = {static_cast<char*>(pointer) - static_cast<char*>(base), {'\2', 'c'}};
  append(shared.handle, segment);
  return shared;
}

// Null unless the handle is to another process's cudapool pages.
inline std::shared_ptr<void> open_pages(const std::string& handle) {
  void* pointer = nullptr;
  cudapool_internal_object owner;
  check(cudapool_internal_open_pages(reinterpret_cast<const uint8_t*>(handle.data()), handle.size(),
                                     c10::cuda::current_device(), &pointer, &owner));
  if (!pointer) return nullptr;
  return {pointer, [owner](void*) { owner.destroy(owner.data); }};
}

}  // namespace cudapool

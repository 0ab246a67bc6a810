// The library's settings, for those who ask PyTorch about them.
#pragma once

#include <c10/cuda/CUDAAllocatorConfig.h>

#include <iterator>

#include "glue.hpp"

namespace cudapool {

inline void say_expandable(std::string& settings) {
  if (settings.find("expandable_segments") != std::string::npos) return;
  settings = settings.empty() ? "expandable_segments:True" : "expandable_segments:True," + settings;
}

inline torch_alloc::AllocatorConfigInfo settings() {
  torch_alloc::AllocatorConfigInfo info{};
  cudapool_internal_settings ours;
  check(cudapool_internal_get_settings(&ours, assign_text, &info.last_allocator_settings));
  if (ours.expandable_segments) say_expandable(info.last_allocator_settings);
  info.max_split_size = ours.max_split_size;
  info.garbage_collection_threshold = ours.garbage_collection_threshold;
  info.expandable_segments = ours.expandable_segments;
  info.roundup_power2_divisions.assign(std::begin(ours.roundup_power2_divisions),
                                       std::end(ours.roundup_power2_divisions));
  return info;
}

// PyTorch has two answers to "are expandable segments on?":
// - The NCCL process groups read a flag, and register ordinary memory unless it is set. Pages may move, so it is
//   set while there are, or may come to be, any.
// - Frameworks read the settings string, to learn whether their next tensors will have IPC handles.
// The only public way to set the flag also replaces the string, hence -fno-access-control.
inline void publish_expandable_segments() noexcept try {
  cudapool_internal_settings ours;
  check(cudapool_internal_get_settings(&ours, [](void*, const char*) {}, nullptr));
  bool has_pages = ours.expandable_segments;
  if (!has_pages) {
    const cudapool_internal_visitor visitor{
        &has_pages, [](void* found, auto* it) { *static_cast<bool*>(found) |= it->is_expandable && !it->may_sleep; },
        [](void*, auto*) {}, nullptr};
    check(cudapool_internal_snapshot(&visitor));
  }
  const auto publish = [&](std::atomic<bool>& flag, std::mutex& mutex, std::string& text) {
    flag = has_pages;
    const std::lock_guard lock(mutex);
    if (ours.expandable_segments) say_expandable(text);
  };
#if CUDAPOOL_TORCH_MINOR >= 10
  auto& theirs = c10::CachingAllocator::AcceleratorAllocatorConfig::instance();
  publish(theirs.use_expandable_segments_, theirs.last_allocator_settings_mutex_, theirs.last_allocator_settings_);
#else
  auto& theirs = torch_alloc::CUDAAllocatorConfig::instance();
  publish(theirs.m_expandable_segments, theirs.m_last_allocator_settings_mutex, theirs.m_last_allocator_settings);
#endif
} catch (const std::exception&) {
  // Settings that the library refuses fail the first allocation, and those that PyTorch refuses fail whoever asks it.
}

}  // namespace cudapool

// Who is calling. PyTorch's interface does not say, and a region must treat PyTorch's own needs differently.
#pragma once

#include <dlfcn.h>
#include <execinfo.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <span>
#include <unordered_map>

#include "glue.hpp"

namespace cudapool {

inline bool is_in_library(const void* code, const char* name) {
  Dl_info place;
  return dladdr(code, &place) && strstr(place.dli_fname, name);
}

// Parts of the names of the functions beneath which PyTorch allocates what it keeps for all later work: the workspaces
// of cuBLAS, a generator's state for graphs, cuDNN's dropout state, and the tensor of a barrier.
inline constexpr const char* kKeepers[] = {"CUDABlas", "_ZN2at17CUDAGeneratorImpl", "_ZN2at4cuda9CUDAGraph",
                                           "init_dropout_state", "ProcessGroupNCCL7barrier"};
// How many frames are searched. Only the dispatcher lies between those functions and a large block, but dispatch
// modes, written in Python, may lie on the way to a scalar.
inline constexpr int kDepthMax = 24, kScalarDepthMax = 512;

C10_NOINLINE inline bool is_for_pytorch_itself(size_t size) {
  // Finding a name takes a search through a whole library's.
  static auto& known = *new std::unordered_map<void*, bool>;
  static std::mutex mutex;
  const auto is_keeper = [](void* code) {
    std::unique_lock lock(mutex);
    if (const auto found = known.find(code); found != known.end()) return found->second;
    lock.unlock();
    Dl_info place;
    const bool is_so = dladdr(code, &place) && place.dli_sname &&
                       std::ranges::any_of(kKeepers, [&](const char* part) { return strstr(place.dli_sname, part); });
    lock.lock();
    return known[code] = is_so;
  };
  void* frames[kScalarDepthMax];
  const int depth = backtrace(frames, size <= sizeof(int64_t) ? kScalarDepthMax : kDepthMax);
  return std::ranges::any_of(std::span(frames, depth), is_keeper);
}

// Runs a call to the library so that it puts nothing in a region. It must not throw.
template <class Call>
auto kept_awake(Call call) {
  decltype(call()) result{};
  auto run = [&]() noexcept { result = call(); };
  cudapool_internal_keep_awake([](void* data) { (*static_cast<decltype(run)*>(data))(); }, &run);
  return result;
}

}  // namespace cudapool

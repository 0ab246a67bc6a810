// PyTorch's allocator interface, forwarded to libcudapool. It holds no policy, no lock and no map.
// The layout of the base class changes between releases, so this is compiled against the installed torch.

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/csrc/cuda/CUDAPluggableAllocator.h>

#include <atomic>

#include "blocks.hpp"
#include "glue.hpp"
#include "host.hpp"
#include "reports.hpp"

namespace cudapool {
namespace {

using c10::MempoolId_t;
using torch_alloc::CUDAAllocator;

// The segments of a MemPool that brings its own allocator, such as ncclMemAlloc.
cudapool_internal_source segment_source(std::shared_ptr<CUDAAllocator> source, DeviceIndex device) {
  using Source = std::pair<std::shared_ptr<CUDAAllocator>, DeviceIndex>;
  return {{new Source(std::move(source), device), [](void* data) { delete static_cast<Source*>(data); }},
          [](void* data, size_t size, cudaStream_t stream) noexcept -> void* {
            try {
              const auto& [allocator, device] = *static_cast<Source*>(data);
              const c10::cuda::CUDAGuard guard(device);
              return allocator->raw_alloc_with_stream(size, stream);
            } catch (const std::exception& error) {
              fprintf(stderr, "cudapool: a MemPool's allocator failed: %s\n", error.what());
              return nullptr;
            }
          },
          [](void* data, void* pointer) noexcept {
            try {
              static_cast<Source*>(data)->first->raw_delete(pointer);
            } catch (const std::exception& error) {
              fprintf(stderr, "cudapool: a MemPool's allocator failed to free: %s\n", error.what());
            }
          }};
}

struct Checkpoint final : torch_alloc::AllocatorState {
  using Blocks = std::vector<std::pair<void*, size_t>>;  // live ones, with their requested sizes
  Checkpoint(MempoolId_t pool, Blocks blocks) : pool(pool), blocks(std::move(blocks)) {}
  const MempoolId_t pool;
  const Blocks blocks;
};

class Allocator final : public CUDAAllocator {
 public:
  explicit Allocator(CUDAAllocator* replaced) : replaced_(replaced) {}

  std::string name() override { return "cudapool"; }
  void init(int device_count) override {
    device_count_ = device_count;
    HostAllocator::install_if_wanted();  // a script may have set the variable after the switch
  }
  bool initialized() override { return device_count_ > 0; }

  // Blocks

  c10::DataPtr allocate(size_t size) override {
    const DeviceIndex device = c10::cuda::current_device();
    void* pointer = allocate_on_current_stream(size, device);
    return {pointer, pointer, free_block, c10::Device(c10::kCUDA, device)};
  }

  void* raw_alloc(size_t size) override { return allocate_on_current_stream(size, c10::cuda::current_device()); }

  void* raw_alloc_with_stream(size_t size, cudaStream_t stream) override {
    const DeviceIndex device = c10::cuda::current_device();
    if (stream == c10::cuda::getCurrentCUDAStream(device).stream()) return allocate_on_current_stream(size, device);
    return allocate_block(size, device, stream, /*may_be_destroyed=*/stream != nullptr);
  }

  void raw_delete(void* pointer) override { free_block(pointer); }
  c10::DeleterFnPtr raw_deleter() const override { return free_block; }

  void recordStream(const c10::DataPtr& block, c10::cuda::CUDAStream stream) override {
    if (!block || block.get_deleter() != free_block) return;
    if (stream.device_index() != block.device().index()) {
      unsupported("record_stream with a stream of another device",
                  "Make the tensor's own stream wait for that stream before the tensor is freed.");
    }
    if (is_external(stream)) check(cudapool_stream_check(stream.device_index(), stream.stream()));
    check(cudapool_internal_record_stream(block.get(), stream.stream()));
  }

  void* getBaseAllocation(void* pointer, size_t* size) override {
    void* base = nullptr;
    size_t segment_size = 0;
    check(cudapool_get_segment(pointer, &base, &segment_size));
    if (size) *size = segment_size;
    return base;
  }

  // The cache

  void emptyCache(MempoolId_t pool) override {
    // With a pool, the caller is that pool's destructor, which must not throw.
    if (pool != MempoolId_t{0, 0}) return cudapool_empty_cache();
    check(cudapool_internal_empty_cache());
  }

  void enable(bool enabled) override {
    if (!enabled) unsupported("turning caching off while running", "Start the job with CUDAPOOL_NO_CACHING=1.");
  }

  bool isEnabled() const override { return true; }

  void setMemoryFraction(double fraction, DeviceIndex device) override {
    check(cudapool_set_memory_fraction(device, fraction));
  }

  double getMemoryFraction(DeviceIndex device) override {
    uint64_t limit_bytes = 0;
    check(cudapool_internal_get_limit(valid(device), &limit_bytes));
    return double(limit_bytes) / free_and_total_bytes(device).second;
  }

  // cuDNN sizes its benchmark's workspace by this. A caller's non-zero guess stands in for the driver's figure.
  void cacheInfo(DeviceIndex device, size_t* largest) override {
    if (*largest == 0) *largest = free_and_total_bytes(device).first;
    *largest = std::max<size_t>(*largest, raw_stats(device).largest_free_block_bytes);
  }

  // Statistics and history

  torch_alloc::DeviceStats getDeviceStats(DeviceIndex device) override { return device_stats(valid(device)); }
  void resetAccumulatedStats(DeviceIndex device) override { check(cudapool_reset_totals(valid(device))); }
  void resetPeakStats(DeviceIndex device) override { check(cudapool_reset_peaks(valid(device))); }

  torch_alloc::SnapshotInfo snapshot(MempoolId_t pool, bool include_traces) override {
    const HistoryFilter filter{history.skipped_actions, history.stacks_for >= RecordContext::ALLOC};
    return SnapshotBuilder::build(device_count_, pool, include_traces ? std::optional(filter) : std::nullopt);
  }

  std::vector<torch_alloc::StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex device) override {
    std::vector<torch_alloc::StreamSegmentSize> sizes;
    for (const auto& segment : snapshot({0, 0}, false).segments) {
      if (segment.device != device || !segment.is_expandable) continue;
      sizes.emplace_back(static_cast<cudaStream_t>(segment.stream), !segment.is_large, segment.total_size);
    }
    return sizes;
  }

  void recordHistory(bool enabled, torch_alloc::CreateContextFn gather_stack, size_t max_entries,
                     RecordContext stacks_for, bool clear, const std::vector<std::string>& skip_actions) override {
    unsigned skipped = 0;
    for (const auto& action : skip_actions) skipped |= 1u << c10::CachingDeviceAllocator::parseTraceEntryAction(action);
    check(cudapool_internal_record_history(enabled ? std::max<size_t>(max_entries, 1) : 0, clear));
    history.skipped_actions = skipped;
    history.gather_stack = gather_stack;
    history.stacks_for = enabled ? stacks_for : RecordContext::NEVER;
    history.enabled = enabled;
  }

  bool isHistoryEnabled() override { return history.enabled; }
  void setUserMetadata(const std::string& metadata) override { cudapool_set_tag(metadata.c_str()); }

  std::string getUserMetadata() override {
    std::string metadata;
    cudapool_internal_get_tag(assign_text, &metadata);
    return metadata;
  }

  void attachOutOfMemoryObserver(torch_alloc::OutOfMemoryObserver observer) override {
    auto* node = new ObserverNode{std::move(observer), observers};
    while (!observers.compare_exchange_weak(node->next, node)) {
    }
  }

  // Private pools

  void createOrIncrefPool(DeviceIndex device, MempoolId_t pool, std::shared_ptr<CUDAAllocator> source) override {
    check(source
              ? cudapool_internal_pool_retain_custom(device, pool_id(pool), segment_source(std::move(source), device))
              : cudapool_pool_retain(device, pool_id(pool), /*exportable=*/true));
  }

  void beginAllocateToPool(DeviceIndex device, MempoolId_t pool, std::function<bool(cudaStream_t)> filter) override {
    const auto accepts = [](void* data, cudaStream_t stream) noexcept {
      try {
        return (*static_cast<decltype(filter)*>(data))(stream);
      } catch (const std::exception&) {
        // The stream's capture status could not be read. A private pool is safe whether or not it captures.
        return true;
      }
    };
    check(cudapool_internal_pool_begin_filter(device, pool_id(pool), hand_over(std::move(filter)), accepts));
  }

  void endAllocateToPool(DeviceIndex device, MempoolId_t pool) override {
    check(cudapool_pool_end(device, pool_id(pool)));
  }

  void releasePool(DeviceIndex device, MempoolId_t pool) override {
    // Destructors call this, at exit and in forked children too.
    const cudapool_status status = cudapool_pool_release(device, pool_id(pool));
    if (status != CUDAPOOL_UNAVAILABLE) check(status);
  }

  int getPoolUseCount(DeviceIndex device, MempoolId_t pool) override {
    size_t users = 0;
    check(cudapool_internal_pool_users(device, pool_id(pool), &users));
    return users;
  }

  // Checkpoints. Replaying a graph fills blocks without allocating them, so before torch.compile captures another
  // into the same pool, it puts the pool back as it was after that graph's capture.

  std::shared_ptr<torch_alloc::AllocatorState> getCheckpointState(DeviceIndex device, MempoolId_t pool) override {
    return std::make_shared<Checkpoint>(pool, live_blocks(device, pool));
  }

  torch_alloc::CheckpointDelta setCheckpointPoolState(DeviceIndex device,
                                                      std::shared_ptr<torch_alloc::AllocatorState> state) override {
    const auto* checkpoint = dynamic_cast<const Checkpoint*>(state.get());
    TORCH_CHECK(checkpoint, "cudapool: this checkpoint comes from another allocator");
    torch_alloc::CheckpointDelta delta;
    for (const auto& [pointer, size] : live_blocks(device, checkpoint->pool)) {
      free_block(pointer);
      delta.ptrs_freed.push_back(pointer);
    }
    // A block that was used on another stream is idle only when that work is done.
    const c10::cuda::CUDAGuard guard(device);
    c10::cuda::device_synchronize();
    for (const auto& [pointer, size] : checkpoint->blocks) {
      check(cudapool_internal_malloc_at(device, pointer, size));
      delta.dataptrs_allocd.emplace_back(pointer, pointer, free_block, c10::Device(c10::kCUDA, device));
    }
    return delta;
  }

  bool checkPoolLiveAllocations(DeviceIndex device, MempoolId_t pool,
                                const std::unordered_set<void*>& expected) override {
    const auto blocks = live_blocks(device, pool);
    return blocks.size() == expected.size() &&
           std::ranges::all_of(blocks, [&](const auto& block) { return expected.contains(block.first); });
  }

  // Other devices and processes

  void enablePeerAccess(DeviceIndex device, DeviceIndex owner) override {
    const c10::cuda::CUDAGuard guard(device);
    const cudaError_t error = cudaDeviceEnablePeerAccess(owner, 0);
    C10_CUDA_CHECK(error == cudaErrorPeerAccessAlreadyEnabled ? (cudaGetLastError(), cudaSuccess) : error);
    check(cudapool_enable_peer_access(owner, device));
  }

  // Without peer access, only the peer call can copy between two devices' pages.
  cudaError_t memcpyAsync(void* to, int to_device, const void* from, int from_device, size_t size, cudaStream_t stream,
                          bool has_peer_access) override {
    if (has_peer_access || to_device == from_device)
      return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream);
    return cudaMemcpyPeerAsync(to, to_device, from, from_device, size, stream);
  }

  void copy_data(void* to, const void* from, size_t size) const override {
    C10_CUDA_CHECK(cudaMemcpy(to, from, size, cudaMemcpyDeviceToDevice));
  }

  // A bare CUDA handle, which PyTorch's own allocator reads too: the receiver need not use cudapool.
  torch_alloc::ShareableHandle shareIpcHandle(void* pointer) override {
    const auto segments = snapshot({0, 0}, false).segments;
    const auto address = reinterpret_cast<size_t>(pointer);
    const auto segment =
        std::ranges::find_if(segments, [&](const auto& s) { return address - s.address < s.total_size; });
    TORCH_CHECK(segment != segments.end(), "cudapool: ", pointer, " is not an allocation of this process");
    if (segment->is_expandable) {
      unsupported("sharing a tensor in movable pages with another process",
                  "Allocate it under torch.cuda.use_mem_pool, or set CUDAPOOL_ALLOC_CONF=expandable_segments:False.");
    }
    void* base = reinterpret_cast<void*>(segment->address);
    cudaIpcMemHandle_t handle;
    C10_CUDA_CHECK(cudaIpcGetMemHandle(&handle, base));
    return {static_cast<char*>(pointer) - static_cast<char*>(base), std::string(handle.reserved, sizeof handle)};
  }

  // Mapping another process's memory takes nothing from a pool, and PyTorch's allocator knows every kind of handle.
  std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
    [[maybe_unused]] static const bool is_started = (replaced_->init(device_count_), true);
    return replaced_->getIpcDevPtr(std::move(handle));
  }

  // Not supported. docs/pytorch.md lists these.

  void setUseOnOOM(DeviceIndex, MempoolId_t, bool use) override {
    if (use) unsupported("MemPool(use_on_oom=True)", "Leave the argument out.");
  }

  void setNoSplit(DeviceIndex, MempoolId_t) override {
    unsupported("MemPool(no_split=True)", "Leave the argument out.");
  }

  void attachAllocatorTraceTracker(torch_alloc::AllocatorTraceTracker) override {
    unsupported("registering memory with NCCL (register_mem_pool, TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK)",
                "Collectives work without it.");
  }

  // Later releases added these. Without `override`, they also compile where the base class lacks them.

  bool supportsUserMetadata() { return true; }

  // Only PyTorch's throw_on_cudamalloc_oom rejects a request unseen by the driver, so these observers have no event.
  void attachOomRejectionObserver(std::function<void(int64_t, size_t, size_t, size_t)>) {}

 private:
  Checkpoint::Blocks live_blocks(DeviceIndex device, MempoolId_t pool) {
    TORCH_CHECK(getPoolUseCount(device, pool) > 0, "cudapool: pool (", pool.first, ", ", pool.second, ") is not open");
    Checkpoint::Blocks blocks;
    for (const auto& segment : snapshot(pool, false).segments) {
      auto* pointer = reinterpret_cast<char*>(segment.address);
      for (const auto& block : segment.blocks) {
        if (block.allocated && segment.device == device) blocks.emplace_back(pointer, block.requested_size);
        pointer += block.size;
      }
    }
    return blocks;
  }

  DeviceIndex valid(DeviceIndex device) const {
    TORCH_CHECK(0 <= device && device < device_count_, "Invalid device argument ", int(device), ": did you call init?");
    return device;
  }

  CUDAAllocator* const replaced_;
  std::atomic<int> device_count_{0};
};

}  // namespace
}  // namespace cudapool

// Returns NULL, or why the allocator could not be replaced.
extern "C" __attribute__((visibility("default"))) const char* cudapool_torch_install() noexcept {
  try {
    // Never destroyed: tensors are still freed while static destructors run.
    const std::shared_ptr<cudapool::CUDAAllocator> allocator(new cudapool::Allocator(cudapool::torch_alloc::get()),
                                                             [](cudapool::CUDAAllocator*) {});
    torch::cuda::CUDAPluggableAllocator::changeCurrentAllocator(allocator);
    c10::SetAllocator(c10::kCUDA, allocator.get());  // what torch.accelerator asks
    cudapool::HostAllocator::install_if_wanted();
    return nullptr;
  } catch (const c10::Error& error) {
    return strdup(error.what_without_backtrace());
  }
}

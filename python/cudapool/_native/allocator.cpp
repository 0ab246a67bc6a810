// PyTorch's allocator interface, forwarded to libcudapool. It holds no policy.
// The base class changes between releases, so this is compiled against the installed torch. A method without
// `override` is missing from some of them, or has another signature there.

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/csrc/cuda/CUDAPluggableAllocator.h>

#include <atomic>

#include "blocks.hpp"
#include "callers.hpp"
#include "glue.hpp"
#include "history.hpp"
#include "host.hpp"
#include "pools.hpp"
#include "reports.hpp"
#include "segments.hpp"
#include "settings.hpp"
#include "sharing.hpp"
#include "uncached.hpp"

namespace cudapool {
namespace {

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
  bool initialized() override { return device_count_ > 0; }

  void init(int device_count) override {
    device_count_ = device_count;
    publish_expandable_segments();
    HostAllocator::install_if_wanted();  // a script may have set the variable after the switch
  }

  // Blocks

  c10::DataPtr allocate(size_t size) override {
    const DeviceIndex device = c10::cuda::current_device();
    void* pointer = allocate_on_current_stream(size, device);
    return {pointer, pointer, free_block, c10::Device(c10::kCUDA, device)};
  }

  void* raw_alloc(size_t size) override { return allocate_on_current_stream(size, c10::cuda::current_device()); }

  void* raw_alloc_with_stream(size_t size, cudaStream_t stream) override {
    const DeviceIndex device = c10::cuda::current_device();
    trust_if_pytorchs(c10::cuda::getCurrentCUDAStream(device), device);
    return allocate_block(size, device, stream);
  }

  void raw_delete(void* pointer) override {
    if (pointer && !uncached.owns(pointer)) check_unless_gone(cudapool_internal_check_live(pointer));
    free_block(pointer);
  }

  c10::DeleterFnPtr raw_deleter() const override { return free_block; }

  void recordStream(const c10::DataPtr& block, c10::cuda::CUDAStream stream) override {
    if (!block || block.get_deleter() != free_block) return;
    trust_if_pytorchs(stream, block.device().index());
    check(cudapool_internal_record_stream(block.get(), stream.device_index(), stream.stream()));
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
    if (SourceCall::is_under_way()) return;  // The memory goes at the next call, or when room is short.
    // With a pool, the caller is that pool's destructor, which must not throw.
    if (pool != MempoolId_t{0, 0}) return cudapool_internal_pool_empty(pool_id(pool));
    check(history.is_enabled() ? cudapool_internal_empty_cache_watched(history.call_site_if(RecordContext::ALL))
                               : cudapool_empty_cache());
  }

  void enable(bool enabled) override { uncached.is_wanted = !enabled; }
  bool isEnabled() const override { return !uncached.is_wanted; }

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

  torch_alloc::SnapshotInfo snapshot(MempoolId_t pool) { return snapshot_for(__builtin_return_address(0), pool, true); }

  torch_alloc::SnapshotInfo snapshot(MempoolId_t pool, bool include_traces) {
    return snapshot_for(__builtin_return_address(0), pool, include_traces);
  }

#if CUDAPOOL_TORCH_MINOR >= 10
  std::vector<torch_alloc::StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex device) override {
    std::vector<torch_alloc::StreamSegmentSize> sizes;
    for (const auto& segment : segments_of({0, 0})) {
      if (segment.device != device || !segment.is_expandable) continue;
      sizes.emplace_back(static_cast<cudaStream_t>(segment.stream), !segment.is_large, segment.total_size);
    }
    return sizes;
  }
#endif

  void recordHistory(bool enabled, torch_alloc::CreateContextFn gather_stack, size_t max_entries,
                     RecordContext stacks_for, bool clear, const std::vector<std::string>& skip_actions) {
    History::Options options{gather_stack, std::max<size_t>(max_entries, 1), stacks_for, 0};
    for (const auto& name : skip_actions) {
      const auto action = action_named(name);
      TORCH_CHECK(action, "Unknown TraceEntry action: ", name);
      options.skipped_actions |= 1u << *action;
    }
    history.set(enabled ? std::optional(options) : std::nullopt, clear);
  }

  void recordHistory(bool enabled, torch_alloc::CreateContextFn gather_stack, size_t max_entries,
                     RecordContext stacks_for, bool clear) {
    recordHistory(enabled, gather_stack, max_entries, stacks_for, clear, {});
  }

  bool isHistoryEnabled() override { return history.is_enabled(); }

  void attachAllocatorTraceTracker(torch_alloc::AllocatorTraceTracker tracker) override {
    add_tracker(std::move(tracker));
  }

  void recordAnnotation(const std::vector<std::pair<std::string, std::string>>& metadata) override {
    if (!history.is_enabled()) return;
    Annotation entry(c10::cuda::current_device(), 0);
    for (const auto& [name, value] : metadata) entry.recordUserMetadata(name, value);
    history.annotate(std::move(entry));
  }

  void annotateMemory(const void* pointer, const std::string& metadata) {
    check(cudapool_internal_check_live(const_cast<void*>(pointer)));
    if (!history.is_enabled()) return;
    const auto [segment, block] = find_live(pointer);
    TraceEntry entry(*action_named("annotate"), segment.device, reinterpret_cast<size_t>(pointer), block.requested_size,
                     static_cast<cudaStream_t>(segment.stream), segment.owner_private_pool_id, 0,
                     history.stack_if(RecordContext::ALL), "N/A");
    set_metadata(entry, metadata.c_str());
    history.annotate(std::move(entry));
  }

  Stack getContextForPointer(const void* pointer) { return find_live(pointer).second.context_when_allocated; }

  void pushCompileContext(std::string& context) override {
    if (history.is_enabled()) History::compile_contexts.push_back(context);
  }

  void popCompileContext() override {
    if (!History::compile_contexts.empty()) History::compile_contexts.pop_back();
  }

  bool supportsUserMetadata() { return true; }
  void setUserMetadata(const std::string& metadata) { cudapool_set_tag(metadata.c_str()); }

  std::string getUserMetadata() {
    std::string metadata;
    cudapool_internal_get_tag(assign_text, &metadata);
    return metadata;
  }

  void attachOutOfMemoryObserver(torch_alloc::OutOfMemoryObserver observer) override {
    auto* node = new ObserverNode{std::move(observer), observers};
    while (!observers.compare_exchange_weak(node->next, node)) {
    }
  }

  // Only PyTorch's throw_on_cudamalloc_oom rejects a request unseen by the driver, so these observers have no event.
  void attachOomRejectionObserver(std::function<void(int64_t, size_t, size_t, size_t)>) {}

  // Private pools

  void createOrIncrefPool(DeviceIndex device, MempoolId_t pool, std::shared_ptr<CUDAAllocator> source) {
    check(source
              ? cudapool_internal_pool_retain_custom(device, pool_id(pool), segment_source(std::move(source), device))
              : cudapool_internal_pool_retain(device, pool_id(pool), /*may_export=*/true));
  }

  // Where PyTorch passes a bare pointer, its caller keeps the allocator alive.
  void createOrIncrefPool(DeviceIndex device, MempoolId_t pool, CUDAAllocator* source) {
    createOrIncrefPool(device, pool, std::shared_ptr<CUDAAllocator>(std::shared_ptr<void>(), source));
  }

  void setUseOnOOM(DeviceIndex device, MempoolId_t pool) { setUseOnOOM(device, pool, true); }

  void setUseOnOOM(DeviceIndex device, MempoolId_t pool, bool use) {
    const cudapool_status status = cudapool_internal_pool_set_use_on_oom(device, pool_id(pool), use);
    // It is turned off by a destructor.
    if (use) check(status);
  }

  void setNoSplit(DeviceIndex device, MempoolId_t pool) {
    check(cudapool_internal_pool_set_no_split(device, pool_id(pool)));
  }

  void beginAllocateToPool(DeviceIndex device, MempoolId_t pool, StreamFilter filter) override {
    begin_scope(device, pool, std::move(filter));
    uncached.note_scope_opened();
  }

  void endAllocateToPool(DeviceIndex device, MempoolId_t pool) override {
    end_scope(device, pool);
    uncached.note_scope_closed();
  }

  void releasePool(DeviceIndex device, MempoolId_t pool) override {
    check_unless_gone(cudapool_internal_pool_release(device, pool_id(pool)));
  }

  int getPoolUseCount(DeviceIndex device, MempoolId_t pool) override {
    size_t users = 0;
    const cudapool_status status = cudapool_internal_pool_users(device, pool_id(pool), &users);
    // In a forked child too, torch 2.9's destructor of a MemPool insists on being the last user.
    if (status == CUDAPOOL_UNAVAILABLE) return 1;
    check(status);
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

  // UntypedStorage._resize_with_addr_. Only a private pool keeps memory behind its idle addresses.
  c10::DataPtr allocateWithAddress(size_t size, void* pointer) {
    const DeviceIndex device = c10::cuda::current_device();
    const cudaStream_t stream = c10::cuda::getCurrentCUDAStream(device);
    const auto holds_it = [&](const torch_alloc::SegmentInfo& segment) {
      return reinterpret_cast<size_t>(pointer) - segment.address < segment.total_size && segment.stream == stream;
    };
    TORCH_CHECK(std::ranges::any_of(segments_of({0, 0}), holds_it), "cudapool: ", pointer,
                " is not in the memory of the current stream");
    check(cudapool_internal_malloc_at(device, pointer, size));
    return {pointer, pointer, free_block, c10::Device(c10::kCUDA, device)};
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
    check(cudapool_internal_enable_peer_access_to_opened(owner, device));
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

  torch_alloc::ShareableHandle shareIpcHandle(void* pointer) override {
    has_sent_a_tensor = true;
    return share(pointer);
  }

  // Mapping another process's memory takes nothing from a pool, and PyTorch's allocator knows every other handle.
  std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
    if (auto pages = open_pages(handle)) return pages;
    [[maybe_unused]] static const bool is_started = (replaced_->init(device_count_), true);
    return replaced_->getIpcDevPtr(std::move(handle));
  }

 private:
  // NCCL's process groups register what they are shown, and a registration would not follow a region through its
  // sleep. So only Python sees the regions.
  torch_alloc::SnapshotInfo snapshot_for(const void* caller, MempoolId_t pool, bool include_traces) {
    return SnapshotBuilder::build(device_count_, pool, include_traces, is_in_library(caller, "libtorch_python.so"));
  }

  std::vector<torch_alloc::SegmentInfo> segments_of(MempoolId_t pool) {
    return SnapshotBuilder::build(device_count_, pool, /*with_history=*/false, /*with_regions=*/true).segments;
  }

  // Empty values, if no live block starts at the address.
  std::pair<torch_alloc::SegmentInfo, torch_alloc::BlockInfo> find_live(const void* pointer) {
    for (const auto& segment : segments_of({0, 0})) {
      size_t offset = reinterpret_cast<size_t>(pointer) - segment.address;
      for (const auto& block : segment.blocks) {
        if (offset == 0 && block.allocated) return {segment, block};
        offset -= block.size;
      }
    }
    return {};
  }

  Checkpoint::Blocks live_blocks(DeviceIndex device, MempoolId_t pool) {
    TORCH_CHECK(getPoolUseCount(device, pool) > 0, "cudapool: pool (", pool.first, ", ", pool.second, ") is not open");
    Checkpoint::Blocks blocks;
    for (const auto& segment : segments_of(pool)) {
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
    cudapool::check(cudapool_internal_serve_pytorch(cudapool::segment_calls()));
    torch::cuda::CUDAPluggableAllocator::changeCurrentAllocator(allocator);
    // What torch.accelerator asks. Some releases give their own a priority, and silently ignore a lower one.
    c10::SetAllocator(c10::kCUDA, allocator.get(), UINT8_MAX);
    cudapool::HostAllocator::install_if_wanted();
    return nullptr;
  } catch (const c10::Error& error) {
    return strdup(error.what_without_backtrace());
  }
}

extern "C" __attribute__((visibility("default"))) void cudapool_torch_settings_changed() noexcept {
  cudapool::publish_expandable_segments();
}

extern "C" __attribute__((visibility("default"))) void cudapool_torch_keep_history() noexcept {
  cudapool::history.keep_for_good();
}

extern "C" __attribute__((visibility("default"))) void cudapool_torch_note_other_ranks() noexcept {
  cudapool::has_other_ranks = true;
}

extern "C" __attribute__((visibility("default"))) void cudapool_torch_note_capture_for_pytorch(bool is_so) noexcept {
  cudapool::is_capture_for_pytorch = is_so;
}

//! Host memory that a GPU can reach: what regions, spill and the pinned pool need beyond [`Device`].

use super::error::DeviceResult;
use super::interface::{Device, PageHandle};

/// A GPU's ways into host memory. As in [`Device`], each method is one driver call, and works on any thread.
pub trait HostAccess: Device {
    /// `cuMemGetAllocationGranularity` for host pages: what their sizes and addresses must be multiples of. It
    /// need not be the device's.
    fn host_granularity_bytes(&self) -> DeviceResult<u64>;
    /// [`Device::reserve`], aligned to a power of two.
    fn reserve_aligned(&self, bytes: u64, alignment_bytes: u64) -> DeviceResult<u64>;
    /// `cuMemCreate` on the host's nearest NUMA node, which came with CUDA 12.2. The page is mapped and released
    /// like any other, and takes no room on the device.
    fn create_host_page(&self, bytes: u64) -> DeviceResult<PageHandle>;
    /// `cuMemHostAlloc`, pinned for every context. The host and all devices use the one address.
    fn allocate_pinned(&self, bytes: u64) -> DeviceResult<u64>;
    /// `cuMemFreeHost`. It may wait for the whole device, but is not promised to.
    fn free_pinned(&self, address: u64) -> DeviceResult<()>;
    /// `cuMemcpy` between device and pinned memory, in either direction. It has finished when it returns.
    fn copy(&self, to: u64, from: u64, bytes: u64) -> DeviceResult<()>;
}

//! Host memory, through the CUDA driver.

use std::ffi::c_void;
use std::ptr::null_mut;

use cudarc::driver::sys;

use super::library::driver;
use super::{CudaDevice, PageProperties};
use crate::device::error::DeviceResult;
use crate::device::host::HostAccess;
use crate::device::interface::PageHandle;

// From cuda.h. Bindings for toolkits before 12.2 lack both.
const ATTRIBUTE_HOST_NUMA_ID: u32 = 134;
const LOCATION_HOST_NUMA: i32 = 3;

impl CudaDevice {
    /// The host's NUMA node that is nearest to this device.
    fn host_location(&self) -> DeviceResult<[i32; 2]> {
        let node = super::attribute(self.device, ATTRIBUTE_HOST_NUMA_ID)?;
        // Without NUMA the attribute is -1, and the node must be 0.
        Ok([LOCATION_HOST_NUMA, node.max(0)])
    }

    fn host_page_properties(&self) -> DeviceResult<PageProperties> {
        Ok(PageProperties::at(self.host_location()?))
    }
}

impl HostAccess for CudaDevice {
    fn host_granularity_bytes(&self) -> DeviceResult<u64> {
        let mut bytes = 0;
        let least = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
        self.in_relaxed_context(|| {
            let properties = self.host_page_properties()?;
            driver!(cuMemGetAllocationGranularity(&mut bytes, (&raw const properties).cast(), least))
        })?;
        Ok(bytes as u64)
    }

    fn reserve_aligned(&self, bytes: u64, alignment_bytes: u64) -> DeviceResult<u64> {
        let mut address = 0;
        self.in_relaxed_context(|| {
            driver!(cuMemAddressReserve(&mut address, bytes as usize, alignment_bytes as usize, 0, 0))
        })?;
        Ok(address)
    }

    fn create_host_page(&self, bytes: u64) -> DeviceResult<PageHandle> {
        let mut page = 0;
        self.in_relaxed_context(|| {
            let properties = self.host_page_properties()?;
            driver!(cuMemCreate(&mut page, bytes as usize, (&raw const properties).cast(), 0))
        })?;
        Ok(PageHandle(page))
    }

    fn allocate_pinned(&self, bytes: u64) -> DeviceResult<u64> {
        let mut pointer = null_mut();
        self.in_relaxed_context(|| {
            driver!(cuMemHostAlloc(&mut pointer, bytes as usize, sys::CU_MEMHOSTALLOC_PORTABLE))
        })?;
        Ok(pointer as u64)
    }

    fn free_pinned(&self, address: u64) -> DeviceResult<()> {
        self.in_relaxed_context(|| driver!(cuMemFreeHost(address as *mut c_void)))
    }

    fn copy(&self, to: u64, from: u64, bytes: u64) -> DeviceResult<()> {
        self.in_relaxed_context(|| driver!(cuMemcpy(to, from, bytes as usize)))
    }
}

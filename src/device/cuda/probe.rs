//! Finds out which pages a device really gives. Its attributes can promise more than its driver delivers.

use cudarc::driver::sys::CUdevice_attribute::{self, *};
use cudarc::driver::sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
use cudarc::driver::sys::CUresult::CUDA_ERROR_NOT_SUPPORTED;

use super::{CudaDevice, driver};
use crate::device::error::{DeviceError, DeviceResult};
use crate::device::interface::Device;

impl CudaDevice {
    /// Sets `granularity_bytes` and `has_rdma_pages`.
    pub(super) fn probe_pages(&mut self) -> DeviceResult<()> {
        // The older name of "virtual memory management", which all bindings have.
        if !self.claims(CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED)? {
            return Ok(());
        }
        if self.claims(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED)? {
            self.has_rdma_pages = true;
            // Some drivers for WSL create such a page and then refuse access to it.
            self.granularity_bytes = self.try_smallest_range(Self::try_page).ok();
            self.has_rdma_pages = self.granularity_bytes.is_some();
        }
        if !self.has_rdma_pages {
            self.granularity_bytes = match self.try_smallest_range(|_, _, _| Ok(())) {
                // Some virtual GPUs refuse the first reservation.
                Err(DeviceError::Call { code, .. }) if code == CUDA_ERROR_NOT_SUPPORTED as u32 => None,
                trial => Some(trial?),
            };
        }
        Ok(())
    }

    fn claims(&self, attribute: CUdevice_attribute) -> DeviceResult<bool> {
        let mut value = 0;
        driver!(cuDeviceGetAttribute(&mut value, attribute, self.device)).map(|()| value != 0)
    }

    /// Lends `trial` the address and size of a reservation of one granule, and returns that size.
    fn try_smallest_range(&self, trial: fn(&Self, u64, u64) -> DeviceResult<()>) -> DeviceResult<u64> {
        let (mut bytes, properties) = (0, self.page_properties());
        self.in_context(|| {
            driver!(cuMemGetAllocationGranularity(&mut bytes, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM))
        })?;
        let bytes = bytes as u64;
        let address = self.reserve_aligned(bytes, bytes)?;
        trial(self, address, bytes).and(self.unreserve(address, bytes)).map(|()| bytes)
    }

    fn try_page(&self, address: u64, bytes: u64) -> DeviceResult<()> {
        let page = self.create_page(bytes)?;
        self.map(address, bytes, page)
            .and_then(|()| self.grant_access(address, bytes, self.ordinal).and(self.unmap(address, bytes)))
            .and(self.release_page(page))
    }
}

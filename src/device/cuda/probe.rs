//! Finds out which pages a device really gives. Its attributes can promise more than its driver delivers.

use cudarc::driver::sys::CUdevice;
use cudarc::driver::sys::CUdevice_attribute::{self, *};
use cudarc::driver::sys::CUresult::CUDA_ERROR_NOT_SUPPORTED;

use super::library::driver;
use crate::device::error::{DeviceError, DeviceResult};
use crate::device::interface::Device;

/// What a page can do only if it was created for that. Memory from `cuMemAlloc` can always do the first two.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct PageKind {
    /// A network card may register it.
    pub is_for_rdma: bool,
    /// Another process may open it, through a file descriptor.
    pub is_exportable: bool,
    /// A process of another node may open it, over NVLink. A driver grants that only with an IMEX channel.
    pub is_for_fabric: bool,
}

impl PageKind {
    /// As bits of `CUmemAllocationHandleType`.
    pub fn handle_types(self) -> u32 {
        u32::from(self.is_exportable) | u32::from(self.is_for_fabric) << 3
    }
}

/// From cuda.h. Bindings for toolkits before 12.3 lack it, and so do their drivers.
const ATTRIBUTE_FABRIC_HANDLES: u32 = 128;

/// The kinds that the device claims to have, best first. None, if it has no virtual memory management.
pub fn claimed_kinds(device: CUdevice) -> DeviceResult<Vec<PageKind>> {
    let claims = |attribute: CUdevice_attribute| {
        let mut value = 0;
        driver!(cuDeviceGetAttribute(&mut value, attribute, device)).map(|()| value != 0)
    };
    // The older name of "virtual memory management", which all bindings have.
    if !claims(CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED)? {
        return Ok(Vec::new());
    }
    let has_rdma = claims(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED)?;
    let has_export = claims(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED)?;
    let has_fabric = super::attribute(device, ATTRIBUTE_FABRIC_HANDLES).is_ok_and(|value| value != 0);
    let choices = |is_claimed: bool| [true, false].into_iter().filter(move |&wanted| is_claimed || !wanted);
    let mut kinds = Vec::new();
    for is_exportable in choices(has_export) {
        for is_for_rdma in choices(has_rdma) {
            kinds.extend(choices(has_fabric).map(|is_for_fabric| PageKind {
                is_for_rdma,
                is_exportable,
                is_for_fabric,
            }));
        }
    }
    Ok(kinds)
}

/// Whether `device`, which is set to create pages of this kind and granularity, can really use them.
pub fn works(device: &dyn Device, kind: PageKind, granule_bytes: u64) -> DeviceResult<bool> {
    let is_plain = kind == PageKind::default();
    let trial = device.reserve(granule_bytes).and_then(|address| {
        // Some drivers for WSL create a special page and then refuse access to it.
        let usable = if is_plain { Ok(()) } else { try_page(device, kind, address, granule_bytes) };
        usable.and(device.unreserve(address, granule_bytes))
    });
    match trial {
        // Some virtual GPUs refuse the first reservation.
        Err(DeviceError::Call { code, .. }) if code == CUDA_ERROR_NOT_SUPPORTED as u32 => Ok(false),
        Err(error) if is_plain => Err(error),
        _ => Ok(trial.is_ok()),
    }
}

fn try_page(device: &dyn Device, kind: PageKind, address: u64, bytes: u64) -> DeviceResult<()> {
    let page = match device.create_page(bytes) {
        // A device that is full for now is taken at its word, but most that claim fabric handles refuse them.
        Err(DeviceError::OutOfMemory) if !kind.is_for_fabric => return Ok(()),
        page => page?,
    };
    device
        .map(address, bytes, page)
        .and_then(|()| {
            device.grant_access(address, bytes, device.ordinal()).and(device.unmap(address, bytes))
        })
        .and(device.release_page(page))
}

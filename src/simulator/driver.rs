//! The simulated driver, for an allocator outside this crate.

use crate::allocators::interface::{Allocation, Issuer};
use crate::device::{Device, DeviceError, EventHandle, PageHandle, SimDevice, Stream};

/// The CUDA driver's calls on a [`SimDevice`]. Each is counted, and checked against the real driver's rules.
///
/// Queued work counts as finished only once the host has waited for it, or a query has said so.
#[derive(Debug)]
pub struct Driver {
    device: SimDevice,
    issuer: Issuer,
}

/// Physical memory from [`Driver::create_page`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Page(PageHandle);

/// The work that a stream had queued at one moment, from [`Driver::record_event`].
#[derive(Debug)]
pub struct Event {
    device: SimDevice,
    handle: EventHandle,
}

impl Driver {
    /// What the sizes of pages and reservations, and the addresses of mappings, are multiples of.
    pub const GRANULARITY_BYTES: u64 = 2 << 20;

    /// The driver of a device.
    pub fn new(device: &SimDevice) -> Self {
        Self { device: device.clone(), issuer: Issuer::default() }
    }

    /// What [`Allocator::allocate`](crate::Allocator::allocate) returns for an address. It needs no `unsafe`,
    /// since cudapool's own allocators refuse it.
    pub fn allocation(&self, address: u64) -> Allocation {
        self.issuer.issue(address)
    }

    /// `cuMemGetInfo`: the free bytes and the total.
    pub fn memory_info(&self) -> Result<(u64, u64), DeviceError> {
        self.device.memory_info().map(|info| (info.free_bytes, info.total_bytes))
    }

    /// `cuMemAlloc`. A size above 1 MiB costs a multiple of 2 MiB.
    pub fn allocate(&self, bytes: u64) -> Result<u64, DeviceError> {
        self.device.allocate(bytes)
    }

    /// `cuMemFree`. It waits for the whole device.
    pub fn free(&self, address: u64) -> Result<(), DeviceError> {
        self.device.free(address)
    }

    /// `cuMemAddressReserve`.
    pub fn reserve(&self, bytes: u64) -> Result<u64, DeviceError> {
        self.device.reserve(bytes)
    }

    /// `cuMemAddressFree`, of one whole reservation with nothing mapped.
    pub fn unreserve(&self, address: u64, bytes: u64) -> Result<(), DeviceError> {
        self.device.unreserve(address, bytes)
    }

    /// `cuMemCreate`.
    pub fn create_page(&self, bytes: u64) -> Result<Page, DeviceError> {
        self.device.create_page(bytes).map(Page)
    }

    /// `cuMemRelease`. The memory returns once the page has no mapping left.
    pub fn release_page(&self, page: Page) -> Result<(), DeviceError> {
        self.device.release_page(page.0)
    }

    /// `cuMemMap` of a whole page, and then `cuMemSetAccess`.
    pub fn map(&self, address: u64, bytes: u64, page: Page) -> Result<(), DeviceError> {
        self.device.map(address, bytes, page.0)?;
        self.device.grant_access(address, bytes, self.device.ordinal())
    }

    /// `cuMemUnmap`, of whole mappings. All work on these addresses must have finished.
    pub fn unmap(&self, address: u64, bytes: u64) -> Result<(), DeviceError> {
        self.device.unmap(address, bytes)
    }

    /// `cuEventCreate`, and then `cuEventRecord`.
    pub fn record_event(&self, stream: Stream) -> Result<Event, DeviceError> {
        let event = Event { device: self.device.clone(), handle: self.device.create_event()? };
        self.device.record_event(event.handle, stream).map(|()| event)
    }

    /// `cuCtxSynchronize`: the host waits for every stream.
    pub fn synchronize(&self) -> Result<(), DeviceError> {
        self.device.synchronize()
    }
}

impl Event {
    /// `cuEventQuery`.
    pub fn is_finished(&self) -> Result<bool, DeviceError> {
        self.device.event_finished(self.handle)
    }

    /// `cuEventSynchronize`: the host waits for this work.
    pub fn synchronize(&self) -> Result<(), DeviceError> {
        self.device.synchronize_event(self.handle)
    }

    /// `cuStreamWaitEvent`: the later work of `stream` waits for this work, and the host does not.
    pub fn hold_back(&self, stream: Stream) -> Result<(), DeviceError> {
        self.device.stream_wait_event(stream, self.handle)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        _ = self.device.destroy_event(self.handle);
    }
}

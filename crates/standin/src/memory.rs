//! Plain allocations, virtual memory management and pinned host memory.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;

use crate::card::CARD;
use crate::contexts::{current, current_or_first, ordinal};
use crate::graphs::refuse_in_capture;
use crate::machine::{GRANULE_BYTES, Status, code};
use crate::process::{FABRIC, HAS_RDMA, NOT_PERMITTED, RDMA_PAGES, memory_call, with};
use crate::shared_card::taking_turns;
use crate::sharing::{BY_DESCRIPTOR, BY_FABRIC, HANDLE_TYPES};
use crate::{callbacks, give, journal};

const PINNED: u32 = 1;
const READ_WRITE: u32 = 3;
const HOST_NUMA: u32 = 3;

/// The addresses from `cuMemAllocManaged`.
static MANAGED: Mutex<BTreeSet<u64>> = Mutex::new(BTreeSet::new());

#[repr(C)]
pub struct Location {
    kind: u32,
    id: i32,
}

/// The start of `CUmemAllocationProp`.
#[repr(C)]
pub struct PageProperties {
    kind: u32,
    handle_types: u32,
    location: Location,
    windows_metadata: usize,
    compression: u8,
    is_for_rdma: u8,
}

#[repr(C)]
pub struct Access {
    location: Location,
    flags: u32,
}

impl Location {
    fn device(&self) -> Status<usize> {
        require(self.kind == 1).and(ordinal(self.id))
    }

    /// The computer has no NUMA, so its only node is 0.
    fn is_host(&self) -> bool {
        (self.kind, self.id) == (HOST_NUMA, 0)
    }
}

fn require(condition: bool) -> Status {
    condition.then_some(()).ok_or(code::INVALID_VALUE)
}

/// The device whose memory is at `address`, which is the one that a call on it counts against.
fn owner(address: u64) -> usize {
    with(|machine| machine.mapping_at(address)).map_or_else(current_or_first, |(.., device)| device)
}

export! {
    fn cuMemGetInfo_v2(free: *mut u64, total: *mut u64) {
        let device = current()?;
        let (unused_bytes, _) = with(|machine| taking_turns(machine, |machine| machine.memory_info(device)))?;
        give(free, CARD.free_bytes(unused_bytes)).and(give(total, CARD.total_bytes))
    }
    fn cuMemAlloc_v2(address: *mut u64, bytes: u64) {
        let device = current()?;
        refuse_in_capture()?;
        *address = memory_call(|machine| machine.allocate(device, bytes))?;
        journal::allocated(device, *address, bytes, None);
        Ok(())
    }
    fn cuMemFree_v2(address: u64) {
        let device = current()?;
        if address != 0 {
            refuse_in_capture()?;
            let is_managed = MANAGED.lock().unwrap().remove(&address);
            memory_call(|machine| machine.free_beside_captures(device, address, is_managed))?;
            journal::freed(address, 1);
            callbacks::wait_for_due();
        }
        Ok(())
    }
    // It stays on the host.
    fn cuMemAllocManaged(address: *mut u64, bytes: u64, _flags: u32) {
        crate::status(cuMemHostAlloc(address, bytes, 0)).map(|()| _ = MANAGED.lock().unwrap().insert(*address))
    }
    fn cuMemGetAddressRange_v2(start: *mut u64, bytes: *mut u64, address: u64) {
        let mapping = with(|machine| machine.mapping_at(address)).ok_or(code::INVALID_VALUE)?;
        give(start, mapping.0).and(give(bytes, mapping.1))
    }
    // Launchers ask this of every tensor, so one with no memory behind it fails the launch.
    fn cuPointerGetAttribute(value: *mut u64, number: u32, address: u64) {
        let (start, bytes, device) = with(|machine| machine.mapping_at(address)).ok_or(code::INVALID_VALUE)?;
        match number {
            3 => give(value, address),
            9 => give(value.cast(), device as i32),
            10 => give(value.cast(), with(|machine| machine.plain_allocation(start)).is_some()),
            11 => give(value, start),
            12 => give(value, bytes),
            _ => Err(code::INVALID_VALUE),
        }
    }

    fn cuMemGetAllocationGranularity(bytes: *mut u64, properties: &PageProperties, _option: u32) {
        require(properties.location.is_host()).or(properties.location.device().map(drop))?;
        give(bytes, GRANULE_BYTES)
    }
    fn cuMemAddressReserve(address: *mut u64, bytes: u64, alignment: u64, _hint: u64, flags: u64) {
        require(flags == 0 && alignment.count_ones() <= 1)?;
        give(address, with(|machine| machine.reserve(current_or_first(), bytes, alignment))?)
    }
    fn cuMemAddressFree(address: u64, bytes: u64) {
        with(|machine| machine.unreserve(current_or_first(), address, bytes))
    }
    fn cuMemCreate(page: *mut u64, bytes: u64, properties: &PageProperties, flags: u64) {
        require(properties.kind == PINNED && flags == 0 && (properties.is_for_rdma == 0 || *HAS_RDMA))?;
        match (properties.handle_types & !BY_DESCRIPTOR, *FABRIC) {
            (0, _) | (BY_FABRIC, 2) => {}
            (BY_FABRIC, 1) => return Err(NOT_PERMITTED),
            _ => return Err(code::NOT_SUPPORTED),
        }
        if properties.location.is_host() {
            return give(page, memory_call(|machine| machine.create_host_page(current_or_first(), bytes))?);
        }
        RDMA_PAGES.fetch_add(properties.is_for_rdma.into(), Relaxed);
        let device = properties.location.device()?;
        *page = memory_call(|machine| machine.create_page(device, bytes))?;
        HANDLE_TYPES.lock().unwrap().insert(*page, properties.handle_types);
        Ok(())
    }
    fn cuMemRelease(page: u64) {
        memory_call(|machine| machine.release_page(current_or_first(), page))?;
        HANDLE_TYPES.lock().unwrap().remove(&page);
        Ok(())
    }
    fn cuMemMap(address: u64, bytes: u64, offset: u64, page: u64, flags: u64) {
        require(flags == 0)?;
        memory_call(|machine| match offset {
            0 => machine.map(current_or_first(), address, bytes, page),
            _ => Err(machine.violation(code::NOT_SUPPORTED, "map of part of a page", address)),
        })?;
        journal::allocated(owner(address), address, bytes, None);
        Ok(())
    }
    fn cuMemUnmap(address: u64, bytes: u64) {
        let device = owner(address);
        memory_call(|machine| machine.unmap(device, address, bytes)).map(|()| journal::freed(address, bytes))
    }
    fn cuMemSetAccess(address: u64, bytes: u64, grants: *const Access, count: usize) {
        require(count > 0)?;
        let device = owner(address);
        std::slice::from_raw_parts(grants, count).iter().try_for_each(|grant| {
            let accessor = require(grant.flags == READ_WRITE).and(grant.location.device())?;
            memory_call(|machine| machine.grant_access(device, address, bytes, accessor))
        })
    }

    fn cuMemAllocHost_v2(pointer: *mut u64, bytes: u64) { crate::status(cuMemHostAlloc(pointer, bytes, 0)) }
    fn cuMemHostAlloc(pointer: *mut u64, bytes: u64, flags: u32) {
        let device = require(flags < 8).and(current())?;
        refuse_in_capture()?;
        give(pointer, memory_call(|machine| machine.allocate_pinned(device, bytes))?)
    }
    // With unified addressing, the two addresses are one.
    fn cuMemHostGetDevicePointer_v2(address: *mut u64, pointer: u64) { give(address, pointer) }
    fn cuMemFreeHost(pointer: u64) {
        let device = current()?;
        if pointer != 0 {
            memory_call(|machine| machine.free_pinned(device, pointer))?;
            callbacks::wait_for_due();
        }
        Ok(())
    }
}

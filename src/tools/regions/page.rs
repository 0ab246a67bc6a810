//! One page of a region: addresses that stay, and memory that comes and goes.

use std::ops::Range;

use crate::allocators::interface::MappedPage;
use crate::device::{Device, DeviceResult, PageHandle};

/// Each driver call moves a page one stage, so after a failure it can go on in either direction.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Absent,
    Created(PageHandle),
    Mapped(PageHandle),
    Usable(PageHandle),
}

pub struct Page {
    pub addresses: Range<u64>,
    stage: Stage,
}

impl Page {
    pub fn absent(addresses: Range<u64>) -> Self {
        Self { addresses, stage: Stage::Absent }
    }

    pub fn bytes(&self) -> u64 {
        self.addresses.end - self.addresses.start
    }

    pub fn is_absent(&self) -> bool {
        self.stage == Stage::Absent
    }

    pub fn mapped(&self) -> Option<MappedPage> {
        let Stage::Usable(handle) = self.stage else { return None };
        Some(MappedPage { address: self.addresses.start, bytes: self.bytes(), handle })
    }

    /// Puts memory behind the addresses, for the device and its peers.
    pub fn back(&mut self, device: &dyn Device, peers: &[usize]) -> DeviceResult<()> {
        let (address, bytes) = (self.addresses.start, self.bytes());
        loop {
            self.stage = match self.stage {
                Stage::Absent => Stage::Created(device.create_page(bytes)?),
                Stage::Created(handle) => {
                    device.map(address, bytes, handle).map(|()| Stage::Mapped(handle))?
                }
                Stage::Mapped(handle) => {
                    for &accessor in [device.ordinal()].iter().chain(peers) {
                        device.grant_access(address, bytes, accessor)?;
                    }
                    Stage::Usable(handle)
                }
                Stage::Usable(_) => return Ok(()),
            };
        }
    }

    /// Gives the memory back. All work on it must have finished.
    pub fn unback(&mut self, device: &dyn Device) -> DeviceResult<()> {
        loop {
            self.stage = match self.stage {
                Stage::Usable(handle) | Stage::Mapped(handle) => {
                    device.unmap(self.addresses.start, self.bytes()).map(|()| Stage::Created(handle))?
                }
                Stage::Created(handle) => device.release_page(handle).map(|()| Stage::Absent)?,
                Stage::Absent => return Ok(()),
            };
        }
    }

    /// Lets in a peer that [`back`](Self::back) did not know of.
    pub fn admit(&self, device: &dyn Device, peer: usize) -> DeviceResult<()> {
        match self.stage {
            Stage::Usable(_) => device.grant_access(self.addresses.start, self.bytes(), peer),
            _ => Ok(()),
        }
    }
}

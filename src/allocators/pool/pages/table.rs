//! Physical pages and their mappings, kept in step with the driver call by call.
//!
//! A page is in use at one address at most. Its other mappings are *aliases*: they lie in vacant blocks, no
//! new work touches them, and they stay so that the page can come back without a driver call.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use slab::Slab;

use crate::allocators::pool::heap::Class;
use crate::allocators::pool::streams::StreamId;
use crate::device::{Device, DeviceResult, PageHandle};

pub type PageId = usize;

pub struct Page {
    handle: PageHandle,
    pub bytes: u64,
    /// Where it is in use. `None` only after a driver call has failed, or in the middle of a change.
    pub address: Option<u64>,
    /// Every address that it is mapped at.
    pub mapped_at: Vec<u64>,
    /// Which statistics it counts in.
    pub is_small: bool,
    pub pins: u64,
}

#[derive(Clone, Copy)]
pub struct Mapping {
    pub page: PageId,
    pub bytes: u64,
    /// Whether this device and all its peers have been granted access.
    pub is_accessible: bool,
    /// For an alias, the stream and tick that must have finished before it is unmapped.
    pub last_use: Option<(StreamId, u64)>,
}

/// Where in the general pool a moved page came from.
#[derive(Clone, Copy)]
pub struct Loan {
    pub home: u64,
    pub class: Class,
    /// Whether the page has needed a new mapping since it left.
    pub is_new: bool,
}

pub struct PageTable {
    device: Arc<dyn Device>,
    pub granularity_bytes: u64,
    pub pages: Slab<Page>,
    pub mappings: BTreeMap<u64, Mapping>,
    /// Reserved address ranges: their sizes by address.
    pub ranges: BTreeMap<u64, u64>,
    /// The devices that every mapping is opened to, this one first.
    accessors: Vec<usize>,
    /// The pages that are away from home. Each still has its alias there.
    pub loans: FxHashMap<PageId, Loan>,
}

impl PageTable {
    pub fn new(device: Arc<dyn Device>, granularity_bytes: u64) -> Self {
        let (pages, mappings, ranges, loans) = Default::default();
        Self { accessors: vec![device.ordinal()], device, granularity_bytes, pages, mappings, ranges, loans }
    }

    pub fn create(&mut self, bytes: u64, is_small: bool) -> DeviceResult<PageId> {
        let handle = self.device.create_page(bytes)?;
        Ok(self.pages.insert(Page { handle, bytes, address: None, mapped_at: Vec::new(), is_small, pins: 0 }))
    }

    /// Maps a page as an alias, not yet accessible.
    pub fn map(&mut self, address: u64, id: PageId) -> DeviceResult<()> {
        let page = &mut self.pages[id];
        self.device.map(address, page.bytes, page.handle)?;
        page.mapped_at.push(address);
        self.mappings
            .insert(address, Mapping { page: id, bytes: page.bytes, is_accessible: false, last_use: None });
        Ok(())
    }

    /// Opens a gapless run of mappings, in one call for each accessor.
    pub fn grant_access(&mut self, run: Range<u64>) -> DeviceResult<()> {
        for &accessor in &self.accessors {
            self.device.grant_access(run.start, run.end - run.start, accessor)?;
        }
        self.mappings.range_mut(run).for_each(|(_, mapping)| mapping.is_accessible = true);
        Ok(())
    }

    pub fn add_peer(&mut self, peer: usize) -> DeviceResult<()> {
        if !self.accessors.contains(&peer) {
            for (&address, mapping) in self.mappings.iter().filter(|(_, mapping)| mapping.is_accessible) {
                self.device.grant_access(address, mapping.bytes, peer)?;
            }
            self.accessors.push(peer);
        }
        Ok(())
    }

    /// The host must have seen the work on this mapping finish.
    pub fn unmap(&mut self, address: u64) -> DeviceResult<()> {
        let Mapping { page, bytes, .. } = self.mappings[&address];
        self.device.unmap(address, bytes)?;
        self.mappings.remove(&address);
        if self.loans.get(&page).is_some_and(|loan| loan.home == address) {
            self.loans.remove(&page);
        }
        let page = &mut self.pages[page];
        page.mapped_at.retain(|&other| other != address);
        page.address = page.address.filter(|&other| other != address);
        Ok(())
    }

    /// Unmaps and releases a page on which the host has seen all work finish.
    pub fn destroy(&mut self, id: PageId) -> DeviceResult<Page> {
        while let Some(&address) = self.pages[id].mapped_at.last() {
            self.unmap(address)?;
        }
        self.device.release_page(self.pages[id].handle)?;
        Ok(self.pages.remove(id))
    }

    /// Whether a mapping is the one that its page is in use at.
    pub fn is_in_use(&self, address: u64, mapping: &Mapping) -> bool {
        self.pages[mapping.page].address == Some(address)
    }

    /// The mappings that share an address with a range that is not empty.
    pub fn overlapping(&self, range: Range<u64>) -> impl Iterator<Item = (u64, Mapping)> {
        let before = self.mappings.range(..range.start).next_back();
        let straddler = before.filter(|&(&address, mapping)| address + mapping.bytes > range.start);
        straddler.into_iter().chain(self.mappings.range(range)).map(|(&address, &mapping)| (address, mapping))
    }

    /// The pages that lie wholly inside a free block and are not pinned.
    pub fn movable_within(&self, range: Range<u64>) -> impl Iterator<Item = (u64, Mapping)> {
        let end = range.end;
        let mappings = self.mappings.range(range).map(|(&address, &mapping)| (address, mapping));
        mappings.filter(move |(address, mapping)| {
            address + mapping.bytes <= end && self.pages[mapping.page].pins == 0
        })
    }
}

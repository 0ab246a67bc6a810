//! One region's memory on one device: segments for the pool above, on pages that can be taken away beneath it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::{Mutex, MutexGuard};

use super::backup::{Backup, total_bytes};
use super::page::Page;
use super::space::Space;
use crate::allocators::error::{Error, Result};
use crate::allocators::interface::{MappedPage, SegmentSource};
use crate::device::{DeviceError, DeviceResult, HostAccess, Stream};
use crate::support::units::MIB;

/// A sleep and a wake cost five calls a page, so a new page is this share of what the region has already, up to
/// the size below. That bounds what is mapped ahead of need, and gives 16 GiB under 200 pages.
const GROWTH_DIVISOR: u64 = 16;
const GROWTH_BYTES_MAX: u64 = 128 * MIB;
/// Addresses cost nothing, and this many times the device leaves room for the gaps between segments.
const DEVICES_OF_ADDRESSES: u64 = 4;

/// The pool calls in, so the lock is never held across a call to the pool.
pub struct RegionMemory(Mutex<Pages>);

pub struct Pages {
    device: Arc<dyn HostAccess>,
    granule_bytes: u64,
    /// Empty while there is no segment and no page.
    space: Space,
    /// By address. They cover every segment, and are usable unless the region is asleep.
    pages: BTreeMap<u64, Page>,
    peers: Vec<usize>,
    /// The [`Export`]s that are alive.
    exports: usize,
    is_asleep: bool,
    /// Current only while asleep. Pinning is slow, so after a wake it is kept for the next sleep.
    backup: Option<Backup>,
    /// Over all the regions of the device, and this one's part of that.
    all_sleeping_bytes: Arc<AtomicU64>,
    own_sleeping_bytes: u64,
}

/// Pages that another process is offered. While this lives, their region cannot sleep.
pub struct Export {
    /// By address.
    pub pages: Vec<MappedPage>,
    memory: Arc<RegionMemory>,
}

impl Drop for Export {
    fn drop(&mut self) {
        self.memory.lock().exports -= 1;
    }
}

impl RegionMemory {
    pub fn new(device: Arc<dyn HostAccess>, all_sleeping_bytes: Arc<AtomicU64>) -> Result<Self> {
        let lacking = Error::Unsupported("regions on a device without virtual memory management");
        Ok(Self(Mutex::new(Pages {
            granule_bytes: device.granularity_bytes().ok_or(lacking)?,
            device,
            space: Space::default(),
            pages: BTreeMap::new(),
            peers: Vec::new(),
            exports: 0,
            is_asleep: false,
            backup: None,
            all_sleeping_bytes,
            own_sleeping_bytes: 0,
        })))
    }

    pub fn lock(&self) -> MutexGuard<'_, Pages> {
        self.0.lock()
    }

    /// The pages behind a live block.
    pub fn export(self: Arc<Self>, addresses: Range<u64>) -> Result<Export> {
        let mut state = self.lock();
        if state.is_asleep {
            return Err(Error::InvalidArgument("a block cannot be shared while its region is asleep".into()));
        }
        let below = state.pages.range(..addresses.end).rev().map(|(_, page)| page);
        let mut pages: Vec<_> =
            below.take_while(|page| page.addresses.end > addresses.start).filter_map(Page::mapped).collect();
        pages.reverse();
        state.exports += 1;
        drop(state);
        Ok(Export { pages, memory: self })
    }
}

// SAFETY: each segment is mapped pages of its own. Whoever puts the region to sleep vouches that they are not in use.
unsafe impl SegmentSource for RegionMemory {
    fn allocate(&self, bytes: u64, _stream: Stream) -> Option<u64> {
        let mut pages = self.lock();
        if pages.is_asleep {
            return None;
        }
        pages.add_segment(bytes).inspect_err(|_| pages.drop_unused(0..u64::MAX)).ok()
    }

    fn free(&self, address: u64, bytes: u64) {
        let mut pages = self.lock();
        pages.space.give_back(address..address + bytes);
        pages.drop_unused(address..address + bytes);
    }

    fn add_peer(&self, peer: usize) -> DeviceResult<()> {
        let mut pages = self.lock();
        if peer != pages.device.ordinal() && !pages.peers.contains(&peer) {
            pages.pages.values().try_for_each(|page| page.admit(&*pages.device, peer))?;
            pages.peers.push(peer);
        }
        Ok(())
    }
}

/// Growing and shrinking.
impl Pages {
    pub fn contains(&self, address: u64) -> bool {
        self.space.addresses.contains(&address)
    }

    fn add_segment(&mut self, bytes: u64) -> DeviceResult<u64> {
        if self.space.addresses.is_empty() {
            let total_bytes = self.device.memory_info()?.total_bytes;
            let space_bytes = DEVICES_OF_ADDRESSES * total_bytes.next_multiple_of(self.granule_bytes);
            let start = self.device.reserve(space_bytes)?;
            self.space = Space::new(start..start + space_bytes);
        }
        let segment = self.space.take(bytes).ok_or(DeviceError::OutOfMemory)?;
        self.cover(&segment).inspect_err(|_| self.space.give_back(segment.clone()))?;
        Ok(segment.start)
    }

    fn cover(&mut self, segment: &Range<u64>) -> DeviceResult<()> {
        let mut address = segment.start - segment.start % self.granule_bytes;
        while address < segment.end {
            let below = self.pages.range_mut(..=address).next_back().map(|(_, page)| page);
            address = match below.filter(|page| page.addresses.contains(&address)) {
                Some(page) => page.back(&*self.device, &self.peers).map(|()| page.addresses.end)?,
                None => self.add_page(address, segment.end)?,
            };
        }
        Ok(())
    }

    /// Adds a page that reaches `needed_end` or the next page, and returns its end.
    fn add_page(&mut self, start: u64, needed_end: u64) -> DeviceResult<u64> {
        let next_start = self.pages.range(start..).next().map_or(self.space.addresses.end, |(&next, _)| next);
        let region_bytes: u64 = self.pages.values().map(Page::bytes).sum();
        let ample_end = needed_end.max(start + (region_bytes / GROWTH_DIVISOR).min(GROWTH_BYTES_MAX));
        let [ample, least] = [ample_end, needed_end]
            .map(|end| start..end.next_multiple_of(self.granule_bytes).min(next_start));

        let mut page = Page::absent(ample.clone());
        let mut outcome = page.back(&*self.device, &self.peers);
        if outcome == Err(DeviceError::OutOfMemory) && page.is_absent() && least != ample {
            page = Page::absent(least);
            outcome = page.back(&*self.device, &self.peers);
        }
        let end = page.addresses.end;
        self.pages.insert(start, page);
        outcome.map(|()| end)
    }

    /// Gives back the pages in a range that no segment needs. What the driver refuses stays on the books.
    fn drop_unused(&mut self, addresses: Range<u64>) {
        let Self { device, space, pages, .. } = self;
        let near = pages
            .range_mut(..addresses.end)
            .rev()
            .take_while(|(_, page)| page.addresses.end > addresses.start);
        let unused = near.filter(|(_, page)| space.is_vacant(&page.addresses));
        let dropped: Vec<_> =
            unused.filter_map(|(&start, page)| page.unback(&**device).is_ok().then_some(start)).collect();
        dropped.iter().for_each(|start| _ = pages.remove(start));
        let Range { start, end } = space.addresses;
        if pages.is_empty() && start < end && device.unreserve(start, end - start).is_ok() {
            *space = Space::default();
        }
        self.count_sleeping_bytes();
    }
}

/// Sleeping and waking. Each takes two steps, and until the second the region is as it was.
impl Pages {
    /// Waits for all work that could use the region, and copies its contents to the host if asked to.
    pub fn prepare_sleep(&mut self, has_backup: bool) -> Result<()> {
        let runs: Vec<_> = self.space.taken().collect();
        if self.is_asleep || runs.is_empty() {
            return Ok(());
        }
        self.device.synchronize()?;
        self.peers.iter().try_for_each(|&peer| self.device.peer(peer)?.synchronize())?;
        if !has_backup {
            return Ok(());
        }
        let bytes = total_bytes(&runs);
        if self.backup.as_ref().is_some_and(|kept| kept.capacity_bytes() < bytes) {
            self.drop_spare_backup()?;
        }
        let backup = match self.backup.take() {
            Some(kept) => kept,
            None => Backup::allocate(&*self.device, bytes).map_err(|error| match error {
                DeviceError::OutOfMemory => Error::HostOutOfMemory(bytes),
                error => error.into(),
            })?,
        };
        Ok(self.backup.insert(backup).save(&*self.device, &runs)?)
    }

    /// Takes the pages away. It also undoes [`prepare_wake`](Self::prepare_wake), and finishes a sleep that failed.
    pub fn sleep(&mut self) -> DeviceResult<()> {
        self.is_asleep = true;
        let outcome =
            self.pages.values_mut().map(|page| page.unback(&*self.device)).fold(Ok(()), Result::and);
        self.count_sleeping_bytes();
        outcome
    }

    /// Brings the pages and the contents back.
    pub fn prepare_wake(&mut self) -> DeviceResult<()> {
        // Asking first spares a full device the making and unmaking of hundreds of pages.
        if self.device.memory_info()?.free_bytes < self.own_sleeping_bytes {
            return Err(DeviceError::OutOfMemory);
        }
        self.pages.values_mut().try_for_each(|page| page.back(&*self.device, &self.peers))?;
        match &self.backup {
            Some(backup) => self.space.taken().try_for_each(|run| backup.restore(&*self.device, run)),
            None => Ok(()),
        }
    }

    pub fn wake(&mut self) {
        self.is_asleep = false;
        self.count_sleeping_bytes();
    }

    pub fn is_asleep(&self) -> bool {
        self.is_asleep
    }

    pub fn is_exported(&self) -> bool {
        self.exports > 0
    }

    pub fn sleeping_bytes(&self) -> u64 {
        self.own_sleeping_bytes
    }

    /// Unpins the backup, unless a wake needs it. That waits for the device.
    pub fn drop_spare_backup(&mut self) -> DeviceResult<()> {
        if let Some(backup) = self.backup.as_ref().filter(|_| !self.is_asleep || self.pages.is_empty()) {
            backup.free(&*self.device)?;
            self.backup = None;
        }
        Ok(())
    }

    fn count_sleeping_bytes(&mut self) {
        let absent = self.pages.values().filter(|page| page.is_absent());
        let bytes = if self.is_asleep { absent.map(Page::bytes).sum() } else { 0 };
        let before = std::mem::replace(&mut self.own_sleeping_bytes, bytes);
        self.all_sleeping_bytes.fetch_add(bytes.wrapping_sub(before), Ordering::Relaxed);
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        self.drop_unused(0..u64::MAX);
        _ = self.drop_spare_backup();
    }
}

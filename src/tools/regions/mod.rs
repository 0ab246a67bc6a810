//! Regions: blocks that can give their physical memory back, and get it again at the same addresses.
//!
//! On each device a region is a private pool whose segments come from a [`RegionMemory`]. The pool knows nothing of
//! sleep, so no block may be allocated in a region that is asleep.

mod backup;
mod directory;
mod memory;
mod page;
mod space;

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use directory::Directory;
pub use memory::{Export, RegionMemory};
use parking_lot::Mutex;

use crate::allocators::error::{Error, Holders, OutOfMemory, Result};
use crate::allocators::interface::{FrameworkAllocator, PoolId, PoolMemory, PoolScope};
use crate::device::{DeviceError, HostAccess};
use crate::support::thread::{on_behalf_of, this_thread};

/// The regions of any number of devices.
#[derive(Default)]
pub struct Regions<'a> {
    /// Held throughout a sleep or a wake.
    books: Mutex<Books<'a>>,
    /// How many `books` has, for a reader that must not wait.
    visit_count: AtomicUsize,
    /// By ordinal.
    directories: Mutex<BTreeMap<usize, Arc<Directory>>>,
}

#[derive(Default)]
struct Books<'a> {
    gpus: Vec<Gpu<'a>>,
    regions: Vec<Region<'a>>,
    /// Oldest first.
    visits: Vec<Visit<'a>>,
}

#[derive(Clone)]
struct Gpu<'a> {
    allocator: &'a dyn FrameworkAllocator,
    device: Arc<dyn HostAccess>,
    directory: Arc<Directory>,
}

struct Region<'a> {
    name: String,
    has_backup: bool,
    is_asleep: bool,
    parts: Vec<Part<'a>>,
}

/// A region on one device.
#[derive(Clone)]
struct Part<'a> {
    gpu: Gpu<'a>,
    pool: PoolId,
    memory: Arc<RegionMemory>,
}

/// One thread's stay in a region.
struct Visit<'a> {
    thread: u64,
    region: usize,
    /// Those whose pools have a scope open for it.
    parts: Vec<Part<'a>>,
}

/// While it lives, the blocks that this thread allocates belong to a region. See [`region`](crate::region).
#[must_use = "the thread leaves the region when this is dropped"]
pub struct RegionGuard<'a> {
    regions: &'a Regions<'a>,
    region: usize,
    stays_on_its_thread: PhantomData<*const ()>,
}

impl Drop for RegionGuard<'_> {
    fn drop(&mut self) {
        _ = self.regions.end_visit(Some(self.region));
    }
}

impl fmt::Debug for RegionGuard<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RegionGuard").finish_non_exhaustive()
    }
}

impl<'a> Regions<'a> {
    /// Extends regions to a device, unless they cover it already. Every thread's open regions include it.
    pub fn serve(
        &self,
        ordinal: usize,
        allocator: &'a dyn FrameworkAllocator,
        open: impl FnOnce() -> Result<Arc<dyn HostAccess>>,
    ) -> Result<()> {
        let Books { gpus, regions, visits } = &mut *self.books.lock();
        if gpus.iter().any(|gpu| gpu.device.ordinal() == ordinal) {
            return Ok(());
        }
        let gpu = Gpu { allocator, device: open()?, directory: Arc::default() };
        self.directories.lock().insert(ordinal, gpu.directory.clone());
        gpus.push(gpu.clone());
        for visit in visits {
            visit.parts.push(on_behalf_of(visit.thread, || regions[visit.region].begin_on(&gpu))?);
        }
        Ok(())
    }

    /// Puts this thread's next blocks in a region, which is made if need be. Once asked for, a backup stays on.
    pub fn enter(&'a self, name: &str, has_backup: bool) -> Result<RegionGuard<'a>> {
        let books = &mut *self.books.lock();
        let index = books.regions.iter().position(|region| region.name == name).unwrap_or_else(|| {
            books.regions.push(Region { name: name.into(), has_backup, is_asleep: false, parts: Vec::new() });
            books.regions.len() - 1
        });
        let region = &mut books.regions[index];
        if region.is_asleep {
            return Err(Error::InvalidArgument(format!(
                "region {name:?} is asleep: wake it before entering it"
            )));
        }
        region.has_backup |= has_backup;
        let mut parts = Vec::new();
        let begun = books.gpus.iter().try_for_each(|gpu| region.begin_on(gpu).map(|part| parts.push(part)));
        books.visits.push(Visit { thread: this_thread(), region: index, parts });
        begun.inspect_err(|_| _ = books.leave(None))?;
        self.visit_count.store(books.visits.len(), Ordering::Relaxed);
        Ok(RegionGuard { regions: self, region: index, stays_on_its_thread: PhantomData })
    }

    /// Leaves the region that this thread entered last, for a caller that has forgotten its guard.
    pub fn leave(&self) -> Result<()> {
        self.end_visit(None)
    }

    fn end_visit(&self, region: Option<usize>) -> Result<()> {
        let mut books = self.books.lock();
        let outcome = books.leave(region);
        self.visit_count.store(books.visits.len(), Ordering::Relaxed);
        outcome
    }

    /// Whether some thread is inside a region.
    pub fn are_visited(&self) -> bool {
        self.visit_count.load(Ordering::Relaxed) > 0
    }

    /// The memory of the region that this thread is in. A graph's pool that is made from it sleeps with the region.
    pub fn current_memory(&self, ordinal: usize) -> Option<Arc<RegionMemory>> {
        let books = self.books.lock();
        let visit = books.visits.iter().rfind(|visit| visit.thread == this_thread())?;
        Some(visit.parts.iter().find(|part| part.gpu.device.ordinal() == ordinal)?.memory.clone())
    }

    /// Puts regions to sleep; with no names, all. If one cannot be backed up or may not sleep, none does.
    pub fn sleep(&self, names: &[&str]) -> Result<()> {
        let mut books = self.books.lock();
        let chosen = books.choose(names)?;
        chosen.iter().try_for_each(|&index| books.check_may_sleep(index))?;
        let parts = books.parts_of(&chosen);
        let prepare = || {
            chosen.iter().map(|&index| &books.regions[index]).try_for_each(|region| {
                region.parts.iter().try_for_each(|part| {
                    part.drop_idle_segments();
                    part.memory.lock().prepare_sleep(region.has_backup)
                })
            })
        };
        // The host's room may lie in backups that were kept for other regions.
        let prepared = prepare().or_else(|error| match error {
            Error::HostOutOfMemory(_) => books.drop_spare_backups().and_then(|()| prepare()),
            error => Err(error),
        });
        prepared.inspect_err(|_| _ = books.drop_spare_backups())?;
        chosen.iter().for_each(|&index| books.regions[index].is_asleep = true);
        Ok(parts.iter().map(|part| part.memory.lock().sleep()).fold(Ok(()), Result::and)?)
    }

    /// Wakes regions; with no names, all. If one cannot wake, they all stay asleep.
    pub fn wake(&self, names: &[&str]) -> Result<()> {
        let mut books = self.books.lock();
        let mut chosen = books.choose(names)?;
        chosen.retain(|&index| books.regions[index].is_asleep);
        let parts = books.parts_of(&chosen);
        parts.iter().for_each(Part::drop_idle_segments);
        let mut emptied = Vec::new();
        while let Some((part, error)) =
            parts.iter().find_map(|part| Some((part, part.memory.lock().prepare_wake().err()?)))
        {
            // A page that the driver will not take back stays on the books, for the next sleep or wake.
            parts.iter().for_each(|part| _ = part.memory.lock().sleep());
            let ordinal = part.gpu.device.ordinal();
            match error {
                DeviceError::OutOfMemory if emptied.contains(&ordinal) => {
                    return Err(part.gpu.shortage(&parts));
                }
                DeviceError::OutOfMemory => part.gpu.allocator.empty_cache()?,
                error => return Err(error.into()),
            }
            emptied.push(ordinal);
        }
        parts.iter().for_each(|part| part.memory.lock().wake());
        chosen.iter().for_each(|&index| books.regions[index].is_asleep = false);
        Ok(())
    }

    /// Unpins the backups that are only kept for a next sleep. During a capture they stay.
    pub fn drop_spare_backups(&self) -> Result<()> {
        self.books.lock().drop_spare_backups()
    }

    /// The memory that a device's sleeping regions have given back, and need in order to wake.
    pub fn sleeping_bytes(&self, ordinal: usize) -> u64 {
        self.directory(ordinal).map_or(0, |directory| directory.sleeping_bytes.load(Ordering::Relaxed))
    }

    /// Whether `address` is a region's. An observer may ask.
    pub fn holds(&self, ordinal: usize, address: u64) -> bool {
        self.directory(ordinal).is_some_and(|directory| directory.memory_at(address).is_some())
    }

    /// Whether `address` is a sleeping region's.
    pub fn sleeps_at(&self, ordinal: usize, address: u64) -> bool {
        let memory = self.directory(ordinal).and_then(|directory| directory.memory_at(address));
        memory.is_some_and(|memory| memory.lock().is_asleep())
    }

    /// The pages behind a live block, if it is a region's.
    pub fn export(&self, ordinal: usize, addresses: Range<u64>) -> Result<Option<Export>> {
        let memory = self.directory(ordinal).and_then(|directory| directory.memory_at(addresses.start));
        memory.map(|memory| memory.export(addresses)).transpose()
    }

    fn directory(&self, ordinal: usize) -> Option<Arc<Directory>> {
        self.directories.lock().get(&ordinal).cloned()
    }
}

impl<'a> Books<'a> {
    fn choose(&self, names: &[&str]) -> Result<Vec<usize>> {
        let known: Vec<_> = self.regions.iter().map(|region| region.name.as_str()).collect();
        if let Some(unknown) = names.iter().find(|name| !known.contains(name)) {
            return Err(Error::InvalidArgument(format!(
                "there is no region {unknown:?}; the regions are {known:?}"
            )));
        }
        Ok((0..known.len()).filter(|&index| names.is_empty() || names.contains(&known[index])).collect())
    }

    fn parts_of(&self, chosen: &[usize]) -> Vec<Part<'a>> {
        chosen.iter().flat_map(|&index| self.regions[index].parts.iter().cloned()).collect()
    }

    fn drop_spare_backups(&self) -> Result<()> {
        let mut outcome = Ok(());
        for Part { gpu, memory, .. } in self.regions.iter().flat_map(|region| &region.parts) {
            gpu.allocator
                .outside_captures(&mut || outcome = outcome.clone().and(memory.lock().drop_spare_backup()));
        }
        Ok(outcome?)
    }

    fn check_may_sleep(&self, index: usize) -> Result<()> {
        let Region { name, parts, .. } = &self.regions[index];
        let cause = if self.visits.iter().any(|visit| visit.region == index) {
            "a thread is still inside it"
        } else if parts.iter().any(|part| part.memory.lock().is_exported()) {
            "part of it is shared with another process, which would keep the old memory. Free that block first"
        } else if parts.iter().any(Part::may_be_capturing) {
            "a graph is being captured, which a wait for the device would spoil"
        } else if parts.iter().any(Part::is_pinned) {
            "part of it is pinned for registration, which would keep the old memory. Unpin it first"
        } else {
            return Ok(());
        };
        Err(Error::InvalidArgument(format!("region {name:?} cannot sleep: {cause}")))
    }

    /// Ends this thread's newest visit, to the given region or to any.
    fn leave(&mut self, region: Option<usize>) -> Result<()> {
        let is_meant = |visit: &Visit| {
            visit.thread == this_thread() && region.is_none_or(|region| region == visit.region)
        };
        let found = self.visits.iter().rposition(is_meant);
        let visit =
            self.visits.remove(found.ok_or(Error::InvalidArgument("this thread is in no region".into()))?);
        // With no user left, the pool gives idle segments back like any other idle memory.
        let end = |Part { gpu, pool, .. }: &Part| {
            gpu.allocator.end_pool(*pool).and(gpu.allocator.release_pool(*pool))
        };
        visit.parts.iter().map(end).fold(Ok(()), Result::and)
    }
}

impl<'a> Region<'a> {
    /// Opens a scope for this thread, which is then one user of the part's pool.
    fn begin_on(&mut self, gpu: &Gpu<'a>) -> Result<Part<'a>> {
        static POOLS: AtomicU64 = AtomicU64::new(0);
        let part = match self.parts.iter().find(|part| part.gpu.device.ordinal() == gpu.device.ordinal()) {
            Some(part) => part.clone(),
            None => {
                let memory = gpu.directory.add_memory(gpu.device.clone())?;
                let pool = PoolId::for_region(POOLS.fetch_add(1, Ordering::Relaxed));
                let part = Part { gpu: gpu.clone(), pool, memory };
                self.parts.push(part.clone());
                part
            }
        };
        gpu.allocator.retain_pool(part.pool, PoolMemory::Custom(part.memory.clone()))?;
        let begun = gpu.allocator.begin_pool(part.pool, PoolScope::CurrentThread);
        gpu.allocator.release_pool(part.pool).and(begun).map(|()| part)
    }
}

impl Part<'_> {
    /// Those that stay after a failure are merely backed up or woken for nothing.
    fn drop_idle_segments(&self) {
        _ = self.gpu.allocator.empty_pool(self.pool);
    }

    fn may_be_capturing(&self) -> bool {
        let mut may_be = true;
        self.gpu.allocator.outside_captures(&mut || may_be = false);
        may_be
    }

    fn is_pinned(&self) -> bool {
        let segments = self.gpu.allocator.snapshot().segments;
        segments.iter().any(|segment| segment.is_pinned && self.memory.lock().contains(segment.address))
    }
}

impl Gpu<'_> {
    /// The error for a wake of `parts` that this device has no room for.
    fn shortage(&self, parts: &[Part]) -> Error {
        let own = parts.iter().filter(|part| part.gpu.device.ordinal() == self.device.ordinal());
        let request_bytes = own.map(|part| part.memory.lock().sleeping_bytes()).sum();
        let (stats, memory) = (self.allocator.stats(), self.device.memory_info().unwrap_or_default());
        // The allocator counts sleeping memory as held.
        let sleeping_bytes = self.directory.sleeping_bytes.load(Ordering::Relaxed);
        let held_bytes = stats.reserved_bytes.all.current.saturating_sub(sleeping_bytes);
        let idle_bytes = stats.reserved_bytes.all.current.saturating_sub(stats.requested_bytes.all.current);
        Error::from(OutOfMemory {
            device: self.device.ordinal(),
            request_bytes,
            live_bytes: held_bytes.saturating_sub(idle_bytes),
            held_bytes,
            largest_free_block_bytes: stats.largest_free_block_bytes,
            limit_bytes: stats.limit_bytes,
            device_free_bytes: memory.free_bytes,
            device_total_bytes: memory.total_bytes,
            neighbours: Vec::new(),
            holders: Holders { sleeping_bytes, ..Holders::default() },
        })
    }
}

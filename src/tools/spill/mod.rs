//! The `spill_mb` setting: an allocator that serves from host pages what the one that it wraps cannot.

mod pages;
mod relay;

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use delegate::delegate;
use pages::HostPages;
use parking_lot::Mutex;
use relay::Relays;

use crate::allocators::config::Config;
use crate::allocators::error::{Error, OutOfMemory, Result};
use crate::allocators::interface::{
    Allocation, Allocator, FrameworkAllocator, MappedPage, MemoryAction, Observable, Observer, PoolId,
    PoolMemory, PoolRules, PoolScope, Snapshot, Stats,
};
use crate::allocators::own_methods::own_methods;
use crate::allocators::pool::Pool;
use crate::allocators::scopes::{Scope, Scopes};
use crate::device::{CudaDevice, HostAccess, SimDevice, Stream};
use crate::support::messages::say;
use crate::support::units::{Bytes, MIB};

/// Gives a request that would otherwise fail host pages behind device addresses, up to the `spill_mb` setting.
///
/// The process-wide allocators do this by themselves when the option is set. Every request goes to the device first.
///
/// ```
/// use cudapool::{Allocator, Config, Pool, SimDevice, Spill, Stream};
///
/// const MIB: u64 = 1 << 20;
/// let (device, config) = (SimDevice::new(1024 * MIB), Config::builder().spill_mb(512).build()?);
/// let pool = Spill::simulated(Pool::simulated(&device, config.clone())?, &device, &config)?;
///
/// let _model = pool.allocate(900 * MIB, Stream::LEGACY)?;
/// let long_batch = pool.allocate(300 * MIB, Stream::LEGACY)?;
/// assert_eq!(pool.stats().spilled_bytes, 300 * MIB);
/// pool.free(long_batch)?;
/// let _usual_batch = pool.allocate(100 * MIB, Stream::LEGACY)?;
/// assert_eq!(pool.stats().spilled_bytes, 0);
/// # Ok::<(), cudapool::Error>(())
/// ```
pub struct Spill<A> {
    inner: A,
    host: Pool,
    device: Arc<dyn HostAccess>,
    limit_bytes: u64,
    /// Whether `spilled` has a block. While it has none, no call takes a lock of this allocator's.
    has_blocks: AtomicBool,
    spilled: Mutex<Spilled>,
    /// The open scopes of private pools other than regions.
    scopes: Mutex<Scopes<()>>,
    relays: Relays,
    out_of_memory_errors: AtomicU64,
    is_warning_due: AtomicBool,
}

#[derive(Default)]
struct Spilled {
    /// The requested size of each live block, by address.
    blocks: BTreeMap<u64, u64>,
    bytes: u64,
    peak_bytes: u64,
}

impl<A: FrameworkAllocator> Spill<A> {
    /// Wraps the allocator of the GPU with this ordinal. The first spill prints a warning.
    ///
    /// # Errors
    /// [`Error::Config`] if the driver has no host pages.
    pub fn cuda(inner: A, ordinal: usize, config: &Config) -> Result<Self> {
        Self::new(inner, Arc::new(CudaDevice::open(ordinal)?), config, true)
    }

    /// Wraps the allocator of a simulated device. It prints nothing.
    ///
    /// # Errors
    /// As for [`cuda`](Self::cuda).
    pub fn simulated(inner: A, device: &SimDevice, config: &Config) -> Result<Self> {
        Self::new(inner, Arc::new(device.clone()), config, false)
    }

    /// Wraps the allocator of any device. With `warns`, it says so when it first spills.
    ///
    /// # Errors
    /// As for [`cuda`](Self::cuda).
    pub fn new(inner: A, device: Arc<dyn HostAccess>, config: &Config, warns: bool) -> Result<Self> {
        let limit_bytes = config.spill_bytes.unwrap_or(0);
        let pages = HostPages::new(device.clone(), limit_bytes).map_err(|cause| {
            Error::Config(format!(
                "spill_mb: this driver gives no host pages ({cause}). They need CUDA 12.2 or later and, in a \
                 container, the get_mempolicy system call. Leave the option out to run without them"
            ))
        })?;
        let host_config = Config {
            expandable_segments: Some(true),
            share_streams: config.share_streams,
            check_streams: config.check_streams,
            move_pages: config.move_pages,
            ..Config::default()
        };
        Ok(Self {
            inner,
            host: Pool::new(Arc::new(pages), host_config)?,
            device,
            limit_bytes,
            has_blocks: AtomicBool::new(false),
            spilled: Mutex::default(),
            scopes: Mutex::default(),
            relays: Relays::default(),
            out_of_memory_errors: AtomicU64::new(0),
            is_warning_due: AtomicBool::new(warns),
        })
    }

    own_methods!();

    #[cold]
    fn spill(&self, bytes: u64, stream: Stream, mut figures: Box<OutOfMemory>) -> Result<Allocation> {
        let attempt =
            self.may_spill(stream)?.then(|| self.on_host(|host| host.allocate(bytes, stream))).flatten();
        let was_tried = attempt.is_some();
        let Some(outcome) = attempt.filter(|outcome| !matches!(outcome, Err(Error::OutOfMemory(_)))) else {
            self.out_of_memory_errors.fetch_add(1, Ordering::Relaxed);
            self.relays.announce(MemoryAction::OutOfMemory, figures.device_free_bytes, bytes, stream);
            figures.holders.full_spill_bytes =
                was_tried.then(|| (self.spilled.lock().bytes, self.limit_bytes));
            return Err(Error::OutOfMemory(figures));
        };
        let allocation = outcome?;
        self.remember(allocation.address(), bytes);
        if self.is_warning_due.swap(false, Ordering::Relaxed) {
            let (device, size, limit_mb) = (figures.device, Bytes(bytes), self.limit_bytes / MIB);
            let warning = format!(
                "GPU {device} is full, so {size} spilled to host memory, which is many times slower \
                 (spill_mb:{limit_mb}). This is said once; the metric spilled_bytes shows when it happens."
            );
            say(warning);
        }
        Ok(allocation)
    }

    /// A graph would keep host pages for good, and a private pool promises memory of its own kind. And beside a
    /// capture the device's cache cannot be reclaimed, so a spill would not be the last resort.
    fn may_spill(&self, stream: Stream) -> Result<bool> {
        Ok(!self.scopes.lock().any(Scope::is_this_threads) && self.device.capture_id(stream)?.is_none())
    }

    /// Makes a call that may wait for the device, unless the inner allocator knows of a capture.
    fn on_host<T>(&self, call: impl Fn(&Pool) -> T) -> Option<T> {
        let mut outcome = None;
        self.inner.outside_captures(&mut || outcome = Some(call(&self.host)));
        outcome
    }

    fn remember(&self, address: u64, bytes: u64) {
        let mut spilled = self.spilled.lock();
        spilled.blocks.insert(address, bytes);
        spilled.bytes += bytes;
        spilled.peak_bytes = spilled.peak_bytes.max(spilled.bytes);
        self.has_blocks.store(true, Ordering::Relaxed);
    }

    /// Takes a spilled block off the list, before its address can be given out again, and returns its size.
    #[cold]
    fn forget(&self, address: u64) -> Option<u64> {
        let mut spilled = self.spilled.lock();
        let bytes = spilled.blocks.remove(&address)?;
        spilled.bytes -= bytes;
        self.has_blocks.store(!spilled.blocks.is_empty(), Ordering::Relaxed);
        Some(bytes)
    }

    #[inline]
    fn free_with(
        &self,
        allocation: Allocation,
        free: impl Fn(&dyn FrameworkAllocator, Allocation) -> Result<()>,
    ) -> Result<()> {
        let address = allocation.address();
        match self.has_blocks.load(Ordering::Relaxed).then(|| self.forget(address)).flatten() {
            Some(bytes) => free(&self.host, allocation).inspect_err(|_| self.remember(address, bytes)),
            None => free(&self.inner, allocation),
        }
    }

    fn is_spilled(&self, address: u64) -> bool {
        self.has_blocks.load(Ordering::Relaxed) && {
            let spilled = self.spilled.lock();
            spilled.blocks.range(..=address).next_back().is_some_and(|(start, bytes)| address < start + bytes)
        }
    }

    /// The allocator of the live block that holds `address`.
    fn holder(&self, address: u64) -> &dyn FrameworkAllocator {
        if self.is_spilled(address) { &self.host } else { &self.inner }
    }
}

impl<A: FrameworkAllocator> Allocator for Spill<A> {
    #[inline]
    fn allocate(&self, bytes: u64, stream: Stream) -> Result<Allocation> {
        match self.inner.allocate(bytes, stream) {
            Err(Error::OutOfMemory(figures)) => self.spill(bytes, stream, figures),
            outcome => outcome,
        }
    }

    #[inline]
    fn free(&self, allocation: Allocation) -> Result<()> {
        self.free_with(allocation, |holder, allocation| holder.free(allocation))
    }

    fn record_stream(&self, address: u64, stream: Stream) -> Result<()> {
        self.holder(address).record_stream(address, stream)
    }

    fn empty_cache(&self) -> Result<()> {
        self.relays.announce(MemoryAction::EmptyCache, 0, 0, Stream::LEGACY);
        self.inner.empty_cache().and(self.on_host(Pool::empty_cache).unwrap_or(Ok(())))
    }

    fn stats(&self) -> Stats {
        let (stats, spilled) = (self.inner.stats(), self.spilled.lock());
        Stats {
            out_of_memory_errors: self.out_of_memory_errors.load(Ordering::Relaxed),
            spilled_bytes: spilled.bytes,
            peak_spilled_bytes: spilled.peak_bytes,
            ..stats
        }
    }

    fn snapshot(&self) -> Snapshot {
        let mut snapshot = self.inner.snapshot();
        snapshot.segments.extend(self.host.snapshot().segments);
        snapshot.segments.sort_by_key(|segment| segment.address);
        snapshot
    }
}

impl<A: FrameworkAllocator> Observable for Spill<A> {
    fn add_observer(&self, observer: Arc<dyn Observer>) -> Result<()> {
        self.relays.add(observer, [&self.inner, &self.host])
    }

    fn remove_observer(&self, observer: &Arc<dyn Observer>) -> Result<()> {
        self.relays.remove(observer, [&self.inner, &self.host])
    }
}

impl<A: FrameworkAllocator> FrameworkAllocator for Spill<A> {
    #[inline]
    fn free_on(&self, allocation: Allocation, stream: Stream) -> Result<()> {
        self.free_with(allocation, |holder, allocation| holder.free_on(allocation, stream))
    }

    fn free_ordered(&self, allocation: Allocation, stream: Stream) -> Result<()> {
        self.free_with(allocation, |holder, allocation| holder.free_ordered(allocation, stream))
    }

    fn record_any_stream(&self, address: u64) -> Result<()> {
        self.holder(address).record_any_stream(address)
    }

    fn trust_stream(&self, stream: Stream) -> Result<()> {
        self.inner.trust_stream(stream).and(FrameworkAllocator::trust_stream(&self.host, stream))
    }

    fn shrink_aside(&self, kept_bytes: u64) -> Result<()> {
        self.relays.announce(MemoryAction::EmptyCache, 0, 0, Stream::LEGACY);
        self.inner.shrink_aside(kept_bytes).and(self.host.shrink_aside(0))
    }

    fn wait_for_device(&self) -> Result<bool> {
        Ok(self.inner.wait_for_device()?
            && self.on_host(|host| host.wait_for_device()).unwrap_or(Ok(false))?)
    }

    fn free_from_callback(&self, allocation: Allocation) -> Result<()> {
        self.free_with(allocation, |holder, allocation| holder.free_from_callback(allocation))
    }

    fn record_peer_stream(&self, address: u64, peer: usize, stream: Stream) -> Result<()> {
        self.holder(address).record_peer_stream(address, peer, stream)
    }

    fn block_bytes(&self, address: u64) -> Option<u64> {
        self.holder(address).block_bytes(address)
    }

    fn pages_of(&self, addresses: Range<u64>) -> Vec<MappedPage> {
        self.holder(addresses.start).pages_of(addresses)
    }

    fn pin(&self, addresses: Range<u64>) -> Result<()> {
        self.holder(addresses.start).pin(addresses)
    }

    // The block may have been freed by now.
    fn unpin(&self, addresses: Range<u64>) -> Result<()> {
        let is_on_host = self.host.segment_of(addresses.start).is_some();
        if is_on_host { self.host.unpin(addresses) } else { self.inner.unpin(addresses) }
    }

    fn owns(&self, address: u64) -> bool {
        self.is_spilled(address) || self.inner.owns(address)
    }

    fn segment_of(&self, address: u64) -> Option<Range<u64>> {
        self.inner.segment_of(address).or_else(|| self.host.segment_of(address))
    }

    fn retire_stream(&self, stream: Stream) -> Result<()> {
        self.inner.retire_stream(stream).and(self.host.retire_stream(stream))
    }

    fn check_stream(&self, stream: Stream) -> Result<()> {
        self.inner.check_stream(stream).and(self.host.check_stream(stream))
    }

    fn enable_peer_access(&self, peer: usize) -> Result<()> {
        self.inner.enable_peer_access(peer).and(self.host.enable_peer_access(peer))
    }

    fn reset_peaks(&self) {
        self.inner.reset_peaks();
        let mut spilled = self.spilled.lock();
        spilled.peak_bytes = spilled.bytes;
    }

    fn reset_totals(&self) {
        self.inner.reset_totals();
        self.out_of_memory_errors.store(0, Ordering::Relaxed);
    }

    fn begin_pool(&self, id: PoolId, scope: PoolScope) -> Result<()> {
        self.inner.begin_pool(id, scope)?;
        // What spills in a region is on the host already, and has no need to sleep.
        if !id.is_region() {
            self.scopes.lock().begin(id, ());
        }
        Ok(())
    }

    fn end_pool(&self, id: PoolId) -> Result<()> {
        self.inner.end_pool(id)?;
        _ = self.scopes.lock().end(id);
        Ok(())
    }

    fn release_pool(&self, id: PoolId) -> Result<()> {
        self.inner.release_pool(id)?;
        // A pool's scopes end with its last user.
        if self.inner.pool_users(id) == 0 {
            _ = self.scopes.lock().end_all(id);
        }
        Ok(())
    }

    delegate! {
        to self.inner {
            fn set_memory_fraction(&self, fraction: f64) -> Result<()>;
            fn retain_pool(&self, id: PoolId, memory: PoolMemory) -> Result<()>;
            fn follow_capture(&self, stream: Stream);
            fn pool_users(&self, id: PoolId) -> usize;
            fn outside_captures(&self, work: &mut dyn FnMut());
            fn allocate_at(&self, address: u64, bytes: u64) -> Result<Allocation>;
            fn reconfigure(&self, config: &Config) -> Result<()>;
            fn change_pool_rules(&self, id: PoolId, change: &dyn Fn(&mut PoolRules)) -> Result<()>;
            fn empty_pool(&self, id: PoolId) -> Result<()>;
        }
    }
}

impl<A> fmt::Debug for Spill<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Spill").field("limit_bytes", &self.limit_bytes).finish_non_exhaustive()
    }
}

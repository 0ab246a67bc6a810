//! The interface that training code and the simulator both call.

mod allocation;
mod framework;
mod home_free;
mod observer;
pub(super) mod private_pool;
mod sizes;
mod snapshot;
mod stats;

use std::fmt;

pub use allocation::Allocation;
pub(crate) use allocation::Issuer;
pub use framework::FrameworkAllocator;
pub(crate) use home_free::{Confirmed, Home, HomeFree};
pub(crate) use observer::Observers;
pub use observer::{MemoryAction, MemoryEvent, Observable, Observer};
pub use private_pool::{PoolId, PoolMemory, PoolRules, PoolScope, SegmentSource};
pub use sizes::ALIGNMENT_BYTES;
pub(crate) use sizes::{
    REQUEST_BYTES_MAX, SHARED_SEGMENT_BLOCK_BYTES, SMALL_BYTES_MAX, rounded_bytes, segment_bytes,
};
pub use snapshot::{BlockSnapshot, BlockState, MappedPage, SegmentSnapshot, Snapshot};
pub use stats::{Gauge, SizedGauge, Stats};

use crate::allocators::error::Result;
use crate::device::Stream;

/// A stream-ordered allocator for one device. Every method may be called from any thread.
///
/// A block belongs to the stream that it was allocated on: it may be used there at once, and freed while
/// that work is still queued. Use on another stream needs [`record_stream`](Self::record_stream).
///
/// A reference, `Box` or `Arc` to an allocator is one too. cudapool's own allocators are also [`Observable`], and
/// [`FrameworkAllocator`]s.
///
/// # Writing one
///
/// It takes its memory from a [`Driver`](crate::Driver), and so runs in the simulator and on a GPU alike. This one
/// has no cache; `examples/own_allocator.rs` has one.
///
/// ```
/// use std::collections::BTreeMap;
/// use std::sync::Mutex;
///
/// use cudapool::*;
///
/// struct Direct {
///     driver: Driver,
///     live: Mutex<BTreeMap<u64, BlockSnapshot>>,
/// }
///
/// impl Allocator for Direct {
///     fn allocate(&self, bytes: u64, stream: Stream) -> Result<Allocation> {
///         if bytes == 0 {
///             return Ok(self.driver.allocation(0));
///         }
///         let address = self.driver.allocate(bytes)?;
///         let block = BlockSnapshot::new(address, bytes, stream, BlockState::Allocated);
///         self.live.lock().unwrap().insert(address, block);
///         Ok(self.driver.allocation(address))
///     }
///
///     fn free(&self, allocation: Allocation) -> Result<()> {
///         let address = self.driver.redeem(allocation)?;
///         if address != 0 {
///             self.live.lock().unwrap().remove(&address).ok_or(Error::UnknownAddress(address))?;
///             self.driver.synchronize()?;
///             self.driver.free(address)?;
///         }
///         Ok(())
///     }
///
///     // Every free waits for all streams, and keeps nothing.
///     fn record_stream(&self, _: u64, _: Stream) -> Result<()> { Ok(()) }
///     fn empty_cache(&self) -> Result<()> { Ok(()) }
///
///     fn stats(&self) -> Stats {
///         let mut stats = Stats::default();
///         stats.reserved_bytes.all.current = self.live.lock().unwrap().values().map(|block| block.bytes).sum();
///         stats
///     }
///
///     fn snapshot(&self) -> Snapshot {
///         let live = self.live.lock().unwrap();
///         Snapshot::new(self.driver.ordinal(), live.values().map(|&block| SegmentSnapshot::new(vec![block])).collect())
///     }
/// }
///
/// let direct = Direct { driver: Driver::new(&SimDevice::new(1 << 30)), live: Mutex::default() };
/// let block = direct.allocate(4096, Stream::LEGACY)?;
/// assert_eq!(direct.snapshot().segments[0].address, block.address());
/// direct.free(block)?;
/// assert_eq!(direct.stats().reserved_bytes.all.current, 0);
/// # Ok::<(), Error>(())
/// ```
#[auto_impl::auto_impl(&, Box, Arc)]
pub trait Allocator: Send + Sync {
    /// Allocates uninitialised memory for use on `stream`. Size 0 gives address 0, which needs no free.
    fn allocate(&self, bytes: u64, stream: Stream) -> Result<Allocation>;

    /// Frees a block behind the work queued so far on its own stream and on those recorded for it.
    fn free(&self, allocation: Allocation) -> Result<()>;

    /// Notes that the block at `address` is used on `stream`, at any time up to its free. It will not be
    /// reused ahead of that work. The stream must be one of this device: a block that is recorded on a peer's
    /// stream is never reused.
    fn record_stream(&self, address: u64, stream: Stream) -> Result<()>;

    /// Gives all idle memory back to the driver, waiting for queued work if need be.
    fn empty_cache(&self) -> Result<()>;

    /// The current figures.
    fn stats(&self) -> Stats;

    /// Every segment and block, by address.
    fn snapshot(&self) -> Snapshot;
}

/// It asks the allocator nothing, so it is safe inside an observer.
impl fmt::Debug for dyn Allocator + '_ {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Allocator").finish_non_exhaustive()
    }
}

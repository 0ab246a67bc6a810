//! What frameworks ask of an allocator.

use std::fmt;
use std::ops::Range;

use super::{Allocation, HomeFree, MappedPage, Observable, PoolId, PoolMemory, PoolRules, PoolScope};
use crate::allocators::config::Config;
use crate::allocators::error::Result;
use crate::device::Stream;

/// What PyTorch and its like ask beyond [`Allocator`](super::Allocator): private pools for graphs, the lives of
/// streams, pinning, peers and limits.
///
/// [`global`](crate::global()) returns one, whose methods need no import. The trait is for calling: it grows with
/// the frameworks, so an allocator of your own should implement only `Allocator`.
#[auto_impl::auto_impl(&, Box, Arc)]
pub trait FrameworkAllocator: Observable {
    /// Frees a block that may also have been used on `stream`.
    ///
    /// The block's own stream may be named even after it has been destroyed.
    fn free_on(&self, allocation: Allocation, stream: Stream) -> Result<()>;

    /// Frees a block as `cuMemFreeAsync` does: every use of it, unless recorded, is ordered before this point of
    /// `stream`. That costs an event, behind which other streams can have the memory with no wait for the device.
    /// A small block among live ones makes do with the stream's next event.
    fn free_ordered(&self, allocation: Allocation, stream: Stream) -> Result<()>;

    /// The same with fewer driver calls, for this crate's front ends. If it returns false, it has done nothing.
    #[doc(hidden)]
    fn free_at_home(&self, _free: HomeFree<'_>) -> bool {
        false
    }

    /// Frees a block from a stream callback, where neither a driver call nor a wait is allowed. The free
    /// takes effect during a later call.
    fn free_from_callback(&self, allocation: Allocation) -> Result<()>;

    /// Promises that `stream` is captured only inside a scope of [`begin_pool`](Self::begin_pool), and is
    /// [retired](Self::retire_stream) before it is destroyed. Its warm allocations then make no driver call.
    ///
    /// Any other stream but the legacy one is *checked*: its handle is used only in calls that name it, and each
    /// allocation asks the driver whether it is capturing and whether it is still the same stream.
    fn trust_stream(&self, stream: Stream) -> Result<()>;

    /// Announces that `stream` is about to be destroyed and gets no more work, so that the next new stream can have
    /// its memory. Its blocks may stay live. It is optional, unless the stream is trusted.
    fn retire_stream(&self, stream: Stream) -> Result<()>;

    /// Withdraws the promise of [`trust_stream`](Self::trust_stream), if there was one.
    fn check_stream(&self, stream: Stream) -> Result<()>;

    /// [`empty_cache`](super::Allocator::empty_cache), but it may stop once no more than `kept_bytes` are held.
    fn shrink_to(&self, _kept_bytes: u64) -> Result<()> {
        self.empty_cache()
    }

    /// The same for a thread of this crate. While it waits for the device, it holds up no other call.
    #[doc(hidden)]
    fn shrink_aside(&self, kept_bytes: u64) -> Result<()> {
        self.shrink_to(kept_bytes)
    }

    /// Tells of a capture that `stream` may be in, and that no scope will cover to its end.
    #[doc(hidden)]
    fn follow_capture(&self, _stream: Stream) {}

    /// Waits for all the device's work, and returns true; or returns false at once if a capture may be under way.
    fn wait_for_device(&self) -> Result<bool>;

    /// Runs `work`, unless a capture may be under way. None can be announced meanwhile. It must not call the allocator.
    fn outside_captures(&self, work: &mut dyn FnMut());

    /// Sets every peak to its current value.
    fn reset_peaks(&self);

    /// Zeroes the running totals and the event counts.
    fn reset_totals(&self);

    /// Limits held memory to a share, from 0 to 1, of the device. Nothing is freed by this call.
    fn set_memory_fraction(&self, fraction: f64) -> Result<()>;

    /// Creates a private pool, or adds a user to it; `memory` counts only on creation.
    ///
    /// A private pool's memory is never moved, shared or given back while it has a user, so its addresses
    /// stay valid for graph replay and for registration with other libraries. The one exception is a pool with a
    /// source of its own that no graph was captured into: it returns idle segments to that source sooner than fail
    /// one of its own requests.
    fn retain_pool(&self, id: PoolId, memory: PoolMemory) -> Result<()>;

    /// Serves the allocations in `scope` from a private pool until [`end_pool`](Self::end_pool). This adds
    /// a user to the pool, creating it if need be. Where scopes overlap, the newest wins.
    fn begin_pool(&self, id: PoolId, scope: PoolScope) -> Result<()>;

    /// Closes the calling thread's newest scope of a private pool or, if it has none, the pool's newest. The user
    /// that it added stays.
    fn end_pool(&self, id: PoolId) -> Result<()>;

    /// Removes a user. With none left, the pool's scopes end, and its idle memory can go back to the driver.
    fn release_pool(&self, id: PoolId) -> Result<()>;

    /// The number of users of a private pool; 0 if there is no such pool.
    fn pool_users(&self, id: PoolId) -> usize;

    /// Takes the idle memory of a private pool at `address`, for the stream that last had it. This brings the
    /// books up to date after a graph replay, which fills blocks without allocating them.
    fn allocate_at(&self, address: u64, bytes: u64) -> Result<Allocation>;

    /// Keeps the physical memory behind part of a live block at these addresses, even after its free, until
    /// a matching [`unpin`](Self::unpin). For ranges registered with NCCL, RDMA or another process.
    fn pin(&self, addresses: Range<u64>) -> Result<()>;

    /// Undoes one [`pin`](Self::pin) of the same range.
    fn unpin(&self, addresses: Range<u64>) -> Result<()>;

    /// Lets device `peer` reach all present and future pages. Plain segments follow the peer's context
    /// instead (`cuCtxEnablePeerAccess`), which stays the caller's job.
    fn enable_peer_access(&self, peer: usize) -> Result<()>;

    /// The size, after rounding, of the live allocation that starts at `address`.
    fn block_bytes(&self, address: u64) -> Option<u64>;

    /// The [segment](super::SegmentSnapshot) that holds `address`.
    fn segment_of(&self, address: u64) -> Option<Range<u64>>;

    /// Applies other settings to the allocations from now on. What is held stays where it is.
    fn reconfigure(&self, config: &Config) -> Result<()>;

    /// Whether `address` lies in this allocator's memory. It never waits for another thread's driver call.
    fn owns(&self, address: u64) -> bool;

    /// [`record_stream`](super::Allocator::record_stream) for a stream of device `peer`, which must exist until the free.
    fn record_peer_stream(&self, address: u64, peer: usize, stream: Stream) -> Result<()>;

    /// [`record_stream`](super::Allocator::record_stream) for every stream of the device. The block's free stays pending
    /// until the allocator next waits for the device.
    fn record_any_stream(&self, address: u64) -> Result<()>;

    /// Changes the rules of a private pool that has a user.
    fn change_pool_rules(&self, id: PoolId, change: &dyn Fn(&mut PoolRules)) -> Result<()>;

    /// Gives back the idle memory of one private pool, and of no other. Nothing that a graph may still use goes.
    fn empty_pool(&self, id: PoolId) -> Result<()>;

    /// The pages behind part of a live block, by address; none if it lies in a plain segment.
    fn pages_of(&self, addresses: Range<u64>) -> Vec<MappedPage>;
}

/// It asks the allocator nothing, so it is safe inside an observer.
impl fmt::Debug for dyn FrameworkAllocator + '_ {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Allocator").finish_non_exhaustive()
    }
}

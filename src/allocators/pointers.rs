//! A pointer to an allocator is an allocator.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use super::config::Config;
use super::error::Result;
use super::interface::{
    Allocation, Allocator, MappedPage, Observer, PoolId, PoolMemory, PoolRules, PoolScope, Snapshot, Stats,
};
use crate::device::Stream;

macro_rules! forward_to_pointee {
    ($(fn $method:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {$(
        #[inline]
        fn $method(&self, $($argument: $type),*) $(-> $result)? {
            A::$method(self, $($argument),*)
        }
    )*};
}

macro_rules! implement_for {
    ($($pointer:ty),*) => {$(
        #[deny(clippy::missing_trait_methods)]
        impl<A: Allocator + ?Sized> Allocator for $pointer {
            forward_to_pointee! {
                fn allocate(bytes: u64, stream: Stream) -> Result<Allocation>;
                fn free(allocation: Allocation) -> Result<()>;
                fn free_on(allocation: Allocation, stream: Stream) -> Result<()>;
                fn free_from_callback(allocation: Allocation) -> Result<()>;
                fn record_stream(address: u64, stream: Stream) -> Result<()>;
                fn retire_stream(stream: Stream) -> Result<()>;
                fn check_stream(stream: Stream) -> Result<()>;
                fn empty_cache() -> Result<()>;
                fn stats() -> Stats;
                fn reset_peaks();
                fn reset_totals();
                fn snapshot() -> Snapshot;
                fn set_memory_fraction(fraction: f64) -> Result<()>;
                fn retain_pool(id: PoolId, memory: PoolMemory) -> Result<()>;
                fn begin_pool(id: PoolId, scope: PoolScope) -> Result<()>;
                fn end_pool(id: PoolId) -> Result<()>;
                fn release_pool(id: PoolId) -> Result<()>;
                fn pool_users(id: PoolId) -> usize;
                fn allocate_at(address: u64, bytes: u64) -> Result<Allocation>;
                fn pin(addresses: Range<u64>) -> Result<()>;
                fn unpin(addresses: Range<u64>) -> Result<()>;
                fn enable_peer_access(peer: usize) -> Result<()>;
                fn block_bytes(address: u64) -> Option<u64>;
                fn segment_of(address: u64) -> Option<Range<u64>>;
                fn set_observer(observer: Option<Arc<dyn Observer>>) -> Result<()>;
                fn add_observer(observer: Arc<dyn Observer>) -> Result<()>;
                fn remove_observer(observer: &Arc<dyn Observer>) -> Result<()>;
                fn reconfigure(config: &Config) -> Result<()>;
                fn owns(address: u64) -> bool;
                fn record_peer_stream(address: u64, peer: usize, stream: Stream) -> Result<()>;
                fn change_pool_rules(id: PoolId, change: &dyn Fn(&mut PoolRules)) -> Result<()>;
                fn empty_pool(id: PoolId) -> Result<()>;
                fn pages_of(addresses: Range<u64>) -> Vec<MappedPage>;
                fn expect_capture(stream: Stream);
            }
        }
    )*};
}
implement_for!(&A, Box<A>, Arc<A>);

/// It asks the allocator nothing, so it is safe inside an observer.
impl fmt::Debug for dyn Allocator + '_ {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Allocator").finish_non_exhaustive()
    }
}

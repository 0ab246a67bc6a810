//! A pointer to an allocator is an allocator.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use super::config::Config;
use super::error::Result;
use super::forward::forward_allocator;
use super::interface::{
    Allocation, Allocator, MappedPage, Observer, PoolId, PoolMemory, PoolRules, PoolScope, Snapshot, Stats,
};
use crate::device::Stream;

macro_rules! implement_for {
    ($($pointer:ty),*) => {$(
        #[deny(clippy::missing_trait_methods)]
        impl<A: Allocator + ?Sized> Allocator for $pointer {
            forward_allocator! { |it| **it;
                allocate, free, free_on, free_from_callback, record_stream, retire_stream, check_stream,
                empty_cache, stats, reset_peaks, reset_totals, snapshot, set_memory_fraction, retain_pool,
                begin_pool, end_pool, release_pool, pool_users, allocate_at, pin, unpin, enable_peer_access,
                block_bytes, segment_of, set_observer, add_observer, remove_observer, reconfigure, owns,
                record_peer_stream, change_pool_rules, empty_pool, pages_of, expect_capture,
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

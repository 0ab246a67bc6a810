//! For types that wrap another. Put `#[deny(clippy::missing_trait_methods)]` on the `impl`, so that no method is
//! left to its default.

/// Implements methods by calling the same on what the closure picks from `self`.
macro_rules! forward {
    (|$this:ident| $inner:expr; $(fn $method:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {$(
        #[inline]
        fn $method(&self, $($argument: $type),*) $(-> $result)? {
            let $this = self;
            $inner.$method($($argument),*)
        }
    )*};
}

/// [`forward`] for methods of `Allocator`, by their names alone. The caller imports their types.
macro_rules! forward_allocator {
    (|$this:ident| $inner:expr; $($method:ident),* $(,)?) => {$(
        $crate::allocators::forward::forward_by_name!($method, |$this| $inner);
    )*};
}

/// Makes `forward_by_name`, with one rule for each signature. `$d` is a dollar sign, for that macro's own variables.
macro_rules! signatures {
    ($d:tt $(fn $method:ident $arguments:tt $(-> $result:ty)?;)*) => {
        macro_rules! forward_by_name {$(
            ($method, |$d this:ident| $d inner:expr) => {
                $crate::allocators::forward::forward!(|$d this| $d inner; fn $method $arguments $(-> $result)?;);
            };
        )*}
    };
}

signatures! { $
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

pub(crate) use {forward, forward_allocator, forward_by_name};

//! Every public item of release 0.1.0 (commit b432727), with its type, fields, variants and traits. A change
//! that stops this from compiling breaks somebody's program, so do not edit it to match.
#![allow(dead_code)]

use std::ffi::c_void;
use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::ops::{Deref, Range};
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::Path;
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use cudapool::{
    Allocation, Allocator, BlockSnapshot, BlockState, Config, ConfigBuilder, DeviceError, Error, FaultKind,
    Gauge, LeakGroup, LeakReport, MemoryAction, MemoryEvent, MemoryFault, Observer, OutOfMemory, PassThrough,
    Pool, PoolBuffer, PoolId, PoolMemory, PoolScope, Pooled, PooledStream, Recorder, Result, Scope,
    ScopeReport, SegmentSnapshot, SegmentSource, SimCounters, SimDevice, SizedGauge, Snapshot, Stats, Stream,
    TagGuard, check_memory, global, recorder, release_dropped_streams, tag,
};
use cudarc::driver::{
    CudaSlice, CudaStream, CudaViewMut, DevicePtr, DevicePtrMut, DeviceSlice, DriverError, LaunchArgs,
    PushKernelArg,
};

trait Plain: Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Debug {}
impl<T: Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Debug> Plain for T {}

macro_rules! implement {
    ($($($type:ty),+ => [$($bounds:tt)+];)*) => {$(
        const _: () = {
            fn check<T: $($bounds)+>() {}
            fn uses() { $(check::<$type>();)+ }
        };
    )*};
}

implement! {
    Allocation => [Plain + Eq];
    BlockSnapshot, BlockState, FaultKind, MemoryAction, MemoryEvent => [Plain + Copy + Eq];
    Gauge, SimCounters, SizedGauge => [Plain + Copy + Default + Eq];
    PoolId => [Plain + Copy + Default + Hash + Ord];
    Stream => [Plain + Copy + Hash + Ord];
    SegmentSnapshot, Snapshot => [Plain + Clone + Default + Eq];
    Stats => [Plain + Clone + Default + PartialEq + Display];
    Config => [Plain + Clone + Default + PartialEq + Display + FromStr<Err = Error>];
    ConfigBuilder => [Plain + Clone + Default];
    LeakGroup => [Plain + Clone + Eq];
    LeakReport => [Plain + Clone + Default + Eq + Display];
    MemoryFault, ScopeReport => [Plain + Clone + Eq + Display];
    DeviceError => [Plain + Clone + Eq + std::error::Error];
    OutOfMemory => [Plain + Clone + Default + Eq + std::error::Error];
    Error => [Plain + Clone + PartialEq + std::error::Error + From<DeviceError> + From<OutOfMemory>];
    DriverError => [From<Error>];
    PoolMemory => [Send + Sync + Unpin + Clone + Default];
    PoolScope => [Send + Unpin];
    SimDevice => [Send + Sync + Unpin + Clone + Debug];
    PassThrough, Pool => [Allocator + Unpin + 'static];
    Recorder<'static>, Scope<'static> => [Send + Sync + Unpin];
    TagGuard => [Unpin + UnwindSafe + RefUnwindSafe + Debug];
    Arc<CudaStream> => [Pooled];
    PooledStream<'static> => [Plain + Copy];
    PoolBuffer<f32> => [Plain + Clone + Deref<Target = CudaSlice<f32>>];
    PoolBuffer<f32> => [DeviceSlice<f32> + DevicePtr<f32> + DevicePtrMut<f32>];
    LaunchArgs<'static> => [PushKernelArg<&'static PoolBuffer<f32>> + PushKernelArg<&'static mut PoolBuffer<f32>>];
    Box<dyn Allocator>, Box<dyn Observer>, Box<dyn SegmentSource> => [Send + Sync];
    Box<dyn Pooled> => [Sized];
}

macro_rules! fields {
    ($($type:ty { $($($field:tt),+: $kind:ty;)+ })*) => {$($($(
        const _: fn(&mut $type) -> &mut $kind = |value| &mut value.$field;
    )+)+)*};
}

fields! {
    BlockSnapshot { address, bytes, requested_bytes, stream: u64; state: BlockState; }
    SegmentSnapshot { address, bytes, stream: u64; pool: PoolId; is_small, is_expandable: bool; blocks: Vec<BlockSnapshot>; }
    Snapshot { device: usize; segments: Vec<SegmentSnapshot>; }
    Gauge { current, peak, increased, decreased: u64; }
    SizedGauge { all, small, large: Gauge; }
    Stats {
        allocated_blocks, allocated_bytes, active_blocks, active_bytes, requested_bytes, segments, reserved_bytes,
        inactive_split_blocks, inactive_split_bytes: SizedGauge;
        largest_free_block_bytes, limit_bytes, retries, out_of_memory_errors, host_waits, stream_waits,
        device_allocations, device_frees, page_moves, mappings, address_space_bytes: u64;
    }
    MemoryEvent { action: MemoryAction; address, bytes, stream: u64; }
    MemoryFault { kind: FaultKind; tag: Option<String>; address, block_bytes, changed_bytes: u64; offset_bytes: i64; }
    OutOfMemory {
        device: usize;
        request_bytes, live_bytes, held_bytes, largest_free_block_bytes, limit_bytes, device_free_bytes,
        device_total_bytes: u64;
    }
    SimCounters { held_bytes, peak_held_bytes, memory_calls, syncs, waits, violations: u64; }
    LeakGroup { tag: Option<String>; blocks, bytes: u64; }
    LeakReport { groups: Vec<LeakGroup>; }
    ScopeReport { name: String; start_bytes, peak_bytes, end_bytes, peak_reserved_bytes: u64; left_alive: LeakReport; }
    PoolId { 0, 1: u64; }
}

/// A cast gives each variant's place in its list.
macro_rules! numbered {
    ($($type:ident: $($variant:ident),+;)*) => {$(
        const _: () = {
            let mut place = 0;
            $(assert!($type::$variant as u8 == place); place += 1;)+
            let _ = place;
        };
    )*};
}

numbered! {
    BlockState: Allocated, PendingFree, Free;
    FaultKind: Underrun, Overrun, WriteAfterFree;
    MemoryAction: Alloc, FreeRequested, FreeCompleted, SegmentAlloc, SegmentFree, SegmentMap, SegmentUnmap, OutOfMemory;
}

macro_rules! typed {
    ($($($item:expr),+ => $type:ty;)*) => {$($(const _: $type = $item;)+)*};
}

type Builder<T> = fn(ConfigBuilder, T) -> ConfigBuilder;
type View<'a, T = f32> = CudaViewMut<'a, T>;

typed! {
    PoolId::GENERAL, PoolId(0, 1) => PoolId;
    PoolId::for_capture => fn(u64) -> PoolId;
    Stream::LEGACY, Stream::PER_THREAD => Stream;
    Stream::from_raw => unsafe fn(*mut c_void) -> Stream;
    Stream::as_raw => fn(Stream) -> *mut c_void;
    Allocation::address => fn(&Allocation) -> u64;
    Allocation::from_address => unsafe fn(u64) -> Allocation;
    Stats::fragmentation, Stats::peak_fragmentation => fn(&Stats) -> f64;

    PoolMemory::Default, PoolMemory::Segments => PoolMemory;
    PoolMemory::Custom => fn(Arc<dyn SegmentSource>) -> PoolMemory;
    PoolScope::CurrentThread => PoolScope;
    PoolScope::Capture => fn(Stream) -> PoolScope;
    PoolScope::Filter => fn(Box<dyn Fn(Stream) -> bool + Send>) -> PoolScope;

    DeviceError::OutOfMemory, DeviceError::Call { call: "cuInit", code: 1u32 } => DeviceError;
    DeviceError::Unavailable => fn(Box<str>) -> DeviceError;
    Error::OutOfMemory => fn(Box<OutOfMemory>) -> Error;
    Error::UnknownAddress => fn(u64) -> Error;
    Error::UnknownPool => fn(PoolId) -> Error;
    Error::InvalidArgument, Error::Config => fn(String) -> Error;
    Error::Unsupported => fn(&'static str) -> Error;
    Error::Device => fn(DeviceError) -> Error;
    |result| result => fn(Result<(), u8>) -> std::result::Result<(), u8>;
    |result| result => fn(Result<()>) -> std::result::Result<(), Error>;

    Config::builder => fn() -> ConfigBuilder;
    Config::from_env => fn() -> Result<Config>;
    Config::no_caching => fn(&Config) -> bool;
    ConfigBuilder::build => fn(ConfigBuilder) -> Result<Config>;
    ConfigBuilder::expandable_segments, ConfigBuilder::move_pages, ConfigBuilder::cross_stream_waits,
    ConfigBuilder::check_streams, ConfigBuilder::record, ConfigBuilder::report_leaks, ConfigBuilder::debug => Builder<bool>;
    ConfigBuilder::max_split_size_mb, ConfigBuilder::max_non_split_rounding_mb, ConfigBuilder::large_segment_size_mb,
    ConfigBuilder::memory_limit_mb, ConfigBuilder::record_max_entries => Builder<u64>;
    ConfigBuilder::garbage_collection_threshold, ConfigBuilder::per_process_memory_fraction => Builder<f64>;
    ConfigBuilder::roundup_power2_divisions => Builder<u32>;
    ConfigBuilder::max_waste => Builder<Option<f64>>;

    Pool::cuda => fn(usize, Config) -> Result<Pool>;
    Pool::simulated => fn(&SimDevice, Config) -> Result<Pool>;
    PassThrough::cuda => fn(usize, Config) -> Result<PassThrough>;
    PassThrough::simulated => fn(&SimDevice, Config) -> Result<PassThrough>;
    SimDevice::new => fn(u64) -> SimDevice;
    SimDevice::create_stream => fn(&SimDevice) -> Stream;
    SimDevice::read => fn(&SimDevice, u64, &mut [u8]) -> Result<(), DeviceError>;
    SimDevice::write => fn(&SimDevice, u64, &[u8]) -> Result<(), DeviceError>;
    SimDevice::fill => fn(&SimDevice, u64, u64, u8) -> Result<(), DeviceError>;
    SimDevice::counters => fn(&SimDevice) -> SimCounters;

    global => fn(usize) -> Result<&'static dyn Allocator>;
    recorder => fn(usize) -> Result<&'static Recorder<'static>>;
    check_memory => fn(usize) -> Result<Vec<MemoryFault>>;
    release_dropped_streams => fn() -> Result<()>;
    tag => fn(&'static str) -> TagGuard;
    tag => fn(String) -> TagGuard;
    LeakReport::blocks, LeakReport::bytes => fn(&LeakReport) -> u64;

    PoolBuffer::try_clone => fn(&PoolBuffer<f32>) -> Result<PoolBuffer<f32>>;
    PoolBuffer::record_stream => fn(&PoolBuffer<f32>, &Arc<CudaStream>) -> Result<()>;
    PoolBuffer::as_view_mut => fn(&mut PoolBuffer<f32>) -> View;
    PoolBuffer::slice_mut => fn(&mut PoolBuffer<f32>, Range<usize>) -> View;
    PoolBuffer::try_slice_mut => fn(&mut PoolBuffer<f32>, Range<usize>) -> Option<View>;
    PoolBuffer::split_at_mut => fn(&mut PoolBuffer<f32>, usize) -> (View, View);
    PoolBuffer::try_split_at_mut => fn(&mut PoolBuffer<f32>, usize) -> Option<(View, View)>;
    PoolBuffer::transmute_mut::<u8> => unsafe fn(&mut PoolBuffer<f32>, usize) -> Option<View<u8>>;
}

fn with_lifetimes<'a>(allocator: &'a dyn Allocator, stream: &'a Arc<CudaStream>) {
    let _: Recorder<'a> = Recorder::new(allocator);
    let _: fn(&Recorder<'a>, usize) -> Result<()> = Recorder::start;
    let _: [fn(&Recorder<'a>); 2] = [Recorder::stop, Recorder::clear_history];
    let _: fn(&Recorder<'a>) -> bool = Recorder::is_recording;
    let _: for<'r> fn(&'r Recorder<'a>, &str) -> Result<Scope<'r>> = Recorder::scope;
    let _: fn(&Recorder<'a>) -> LeakReport = Recorder::leaks;
    let _: fn(&Recorder<'a>, &'a Path) -> std::io::Result<()> = Recorder::write_snapshot;
    let _: fn(Scope<'a>) -> ScopeReport = Scope::finish;

    type Buffer = Result<PoolBuffer<f32>>;
    let _: PooledStream<'a> = Pooled::pooled(stream);
    let _: unsafe fn(PooledStream<'a>, usize) -> Buffer = PooledStream::alloc::<f32>;
    let _: fn(PooledStream<'a>, usize) -> Buffer = PooledStream::alloc_zeros::<f32>;
    let _: fn(PooledStream<'a>, &[f32]) -> Buffer = PooledStream::clone_htod::<f32, [f32]>;
    let _: fn(PooledStream<'a>, &CudaSlice<f32>) -> Buffer = PooledStream::clone_dtod::<f32, CudaSlice<f32>>;
}

/// The traits can be implemented with these methods and no others.
struct Own(Pool);
struct Least(Pool);

macro_rules! forward {
    ($(fn $method:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {$(
        fn $method(&self, $($argument: $type),*) $(-> $result)? {
            self.0.$method($($argument),*)
        }
    )*};
}

macro_rules! required {
    () => {
        forward! {
            fn allocate(bytes: u64, stream: Stream) -> Result<Allocation>;
            fn free(allocation: Allocation) -> Result<()>;
            fn record_stream(address: u64, stream: Stream) -> Result<()>;
            fn empty_cache() -> Result<()>;
            fn stats() -> Stats;
            fn reset_peaks();
            fn reset_totals();
            fn snapshot() -> Snapshot;
        }
    };
}

impl Allocator for Least {
    required!();
}

impl Allocator for Own {
    required!();
    forward! {
        fn free_on(allocation: Allocation, stream: Stream) -> Result<()>;
        fn free_from_callback(allocation: Allocation) -> Result<()>;
        fn retire_stream(stream: Stream) -> Result<()>;
        fn check_stream(stream: Stream) -> Result<()>;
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
    }
}

impl Pooled for Own {
    fn pooled(&self) -> PooledStream<'_> {
        unimplemented!()
    }
}

impl SegmentSource for Least {
    fn allocate(&self, _: u64, _: Stream) -> Option<u64> {
        None
    }

    fn free(&self, _: u64, _: u64) {}
}

struct Counter(AtomicU64);

impl Observer for Counter {
    fn observe(&self, event: MemoryEvent) {
        self.0.fetch_add((event.action == MemoryAction::Alloc).into(), Ordering::Relaxed);
    }
}

cudapool::interpose!();

/// An allocator of that time has one slot for an observer, and a recorder must still work with it.
fn main() -> Result<()> {
    let own = Own(Pool::simulated(&SimDevice::new(1 << 30), "max_waste:0.02,move_pages:True".parse()?)?);
    let recorder = Recorder::new(&own);
    let scope = recorder.scope("step")?;
    let block = own.allocate(1000, Stream::LEGACY)?;
    // SAFETY: the block's first handle is not used again.
    own.free(unsafe { Allocation::from_address(block.address()) })?;
    assert_eq!(scope.finish().peak_bytes, 1000);

    let counter = Arc::new(Counter(AtomicU64::new(0)));
    own.set_observer(Some(counter.clone()))?;
    own.free(own.allocate(1, Stream::LEGACY)?)?;
    assert_eq!(counter.0.load(Ordering::Relaxed), 1);
    Ok(())
}

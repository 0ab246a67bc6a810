//! Pinned host memory in the guise of a device, so that an ordinary pool can cut it into blocks.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use parking_lot::Mutex;

use crate::device::{
    Device, DeviceError, DeviceResult, EventHandle, HostAccess, MemoryInfo, PageHandle, Stream,
};

/// More than any host has. Only the driver knows how much may be pinned.
const TOTAL_BYTES: u64 = 1 << 50;
/// The answer to all that this device does not do.
const REFUSED: DeviceError = DeviceError::Call { call: "cuMemHostAlloc", code: 800 };

/// The time that one kind of driver call took.
#[derive(Clone, Copy, Debug, Default)]
pub struct CallTimes {
    /// How many there were.
    pub calls: u64,
    /// Their sum.
    pub total_micros: u64,
    /// The quickest.
    pub least_micros: u64,
    /// The slowest.
    pub most_micros: u64,
}

/// It has plain segments only, and no work: a block is freed into its pool only once its copies have finished.
pub struct PinnedMemory {
    pub gpu: Arc<dyn HostAccess>,
    /// While it is false, a request that misses the cache fails, which is how the pool's owner hears of a miss.
    pub may_grow: AtomicBool,
    /// Of allocating, and of freeing.
    pub times: Mutex<[CallTimes; 2]>,
}

impl PinnedMemory {
    fn timed<T>(&self, kind: usize, call: impl FnOnce() -> DeviceResult<T>) -> DeviceResult<T> {
        let start = Instant::now();
        let result = call()?;
        let (micros, times) = (start.elapsed().as_micros() as u64, &mut self.times.lock()[kind]);
        times.least_micros = if times.calls == 0 { micros } else { times.least_micros.min(micros) };
        times.most_micros = times.most_micros.max(micros);
        times.total_micros += micros;
        times.calls += 1;
        Ok(result)
    }
}

/// Implements methods that ignore their arguments.
macro_rules! answer {
    ($(fn $method:ident($($type:ty),*) -> $result:ty = $value:expr;)*) => {$(
        fn $method(&self, $(_: $type),*) -> $result {
            $value
        }
    )*};
}

impl Device for PinnedMemory {
    fn allocate(&self, bytes: u64) -> DeviceResult<u64> {
        if !self.may_grow.load(Ordering::Relaxed) {
            return Err(REFUSED);
        }
        self.timed(0, || self.gpu.allocate_pinned(bytes))
    }

    fn free(&self, address: u64) -> DeviceResult<()> {
        self.timed(1, || self.gpu.free_pinned(address))
    }

    answer! {
        fn ordinal() -> usize = 0;
        fn granularity_bytes() -> Option<u64> = None;
        fn has_context_events() -> bool = false;
        fn memory_info() -> DeviceResult<MemoryInfo> = Ok(MemoryInfo { free_bytes: TOTAL_BYTES, total_bytes: TOTAL_BYTES });
        fn peer(usize) -> DeviceResult<Arc<dyn Device>> = Err(REFUSED);
        fn reserve(u64) -> DeviceResult<u64> = Err(REFUSED);
        fn unreserve(u64, u64) -> DeviceResult<()> = Err(REFUSED);
        fn create_page(u64) -> DeviceResult<PageHandle> = Err(REFUSED);
        fn release_page(PageHandle) -> DeviceResult<()> = Err(REFUSED);
        fn map(u64, u64, PageHandle) -> DeviceResult<()> = Err(REFUSED);
        fn unmap(u64, u64) -> DeviceResult<()> = Err(REFUSED);
        fn grant_access(u64, u64, usize) -> DeviceResult<()> = Err(REFUSED);
        fn create_event() -> DeviceResult<EventHandle> = Ok(EventHandle(0));
        fn destroy_event(EventHandle) -> DeviceResult<()> = Ok(());
        fn record_event(EventHandle, Stream) -> DeviceResult<()> = Ok(());
        fn record_context_event(EventHandle) -> DeviceResult<()> = Ok(());
        fn event_finished(EventHandle) -> DeviceResult<bool> = Ok(true);
        fn stream_wait_event(Stream, EventHandle) -> DeviceResult<()> = Ok(());
        fn synchronize_event(EventHandle) -> DeviceResult<()> = Ok(());
        fn synchronize() -> DeviceResult<()> = Ok(());
        fn capture_id(Stream) -> DeviceResult<Option<u64>> = Ok(None);
        fn stream_id(Stream) -> DeviceResult<u64> = Ok(0);
    }
}

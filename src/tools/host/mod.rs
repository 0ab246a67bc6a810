//! A pool of pinned host memory, for copies to and from any device.

mod books;

use std::sync::{Arc, Weak};
use std::time::Instant;

use books::Books;
use parking_lot::Mutex;

use crate::allocators::error::{Error, Result};
use crate::allocators::interface::{ALIGNMENT_BYTES, PoolId, REQUEST_BYTES_MAX, SMALL_BYTES_MAX, Stats};
use crate::allocators::order::Order;
use crate::device::{DeviceError, DeviceResult, HostAccess, Stream};
use crate::support::thread::ExitHook;
use crate::support::units::MIB;

/// Sizes are rounded up by at most 1/32, so that buffers of nearly one size share blocks.
const SIZES_PER_DOUBLING: u64 = 32;
/// Small blocks share segments of this size. A large one gets a segment of its own.
const SMALL_SEGMENT_BYTES: u64 = 2 * MIB;
/// A miss gives idle memory back if the pool would otherwise hold this share more than its blocks ever came to.
/// With the rounding, that is under 5%.
const SLACK_DIVISOR: u64 = 64;
/// Pinning is slow, so a program whose sizes keep changing gives back at most this many times its peak, and is then
/// left its cache.
const REPINS_MAX: u64 = 4;

/// Runs its argument unless a device's allocator knows of a capture.
pub type CaptureGuard = Box<dyn Fn(&mut dyn FnMut()) + Send + Sync>;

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

/// Pinned host memory. Every method may be called from any thread.
pub struct HostPool {
    gpu: Arc<dyn HostAccess>,
    /// Never held while memory is pinned or given back, or while the host waits.
    books: Arc<Mutex<Books>>,
    /// Held for all of those, and taken before `books`.
    growth: Mutex<Growth>,
    /// Of pinning, and of giving back.
    times: Mutex<[CallTimes; 2]>,
    outside_captures: CaptureGuard,
}

#[derive(Default)]
struct Growth {
    /// Giving pinned memory back waits for the device, which would spoil them.
    open_captures: usize,
    /// The most that the blocks came to at a miss, since the cache was emptied.
    peak_bytes: u64,
    /// Given back in that time by misses that set no new peak.
    returned_bytes: u64,
}

impl ExitHook for Mutex<Books> {
    fn thread_exits(&self) {
        self.lock().order.retire(Stream::PER_THREAD);
    }
}

impl HostPool {
    /// A pool that pins through this device's context.
    pub fn new(gpu: Arc<dyn HostAccess>) -> Self {
        Self::guarded(gpu, Box::new(|work| work()))
    }

    /// The same, beside allocators that may know of captures.
    pub fn guarded(gpu: Arc<dyn HostAccess>, outside_captures: CaptureGuard) -> Self {
        let books = Arc::new_cyclic(|this: &Weak<Mutex<Books>>| {
            Books::new(Order::new(gpu.clone(), Some(this.clone()))).into()
        });
        Self { gpu, books, growth: Mutex::default(), times: Mutex::default(), outside_captures }
    }

    /// The address of uninitialised memory that no work uses; 0 for size 0.
    #[inline]
    pub fn allocate(&self, bytes: u64) -> Result<u64> {
        match bytes {
            0 => return Ok(0),
            1..=REQUEST_BYTES_MAX => {}
            _ => return Err(Error::HostOutOfMemory(bytes)),
        }
        let block_bytes = bytes.next_multiple_of(((1 << bytes.ilog2()) / SIZES_PER_DOUBLING).max(1));
        let cached = self.books.lock().take(block_bytes);
        cached.map_or_else(|| self.miss(block_bytes), Ok).map_err(|error| match error {
            DeviceError::OutOfMemory => Error::HostOutOfMemory(bytes),
            error => error.into(),
        })
    }

    /// Frees a block behind the work queued so far on the streams recorded for it.
    #[inline]
    pub fn free(&self, address: u64) -> Result<()> {
        if address == 0 { Ok(()) } else { self.books.lock().free(address, None) }
    }

    /// [`record_stream`](Self::record_stream) and [`free`](Self::free) in one call, which can fence the stream at once.
    pub fn free_on(&self, address: u64, ordinal: usize, stream: Stream) -> Result<()> {
        let mut books = self.books.lock();
        let named = books.record(address, ordinal, stream, None)?;
        books.free(address, named)
    }

    /// Notes that the block at `address` is used on a stream of device `ordinal`. If the stream is capturing, the
    /// block is kept after its free until [`release_graph`](Self::release_graph) or, with no `graph`, until the
    /// captured graph is destroyed.
    pub fn record_stream(
        &self,
        address: u64,
        ordinal: usize,
        stream: Stream,
        graph: Option<PoolId>,
    ) -> Result<()> {
        self.books.lock().record(address, ordinal, stream, graph).map(drop)
    }

    /// Says whether a stream will be [retired](Self::retire_stream) before it is destroyed. If so, a free can fence it.
    pub fn set_trusted(&self, stream: Stream, is_trusted: bool) {
        let order = &mut self.books.lock().order;
        _ = if is_trusted { order.trust(stream) } else { order.distrust(stream) };
    }

    /// The stream gets no more work, and is about to be destroyed.
    pub fn retire_stream(&self, stream: Stream) {
        self.books.lock().order.retire(stream);
    }

    /// No memory goes back to the driver until the matching [`end_capture`](Self::end_capture).
    pub fn begin_capture(&self) {
        self.growth.lock().open_captures += 1;
    }

    /// Undoes one [`begin_capture`](Self::begin_capture).
    pub fn end_capture(&self) {
        let mut growth = self.growth.lock();
        growth.open_captures = growth.open_captures.saturating_sub(1);
    }

    /// The graph has been destroyed. Its freed blocks become idle when the cache is next emptied.
    pub fn release_graph(&self, graph: PoolId) {
        self.books.lock().release_graph(graph);
    }

    /// Gives all idle memory back, waiting for copies if need be. It does nothing during a capture.
    pub fn empty_cache(&self) -> Result<()> {
        let mut growth = self.growth.lock();
        Ok(self.unless_capturing(&mut growth, |growth| {
            *growth = Growth::default();
            self.books.lock().release_blocks_that_outlived_captures();
            self.wait_for_freed_blocks().and_then(|()| self.give_back())
        })?)
    }

    /// A freed block counts as allocated until its copies have finished, and requested sizes are the rounded ones.
    pub fn stats(&self) -> Stats {
        let mut books = self.books.lock();
        books.complete_finished_frees();
        books.figures()
    }

    /// What pinning took, and what giving back did.
    pub fn call_times(&self) -> [CallTimes; 2] {
        *self.times.lock()
    }

    /// Sets every peak to its current value.
    pub fn reset_peaks(&self) {
        let mut books = self.books.lock();
        books.tally.reset_peaks();
        books.reset(Stats::reset_peaks);
        self.times.lock().iter_mut().for_each(|times| (times.least_micros, times.most_micros) = (0, 0));
    }

    /// Zeroes the running totals.
    pub fn reset_totals(&self) {
        let mut books = self.books.lock();
        books.tally.reset_totals();
        books.reset(Stats::reset_totals);
        self.times.lock().iter_mut().for_each(|times| (times.calls, times.total_micros) = (0, 0));
    }

    #[cold]
    fn miss(&self, bytes: u64) -> DeviceResult<u64> {
        let mut growth = self.growth.lock();
        self.books.lock().release_destroyed_graphs();
        // Frees that wait for streams which have gone must not make the pool grow for ever.
        if self.books.lock().order.has_stranded_frees() {
            self.unless_capturing(&mut growth, |_| self.wait_for_freed_blocks())?;
        }
        if let Some(address) = self.books.lock().take(bytes) {
            return Ok(address);
        }
        if bytes > SMALL_BYTES_MAX {
            self.trim(&mut growth, bytes);
        }
        let outcome = match self.grow(bytes) {
            Err(DeviceError::OutOfMemory) => {
                self.unless_capturing(&mut growth, |_| self.wait_for_freed_blocks())?;
                let cached = self.books.lock().take(bytes);
                cached.map_or_else(
                    || {
                        self.unless_capturing(&mut growth, |_| self.give_back())
                            .and_then(|()| self.grow(bytes))
                    },
                    Ok,
                )
            }
            outcome => outcome,
        };
        let mut books = self.books.lock();
        books.stats.out_of_memory_errors += u64::from(outcome == Err(DeviceError::OutOfMemory));
        growth.peak_bytes = growth.peak_bytes.max(books.figures().allocated_bytes.large.current);
        outcome
    }

    /// Pins a segment, and takes a block of it.
    fn grow(&self, bytes: u64) -> DeviceResult<u64> {
        let is_small = bytes <= SMALL_BYTES_MAX;
        let segment_bytes =
            if is_small { SMALL_SEGMENT_BYTES } else { bytes.next_multiple_of(ALIGNMENT_BYTES) };
        let address = self.timed(0, || self.gpu.allocate_pinned(segment_bytes))?;
        let mut books = self.books.lock();
        books.add_segment(address..address + segment_bytes, is_small);
        books.stats.device_allocations += 1;
        Ok(books.take(bytes).expect("the new segment has room"))
    }

    /// Gives idle segments back, which are all too small, if growing by `bytes` beside them would hold too much.
    fn trim(&self, growth: &mut Growth, bytes: u64) {
        let stats = self.books.lock().figures();
        let needed_bytes = stats.allocated_bytes.large.current + bytes;
        let is_new_peak = needed_bytes > growth.peak_bytes;
        let (peak_bytes, held_bytes) =
            (growth.peak_bytes.max(needed_bytes), stats.reserved_bytes.large.current);
        let is_over = held_bytes + bytes > peak_bytes + peak_bytes / SLACK_DIVISOR;
        if is_over && (is_new_peak || growth.returned_bytes / REPINS_MAX < peak_bytes) {
            // What the driver will not take back stays in the pool.
            _ = self.unless_capturing(growth, |_| self.give_back());
            if !is_new_peak {
                growth.returned_bytes += held_bytes - self.books.lock().stats.reserved_bytes.large.current;
            }
        }
    }

    /// Runs calls that concern a whole context, unless that could spoil a capture.
    fn unless_capturing(
        &self,
        growth: &mut Growth,
        mut calls: impl FnMut(&mut Growth) -> DeviceResult<()>,
    ) -> DeviceResult<()> {
        let mut outcome = Ok(());
        if growth.open_captures == 0 && !{ self.books.lock().order.may_capture_anywhere() } {
            (self.outside_captures)(&mut || outcome = calls(growth));
        }
        outcome
    }

    fn wait_for_freed_blocks(&self) -> DeviceResult<()> {
        let mut books = self.books.lock();
        books.release_destroyed_graphs();
        books.complete_finished_frees();
        if books.order.has_pending() {
            let wait = books.order.wait_for_all(true);
            drop(books);
            wait.make()?;
            books = self.books.lock();
            books.order.note_wait(wait);
            books.complete_finished_frees();
        }
        Ok(())
    }

    fn give_back(&self) -> DeviceResult<()> {
        let (segments, mut outcome) = (self.books.lock().take_idle_segments(), Ok(()));
        for (addresses, is_small) in segments {
            match self.timed(1, || self.gpu.free_pinned(addresses.start)) {
                Ok(()) => self.books.lock().stats.device_frees += 1,
                Err(error) => {
                    self.books.lock().add_segment(addresses, is_small);
                    outcome = Err(error);
                }
            }
        }
        outcome
    }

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

impl Drop for HostPool {
    /// Gives back everything, live blocks included. It leaks instead if the devices cannot be waited for.
    fn drop(&mut self) {
        let mut books = self.books.lock();
        if !books.order.may_capture_anywhere()
            && books.order.devices().all(|device| device.synchronize().is_ok())
        {
            books.segment_addresses().for_each(|address| _ = self.gpu.free_pinned(address));
        }
    }
}

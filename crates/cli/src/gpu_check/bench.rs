//! What the checks share: the device, its kernels, and blocks whose contents can be verified.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use cudapool::device::Device;
use cudapool::device::kernels::{Damage, Kernel, Kernels, Runner};
use cudapool::units::{Bytes, GIB, KIB, MIB};
use cudapool::{Allocation, Allocator, FrameworkAllocator, Pool, Stream};
use cudarc::driver::{CudaContext, CudaGraph, CudaStream, sys};

const FREE_BYTES_MIN: u64 = 2 * GIB;

/// A device that is ready for the checks.
pub struct Bench {
    pub(super) context: Arc<CudaContext>,
    kernels: Kernels,
    pub(super) is_quick: bool,
    /// They outlive every pool that a check makes.
    pub(super) streams: [Arc<CudaStream>; 4],
    /// Where every verification adds what it finds.
    damage_address: u64,
}

/// A block that holds the pattern of its seed.
pub struct Marked {
    pub allocation: Allocation,
    pub bytes: u64,
    pub seed: u64,
}

impl Bench {
    /// A quick bench runs fewer rounds and marks only the start of each 2 MiB.
    pub fn open(ordinal: usize, is_quick: bool) -> Result<Self> {
        // First, because cudarc panics where there is no driver.
        let kernels = Kernels::cuda(ordinal)?;
        let free_bytes = kernels.0.device().memory_info()?.free_bytes;
        ensure!(
            free_bytes >= FREE_BYTES_MIN,
            "device {ordinal} has {} free, and the check needs {}",
            Bytes(free_bytes),
            Bytes(FREE_BYTES_MIN)
        );
        let context = CudaContext::new(ordinal)?;
        let streams =
            [context.new_stream()?, context.new_stream()?, context.new_stream()?, context.new_stream()?];
        let damage_address = kernels.0.device().allocate(Damage::BYTES as u64)?;
        let bench = Self { context, kernels, is_quick, streams, damage_address };
        bench.clear_damage()?;
        Ok(bench)
    }

    pub(super) fn runner(&self) -> &dyn Runner {
        &*self.kernels.0
    }

    pub(super) fn device(&self) -> &dyn Device {
        self.runner().device()
    }

    pub(super) fn ordinal(&self) -> usize {
        self.device().ordinal()
    }

    pub(super) fn driver_version(&self) -> Result<i32> {
        let mut version = 0;
        // SAFETY: the output is a local.
        unsafe { sys::cuDriverGetVersion(&mut version) }.result()?;
        Ok(version)
    }

    pub(super) fn rounds(&self, quick: usize, full: usize) -> usize {
        if self.is_quick { quick } else { full }
    }

    pub(super) fn stream(&self, index: usize) -> Stream {
        // SAFETY: the streams outlive every pool that a check makes.
        unsafe { Stream::from_raw(self.streams[index].cu_stream().cast()) }
    }

    pub(super) fn pool(&self, settings: &str) -> Result<Pool> {
        Ok(Pool::cuda(self.ordinal(), settings.parse()?)?)
    }

    /// The pool behind `cuMemAllocAsync`.
    pub(super) fn driver_pool(&self) -> Result<sys::CUmemoryPool> {
        let mut pool = std::ptr::null_mut();
        // SAFETY: the output is a local.
        unsafe { sys::cuDeviceGetDefaultMemPool(&mut pool, self.context.cu_device()) }.result()?;
        Ok(pool)
    }

    pub(super) fn set_release_threshold(&self, mut bytes: u64) -> Result<()> {
        let (pool, attribute) =
            (self.driver_pool()?, sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD);
        // SAFETY: the pool is the driver's, and this attribute has 64 bits.
        Ok(unsafe { sys::cuMemPoolSetAttribute(pool, attribute, (&raw mut bytes).cast()) }.result()?)
    }

    /// Captures what `body` queues on one of the streams, in the strictest mode. The capture ends even if `body` fails.
    pub(super) fn capture<T>(
        &self,
        index: usize,
        body: impl FnOnce() -> Result<T>,
    ) -> Result<(T, CudaGraph)> {
        self.streams[index].begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
        let outcome = body();
        let graph = self.streams[index].end_capture(sys::CUgraphInstantiate_flags(0));
        Ok((outcome?, graph.context("the capture was spoiled")?.context("the capture gave no graph")?))
    }

    /// Holds back whatever is queued on the stream next.
    pub(super) fn delay(&self, stream: Stream, time: Duration) -> Result<()> {
        Ok(self.runner().launch(Kernel::Spin, stream, &[1, time.as_nanos() as u64])?)
    }

    /// Allocates a block and queues the writing of its pattern.
    pub(super) fn mark(
        &self,
        allocator: &dyn FrameworkAllocator,
        bytes: u64,
        stream: Stream,
        seed: u64,
    ) -> Result<Marked> {
        let block = Marked { allocation: allocator.allocate(bytes, stream)?, bytes, seed };
        ensure!(block.allocation.address().is_multiple_of(256), "a block is not aligned to 256 bytes");
        self.write_pattern(&block, stream).map(|()| block)
    }

    pub(super) fn write_pattern(&self, block: &Marked, stream: Stream) -> Result<()> {
        Ok(self
            .windows(block)
            .try_for_each(|window| self.runner().launch(Kernel::FillPattern, stream, &window))?)
    }

    /// Queues a check of the block's pattern, for [`expect_no_damage`](Self::expect_no_damage).
    pub(super) fn verify(&self, block: &Marked, stream: Stream) -> Result<()> {
        for [words, address, seed] in self.windows(block) {
            self.runner().launch(
                Kernel::CheckPattern,
                stream,
                &[words, address, seed, self.damage_address],
            )?;
        }
        Ok(())
    }

    /// Queues a check of the block, and frees it with that check still to run.
    pub(super) fn verify_and_free(
        &self,
        allocator: &dyn FrameworkAllocator,
        block: Marked,
        stream: Stream,
    ) -> Result<()> {
        self.verify(&block, stream)?;
        Ok(allocator.free_on(block.allocation, stream)?)
    }

    /// Waits for the device, and returns the number of wrong words seen since the last call.
    pub(super) fn take_damage(&self) -> Result<u64> {
        let mut record = [0; Damage::BYTES];
        self.device().synchronize()?;
        self.runner().download(self.stream(0), self.damage_address, &mut record)?;
        self.clear_damage()?;
        Ok(Damage::from_bytes(record).elements)
    }

    pub(super) fn expect_no_damage(&self) -> Result<()> {
        let words = self.take_damage()?;
        ensure!(words == 0, "{words} words of live blocks were corrupted");
        Ok(())
    }

    /// For a pool whose blocks have all been freed: its data was intact, and it can give everything back.
    pub(super) fn expect_clean(&self, pool: &Pool) -> Result<()> {
        self.expect_no_damage()?;
        pool.check_invariants().map_err(anyhow::Error::msg)?;
        pool.empty_cache()?;
        let held_bytes = pool.stats().reserved_bytes.all.current;
        ensure!(held_bytes == 0, "{} are still held after empty_cache", Bytes(held_bytes));
        Ok(())
    }

    fn clear_damage(&self) -> Result<()> {
        self.runner().upload(self.stream(0), self.damage_address, &[0; Damage::BYTES])?;
        Ok(self.runner().wait_for(self.stream(0))?)
    }

    /// The marked parts of a block, as the pattern kernels' words, address and seed.
    fn windows(&self, block: &Marked) -> impl Iterator<Item = [u64; 3]> {
        let (step_bytes, window_bytes) =
            if self.is_quick { (2 * MIB, 4 * KIB) } else { (block.bytes, block.bytes) };
        (0..block.bytes).step_by(step_bytes as usize).map(move |offset| {
            let words = window_bytes.min(block.bytes - offset) / 8;
            [words, block.allocation.address() + offset, (block.seed << 8) + offset / step_bytes]
        })
    }
}

impl Drop for Bench {
    fn drop(&mut self) {
        _ = self.device().free(self.damage_address);
    }
}

/// A call's result and its duration in microseconds.
pub fn timed<T>(call: impl FnOnce() -> T) -> (T, f64) {
    let start = Instant::now();
    (call(), 1e6 * start.elapsed().as_secs_f64())
}

/// The least sample that `rank` percent of them do not exceed.
pub fn percentile(samples: &[f64], rank: usize) -> f64 {
    let index = (samples.len() * rank).div_ceil(100).saturating_sub(1);
    *samples.to_vec().select_nth_unstable_by(index, f64::total_cmp).1
}

#[cfg(test)]
#[test]
fn percentiles_go_by_nearest_rank() {
    let samples: Vec<f64> = (1..=200).rev().map(f64::from).collect();
    assert_eq!([50, 99, 100].map(|rank| percentile(&samples, rank)), [100.0, 198.0, 200.0]);
    assert_eq!([50, 99].map(|rank| percentile(&[3.0, 1.0, 2.0], rank)), [2.0, 3.0]);
}

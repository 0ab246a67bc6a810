//! Recorded traces on the device, with a kernel that writes each buffer and another that reads it.

use std::fmt::Write;
use std::sync::Arc;

use anyhow::{Context, Result};
use cudapool::device::CudaDevice;
use cudapool::simulator::pytorch::{PytorchModel, TieBreak};
use cudapool::simulator::trace::DeviceTrace;
use cudapool::units::{Bytes, MIB};
use cudapool::{Allocation, Allocator, Config, DeviceError, Error, Stream};
use cudarc::driver::sys;

use super::bench::{Bench, Marked, percentile, timed};
use super::outcome::Outcome;
use super::trace_script::{Bounds, Call, Script};

/// A GPU of any size writes and reads its memory this many times in a few seconds.
const DEVICE_FILLS_MAX: u64 = 25;

enum Contender {
    Cache(Box<dyn Allocator>),
    /// The functions that `cudapool run` puts in place of the driver's two.
    #[cfg(unix)]
    Interposer,
    /// `cuMemAllocAsync`, from the device's default pool.
    DriverPool {
        release_threshold_bytes: u64,
    },
}

impl Contender {
    fn allocate(&self, bytes: u64, stream: Stream) -> Result<Allocation, Error> {
        let (mut address, raw) = (0, stream.as_raw());
        // SAFETY: the stream is the replay's own, the output is a local, and nothing else owns the new address.
        unsafe {
            let code = match self {
                Self::Cache(allocator) => return allocator.allocate(bytes, stream),
                #[cfg(unix)]
                Self::Interposer => cudapool::__hooks::mem_alloc_async(&mut address, bytes as usize, raw),
                Self::DriverPool { .. } => {
                    sys::cuMemAllocAsync(&mut address, bytes as usize, raw.cast()) as u32
                }
            };
            checked("cuMemAllocAsync", code).map(|()| Allocation::from_address(address))
        }
    }

    fn free(&self, allocation: Allocation, stream: Stream) -> Result<(), Error> {
        let (address, raw) = (allocation.address(), stream.as_raw());
        let code = match self {
            Self::Cache(allocator) => return allocator.free(allocation),
            // SAFETY: the stream is the replay's own, and the allocation came from `allocate`.
            #[cfg(unix)]
            Self::Interposer => unsafe { cudapool::__hooks::mem_free_async(address, raw) },
            // SAFETY: as above.
            Self::DriverPool { .. } => (unsafe { sys::cuMemFreeAsync(address, raw.cast()) }) as u32,
        };
        checked("cuMemFreeAsync", code)
    }

    fn give_back(&self, bench: &Bench) -> Result<()> {
        match self {
            Self::Cache(allocator) => Ok(allocator.empty_cache()?),
            #[cfg(unix)]
            Self::Interposer => {
                let pool = cudapool::global(bench.ordinal())?;
                anyhow::ensure!(
                    pool.stats().allocated_blocks.all.peak > 0,
                    "it left the calls to the driver"
                );
                Ok(pool.empty_cache()?)
            }
            // SAFETY: the pool is the driver's own.
            Self::DriverPool { .. } => Ok(unsafe { sys::cuMemPoolTrimTo(bench.driver_pool()?, 0) }.result()?),
        }
    }
}

fn checked(call: &'static str, code: u32) -> Result<(), Error> {
    if code == 0 { Ok(()) } else { Err(DeviceError::from_code(call, code).into()) }
}

struct Run<'a> {
    bench: &'a Bench,
    contender: &'a Contender,
    script: &'a Script<'a>,
    /// By buffer.
    live: Vec<Option<(Marked, Stream)>>,
    call_micros: Vec<f64>,
    step_micros: Vec<f64>,
    /// What the driver had free at each step's end, before and after the wait. Nothing goes back in between.
    free_bytes: Vec<[u64; 2]>,
}

impl Run<'_> {
    fn play(&mut self) -> Result<()> {
        let device = self.bench.device();
        for step in &self.script.steps {
            let (before_wait, micros) = timed(|| {
                step.iter().try_for_each(|&call| self.make(call))?;
                let before_wait = device.memory_info()?;
                anyhow::Ok(device.synchronize().map(|()| before_wait)?)
            });
            self.free_bytes.push([before_wait?.free_bytes, device.memory_info()?.free_bytes]);
            self.step_micros.push(micros);
        }
        Ok(())
    }

    fn make(&mut self, call: Call) -> Result<()> {
        let (buffer, bytes) = match call {
            Call::Allocate { buffer, bytes } => (buffer as usize, bytes),
            Call::Free { buffer } => return self.free(buffer as usize),
        };
        let stream = self.stream_of(buffer);
        let (outcome, micros) = timed(|| self.contender.allocate(bytes, stream));
        self.call_micros.push(micros);
        let (block, _) =
            self.live[buffer].insert((Marked { allocation: outcome?, bytes, seed: buffer as u64 }, stream));
        self.bench.write_pattern(block, stream)
    }

    /// What a call costs depends on the kind of stream, so a program that had one gets candle's.
    fn stream_of(&self, buffer: usize) -> Stream {
        let (buffers, streams) = (&self.script.history.buffers, self.bench.streams.len());
        match usize::from(buffers[buffer].stream.abs_diff(buffers[0].stream)) {
            0 => Stream::PER_THREAD,
            other => self.bench.stream(other % streams),
        }
    }

    fn free(&mut self, buffer: usize) -> Result<()> {
        let Some((block, stream)) = self.live[buffer].take() else { return Ok(()) };
        self.bench.verify(&block, stream)?;
        let (outcome, micros) = timed(|| self.contender.free(block.allocation, stream));
        self.call_micros.push(micros);
        Ok(outcome?)
    }
}

/// One row of the table, after its name.
fn replay(bench: &Bench, script: &Script, contender: &Contender) -> Result<String> {
    if let Contender::DriverPool { release_threshold_bytes } = *contender {
        bench.set_release_threshold(release_threshold_bytes)?;
    }
    let start_bytes = bench.device().memory_info()?.free_bytes;
    let (call_micros, step_micros, free_bytes) = Default::default();
    let live = script.history.buffers.iter().map(|_| None).collect();
    let mut run = Run { bench, contender, script, live, call_micros, step_micros, free_bytes };
    let played = run.play();
    let call_micros = std::mem::take(&mut run.call_micros);
    (0..run.live.len()).try_for_each(|buffer| run.free(buffer))?;
    bench.expect_no_damage()?;
    contender.give_back(bench)?;
    if let Err(error) = played {
        return match error.downcast_ref() {
            Some(Error::OutOfMemory(_) | Error::Device(DeviceError::OutOfMemory)) => {
                Ok("  out of memory".into())
            }
            _ => Err(error),
        };
    }
    let held_bytes =
        |when: usize| run.free_bytes.iter().map(move |free| start_bytes.saturating_sub(free[when]));
    Ok(format!(
        "{:>10.0}{:>9.1}{:>14.1}{:>11.2}{:>9.1}{:>12}{:>15}",
        run.step_micros.iter().sum::<f64>() / 1e3,
        percentile(&run.step_micros, 50) / 1e3,
        call_micros.iter().sum::<f64>() / 1e3,
        percentile(&call_micros, 50),
        percentile(&call_micros, 99),
        Bytes(held_bytes(0).max().unwrap_or(0)).to_string(),
        Bytes(held_bytes(1).sum::<u64>() / script.steps.len() as u64).to_string(),
    ))
}

pub fn measure(bench: &Bench, history: &DeviceTrace) -> Result<Outcome> {
    let memory = bench.device().memory_info()?;
    let bounds = Bounds {
        // So that even a wasteful allocator has room.
        live_bytes: if bench.is_quick { 512 * MIB } else { memory.free_bytes / 2 },
        calls: bench.rounds(6000, 400_000),
        total_bytes: DEVICE_FILLS_MAX * memory.total_bytes,
    };
    let script = Script::new(history, &bounds);
    if script.steps.is_empty() {
        return Ok(Outcome::Skipped("it has no allocations"));
    }
    let model = |is_expandable| {
        let config = Config::builder().expandable_segments(is_expandable).build()?;
        let device = Arc::new(CudaDevice::open(bench.ordinal())?);
        anyhow::Ok(Contender::Cache(Box::new(PytorchModel::on(device, config, TieBreak::default())?)))
    };
    let has_pages = bench.device().granularity_bytes().is_some();
    let if_async = |contender| bench.context.has_async_alloc().then_some(contender);
    // The first also warms the device up, so it is none of the three that matter to a Rust program.
    let contenders = [
        ("PyTorch's policy", Some(model(false)?)),
        ("the same, expandable", has_pages.then(|| model(true)).transpose()?),
        ("cudapool", Some(Contender::Cache(Box::new(bench.pool("")?)))),
        #[cfg(unix)]
        ("the interposer", if_async(Contender::Interposer)),
        ("driver, threshold 0", if_async(Contender::DriverPool { release_threshold_bytes: 0 })),
        ("driver, threshold raised", if_async(Contender::DriverPool { release_threshold_bytes: u64::MAX })),
    ];
    let mut table = format!(
        "{} calls in {} steps, sizes divided by {}, peak live {}, data intact\n",
        script.steps.iter().map(Vec::len).sum::<usize>(),
        script.steps.len(),
        script.divisor,
        Bytes(script.peak_live_bytes)
    );
    writeln!(
        table,
        "{:<24}  total ms  step ms  allocator ms  median us   99% us   peak held  between steps",
        ""
    )?;
    for (name, contender) in contenders {
        let row = contender.map(|contender| replay(bench, &script, &contender)).transpose().context(name)?;
        writeln!(table, "{name:<24}{}", row.as_deref().unwrap_or("  skipped: the device lacks it"))?;
    }
    Ok(Outcome::Measured { table, costs: String::new() })
}

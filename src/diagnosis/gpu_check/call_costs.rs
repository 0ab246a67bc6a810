//! The time of each driver call that the pool makes, on an idle device and beside a long kernel.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::time::Duration;

use anyhow::Result;

use super::Outcome;
use super::bench::{Bench, median, timed};
use crate::device::{Call, DeviceResult};
use crate::support::units::{Bytes, MIB};

/// Far longer than any call's own work, so that waiting for it is unmistakable.
const KERNEL_TIME: Duration = Duration::from_millis(50);
const LARGE_PAGE_BYTES: u64 = 32 * MIB;

struct Timer<'a> {
    bench: &'a Bench,
    is_busy: bool,
    /// Microseconds, by the call's discriminant.
    samples: BTreeMap<usize, Vec<f64>>,
}

impl Timer<'_> {
    fn time<T>(&mut self, call: Call, make_call: impl FnOnce() -> DeviceResult<T>) -> Result<T> {
        let busy_stream = self.bench.stream(1);
        if self.is_busy {
            self.bench.delay(busy_stream, KERNEL_TIME)?;
            // Some drivers hold a launch back until its stream is asked about.
            let event = self.bench.streams[1].record_event(None)?;
            event.try_is_complete()?;
        }
        let (result, micros) = timed(make_call);
        self.samples.entry(call as usize).or_default().push(micros);
        if self.is_busy {
            self.bench.runner().wait_for(busy_stream)?;
        }
        Ok(result?)
    }

    fn memory_calls(&mut self, bytes: u64) -> Result<()> {
        let device = self.bench.device();
        let address = self.time(Call::Allocate, || device.allocate(bytes))?;
        self.time(Call::Free, || device.free(address))?;
        if device.granularity_bytes().is_some() {
            let address = self.time(Call::Reserve, || device.reserve(bytes))?;
            let page = self.time(Call::CreatePage, || device.create_page(bytes))?;
            self.time(Call::Map, || device.map(address, bytes, page))?;
            self.time(Call::GrantAccess, || device.grant_access(address, bytes, device.ordinal()))?;
            self.time(Call::Unmap, || device.unmap(address, bytes))?;
            self.time(Call::ReleasePage, || device.release_page(page))?;
            self.time(Call::Unreserve, || device.unreserve(address, bytes))?;
        }
        Ok(())
    }

    fn other_calls(&mut self) -> Result<()> {
        let (device, stream) = (self.bench.device(), self.bench.stream(0));
        self.time(Call::MemoryInfo, || device.memory_info())?;
        self.time(Call::CaptureId, || device.capture_id(stream))?;
        self.time(Call::StreamId, || device.stream_id(stream))?;
        let event = self.time(Call::CreateEvent, || device.create_event())?;
        self.time(Call::RecordEvent, || device.record_event(event, stream))?;
        self.time(Call::QueryEvent, || device.event_finished(event))?;
        self.time(Call::StreamWaitEvent, || device.stream_wait_event(self.bench.stream(2), event))?;
        self.time(Call::SynchronizeEvent, || device.synchronize_event(event))?;
        self.time(Call::DestroyEvent, || device.destroy_event(event))?;
        self.time(Call::Synchronize, || device.synchronize())
    }
}

fn medians(bench: &Bench, is_busy: bool, page_bytes: u64) -> Result<BTreeMap<usize, f64>> {
    let mut timer = Timer { bench, is_busy, samples: BTreeMap::new() };
    for _ in 0..if is_busy { bench.rounds(1, 5) } else { bench.rounds(11, 201) } {
        timer.memory_calls(page_bytes)?;
        timer.other_calls()?;
    }
    Ok(timer.samples.into_iter().map(|(call, samples)| (call, median(samples))).collect())
}

pub fn measure(bench: &Bench) -> Result<Outcome> {
    let page_bytes = bench.device().granularity_bytes().unwrap_or(2 * MIB);
    let large_bytes = LARGE_PAGE_BYTES.next_multiple_of(page_bytes);
    let (idle, large) = (medians(bench, false, page_bytes)?, medians(bench, false, large_bytes)?);
    let busy = medians(bench, true, page_bytes)?;
    let stalls = |call: usize| busy[&call] > 1e6 * KERNEL_TIME.as_secs_f64() / 2.0;
    // A device-wide wait must stall. If it did not, the kernel took no time, and no other call could.
    let was_busy = stalls(Call::Synchronize as usize);

    let mut table =
        format!("median microseconds; busy is beside a {KERNEL_TIME:?} kernel on another stream\n");
    let [small_title, large_title] = [page_bytes, large_bytes].map(|bytes| format!("idle, {}", Bytes(bytes)));
    writeln!(table, "{:<24}{small_title:>16}{large_title:>17}{:>12}  stalls", "", "busy")?;
    let mut costs = String::from("#\n# The idle costs, for `cudapool simulate --costs THIS_FILE`:\n");
    for (&call, micros) in &idle {
        let name = Call::ALL[call].name();
        let verdict = if !was_busy {
            "unknown"
        } else if stalls(call) {
            "YES"
        } else {
            "no"
        };
        writeln!(table, "{name:<24}{micros:>16.2}{:>17.2}{:>12.2}  {verdict}", large[&call], busy[&call])?;
        writeln!(costs, "{name} {micros:.2}")?;
    }
    if !was_busy {
        table += "The kernel did not keep the device busy, so this is no real GPU, and these are not a GPU's figures.\n";
    }
    Ok(Outcome::Measured { table, costs })
}

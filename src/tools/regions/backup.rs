//! A region's contents, in pinned host memory.

use std::ops::Range;

use crate::device::{DeviceResult, HostAccess};

pub struct Backup {
    address: u64,
    /// The device addresses that it holds, packed in this order, each with its place on the host.
    runs: Vec<(Range<u64>, u64)>,
}

impl Backup {
    /// Room for `runs`, which ascend and are not empty.
    pub fn allocate(device: &dyn HostAccess, runs: &[Range<u64>]) -> DeviceResult<Self> {
        let address = device.allocate_pinned(total_bytes(runs))?;
        let places = runs.iter().scan(address, |next, run| {
            Some((run.clone(), std::mem::replace(next, *next + (run.end - run.start))))
        });
        Ok(Self { address, runs: places.collect() })
    }

    pub fn save(&self, device: &dyn HostAccess) -> DeviceResult<()> {
        self.runs.iter().try_for_each(|(run, place)| device.copy(*place, run.start, run.end - run.start))
    }

    /// Copies back part of one of the runs. The rest may have been freed since.
    pub fn restore(&self, device: &dyn HostAccess, part: Range<u64>) -> DeviceResult<()> {
        let (run, place) = &self.runs[self.runs.partition_point(|(run, _)| run.end <= part.start)];
        device.copy(part.start, place + (part.start - run.start), part.end - part.start)
    }

    pub fn free(&self, device: &dyn HostAccess) -> DeviceResult<()> {
        device.free_pinned(self.address)
    }
}

pub fn total_bytes(runs: &[Range<u64>]) -> u64 {
    runs.iter().map(|run| run.end - run.start).sum()
}

//! A region's contents, in pinned host memory.

use std::ops::Range;

use crate::device::{DeviceResult, HostAccess};

pub struct Backup {
    address: u64,
    capacity_bytes: u64,
    /// The device addresses that it holds, packed in this order, each with its place on the host.
    runs: Vec<(Range<u64>, u64)>,
}

impl Backup {
    pub fn allocate(device: &dyn HostAccess, capacity_bytes: u64) -> DeviceResult<Self> {
        Ok(Self { address: device.allocate_pinned(capacity_bytes)?, capacity_bytes, runs: Vec::new() })
    }

    pub fn capacity_bytes(&self) -> u64 {
        self.capacity_bytes
    }

    /// Replaces the contents. `runs` ascend, and must fit.
    pub fn save(&mut self, device: &dyn HostAccess, runs: &[Range<u64>]) -> DeviceResult<()> {
        assert!(total_bytes(runs) <= self.capacity_bytes);
        let places = runs.iter().scan(self.address, |next, run| {
            Some((run.clone(), std::mem::replace(next, *next + (run.end - run.start))))
        });
        self.runs = places.collect();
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

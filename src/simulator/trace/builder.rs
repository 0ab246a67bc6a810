//! Putting a device's history together, within the limits that the rest of the program relies on.

use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;

use super::error::{ReadErrorKind, ReadResult};
use super::history::{Action, Buffer, BufferId, DeviceTrace, Event, PoolIndex, StreamIndex, Trace};
use super::stacks::{StackId, Stacks};
use crate::allocators::interface::{PoolId, REQUEST_BYTES_MAX};

pub(super) const DEVICES_MAX: u64 = 1024;
pub(super) const EVENTS_MAX: usize = 1 << 26;
/// PyTorch has 32 streams of each priority; a replay's cost grows with their number.
const STREAMS_MAX: usize = 1024;
const POOLS_MAX: usize = 4096;

/// Numbers things in the order of their first appearance.
struct Numbering<T> {
    values: Vec<T>,
    indices: HashMap<T, u16>,
}

impl<T: Copy + Eq + Hash> Numbering<T> {
    fn starting_with(first: T) -> Self {
        Self { values: vec![first], indices: HashMap::new() }
    }

    fn index(&mut self, value: T, limit: usize, plural: &str) -> ReadResult<u16> {
        if value == self.values[0] {
            return Ok(0);
        }
        let index = *self.indices.entry(value).or_insert_with(|| {
            self.values.push(value);
            self.values.len() as u16 - 1
        });
        if self.values.len() > limit { Err(over_limit(limit, plural)) } else { Ok(index) }
    }
}

pub(super) fn over_limit(limit: usize, plural: &str) -> ReadErrorKind {
    ReadErrorKind::TooLarge(format!("the trace has more than the limit of {limit} {plural}"))
}

/// The name under which PyTorch marks an optimizer's step, before the optimizer's own.
pub(super) const STEP_MARK: &str = "Optimizer.step#";

/// The ends of the steps of the optimizer that has most, given each step's name and end. One optimizer may wrap
/// another, so the steps of all cannot be counted together.
pub(super) fn step_ends_us<'a>(steps: impl Iterator<Item = (&'a str, u64)>) -> Vec<u64> {
    let mut by_name: BTreeMap<&str, Vec<u64>> = BTreeMap::new();
    steps.for_each(|(name, end_us)| by_name.entry(name).or_default().push(end_us));
    let mut ends_us = by_name.into_values().max_by_key(Vec::len).unwrap_or_default();
    ends_us.sort_unstable();
    ends_us
}

/// Builds a [`DeviceTrace`], keeping its events and buffers linked.
pub(super) struct DeviceBuilder {
    pub trace: DeviceTrace,
    streams: Numbering<u64>,
    pools: Numbering<PoolId>,
}

impl DeviceBuilder {
    pub fn new(ordinal: usize) -> Self {
        Self {
            trace: DeviceTrace { ordinal, ..DeviceTrace::default() },
            streams: Numbering::starting_with(0),
            pools: Numbering::starting_with(PoolId::GENERAL),
        }
    }

    pub fn stream(&mut self, handle: u64) -> ReadResult<StreamIndex> {
        self.streams.index(handle, STREAMS_MAX, "streams")
    }

    pub fn pool(&mut self, id: PoolId) -> ReadResult<PoolIndex> {
        self.pools.index(id, POOLS_MAX, "private pools")
    }

    /// Appends an event. A `FreeCompleted` ends the life of its buffer.
    pub fn push(&mut self, event: Event) -> ReadResult<()> {
        let index = self.trace.events.len();
        if index == EVENTS_MAX {
            return Err(over_limit(EVENTS_MAX, "events"));
        }
        if event.action == Action::FreeCompleted {
            self.trace.buffers[event.buffer as usize].freed_at = Some(index as u32);
        }
        self.trace.events.push(event);
        Ok(())
    }

    /// Appends an `Alloc` event and the buffer that it starts.
    pub fn allocate(&mut self, event: Event) -> ReadResult<BufferId> {
        let buffer = self.add_buffer(&event, Some(self.trace.events.len() as u32));
        self.push(Event { buffer, ..event })?;
        Ok(buffer)
    }

    /// Adds a buffer from before the history, with the address, size, stream and stack of `like`.
    pub fn add_older(&mut self, like: &Event) -> ReadResult<BufferId> {
        if self.trace.older_buffers.len() == EVENTS_MAX {
            return Err(over_limit(EVENTS_MAX, "blocks"));
        }
        let buffer = self.add_buffer(like, None);
        self.trace.older_buffers.push(buffer);
        Ok(buffer)
    }

    fn add_buffer(&mut self, like: &Event, allocated_at: Option<u32>) -> BufferId {
        let &Event { address, bytes, stack, stream, .. } = like;
        let buffer = Buffer {
            address,
            bytes,
            block_bytes: None,
            allocated_at,
            freed_at: None,
            stack,
            stream,
            pool: 0,
        };
        self.trace.buffers.push(buffer);
        self.trace.buffers.len() as BufferId - 1
    }

    /// An event about an existing buffer.
    pub fn event_for(&self, action: Action, buffer: BufferId) -> Event {
        let Buffer { address, bytes, stream, .. } = self.trace.buffers[buffer as usize];
        Event { buffer, address, bytes, stream, ..Event::new(action) }
    }

    pub fn finish(self) -> ReadResult<DeviceTrace> {
        let mut trace = self.trace;
        trace.stream_handles = self.streams.values;
        trace.pools = self.pools.values;
        trace.older_buffers.sort_by_key(|&buffer| trace.buffers[buffer as usize].address);

        let bytes_of = |buffer: BufferId| u128::from(trace.buffers[buffer as usize].bytes);
        let mut live_bytes: u128 = trace.older_buffers.iter().copied().map(bytes_of).sum();
        let mut peak_bytes = live_bytes;
        for event in &trace.events {
            match event.action {
                Action::Alloc => live_bytes += bytes_of(event.buffer),
                Action::FreeCompleted => live_bytes -= bytes_of(event.buffer),
                _ => {}
            }
            peak_bytes = peak_bytes.max(live_bytes);
        }
        let held_bytes: u128 = trace.final_segments.iter().map(|segment| u128::from(segment.bytes)).sum();
        if peak_bytes.max(held_bytes) > REQUEST_BYTES_MAX.into() {
            return Err(ReadErrorKind::TooLarge(
                "the sizes overflow: they add up to 2^60 bytes or more".into(),
            ));
        }
        trace.peak_live_bytes = peak_bytes as u64;
        Ok(trace)
    }
}

/// Writes down what a program asks of an allocator, for one device.
pub struct ProgramBuilder {
    pub(super) device: DeviceBuilder,
    stacks: Stacks,
}

impl Default for ProgramBuilder {
    fn default() -> Self {
        Self { device: DeviceBuilder::new(0), stacks: Stacks::default() }
    }
}

impl ProgramBuilder {
    /// Stands in for a call stack in a program that only has names for its buffers.
    pub fn label(&mut self, name: &str) -> StackId {
        if name.is_empty() { StackId::NONE } else { self.stacks.named(name) }
    }

    /// Allocates on the stream with this handle; 0 is the default stream.
    pub fn allocate(&mut self, bytes: u64, stream: u64, stack: StackId) -> Result<BufferId, ReadErrorKind> {
        let stream = self.device.stream(stream)?;
        self.device.allocate(Event { bytes, stream, stack, ..Event::new(Action::Alloc) })
    }

    /// Frees a buffer, which must be live.
    pub fn free(&mut self, buffer: BufferId) -> Result<(), ReadErrorKind> {
        self.device.push(self.device.event_for(Action::FreeCompleted, buffer))
    }

    /// Uses a live buffer on a stream, which may be its own.
    pub fn record_stream(&mut self, buffer: BufferId, stream: u64) -> Result<(), ReadErrorKind> {
        let stream = self.device.stream(stream)?;
        self.device.push(Event { stream, ..self.device.event_for(Action::RecordStream, buffer) })
    }

    /// Empties the cache.
    pub fn empty_cache(&mut self) -> Result<(), ReadErrorKind> {
        self.device.push(Event::new(Action::EmptyCache))
    }

    /// The program as a trace of device 0.
    pub fn finish(self) -> Result<Trace, ReadErrorKind> {
        Ok(Trace { devices: vec![self.device.finish()?], stacks: self.stacks, ..Trace::default() })
    }
}

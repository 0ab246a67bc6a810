//! An allocator without a cache, so that memory checkers see the bounds and the life of every block.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::allocators::config::Config;
use crate::allocators::error::{Error, OutOfMemory, Result};
use crate::allocators::interface::{
    Allocation, Allocator, BlockSnapshot, BlockState, MemoryAction, MemoryEvent, Observer, Observers, PoolId,
    REQUEST_BYTES_MAX, SMALL_BYTES_MAX, SegmentSnapshot, Snapshot, Stats,
};
use crate::device::{CudaDevice, Device, DeviceError, SimDevice, Stream};
use crate::support::sync::{Mutex, SegQueue};

/// Sends every request to the driver, and waits for the whole device before every free.
///
/// It cannot serve a graph capture. Frees made while a stream that it knows is capturing are put off.
pub struct PassThrough {
    device: Arc<dyn Device>,
    total_bytes: u64,
    /// A limit in bytes from the settings, which no memory fraction lifts.
    ceiling_bytes: u64,
    checks_every_stream: bool,
    state: Mutex<State>,
    callback_frees: SegQueue<u64>,
}

#[derive(Clone, Copy)]
struct Block {
    bytes: u64,
    stream: Stream,
    is_freed: bool,
}

#[derive(Default)]
struct State {
    blocks: BTreeMap<u64, Block>,
    /// Freed blocks that no thread is giving back yet.
    unreleased: Vec<u64>,
    streams: BTreeSet<Stream>,
    /// Handles that may be dead by now, and so are only touched by a call that names them.
    checked_streams: BTreeSet<Stream>,
    stats: Stats,
    observers: Observers,
}

impl PassThrough {
    /// An allocator for the GPU with this ordinal. Of the settings, only the memory limits and `check_streams` apply.
    pub fn cuda(ordinal: usize, config: Config) -> Result<Self> {
        Self::new(Arc::new(CudaDevice::open(ordinal)?), config)
    }

    /// An allocator for a simulated GPU.
    pub fn simulated(device: &SimDevice, config: Config) -> Result<Self> {
        Self::new(Arc::new(device.clone()), config)
    }

    #[doc(hidden)]
    pub fn new(device: Arc<dyn Device>, config: Config) -> Result<Self> {
        let allocator = Self {
            total_bytes: device.memory_info()?.total_bytes,
            ceiling_bytes: config.memory_limit_bytes.unwrap_or(u64::MAX),
            checks_every_stream: config.check_streams,
            device,
            state: Mutex::default(),
            callback_frees: SegQueue::new(),
        };
        allocator.set_memory_fraction(config.memory_fraction)?;
        Ok(allocator)
    }

    /// Gives every freed block back, unless a capture forbids the wait that this takes.
    fn release_freed(&self) -> Result<()> {
        let mut state = self.state.lock();
        while let Some(address) = self.callback_frees.pop() {
            // The callback that named an unknown address is gone, and this caller is not at fault.
            _ = state.mark_freed(address);
        }
        if state.unreleased.is_empty() {
            return Ok(());
        }
        for &stream in state.streams.difference(&state.checked_streams).filter(|_| !self.checks_every_stream)
        {
            if self.device.capture_id(stream)?.is_some() {
                return Ok(());
            }
        }
        let addresses = std::mem::take(&mut state.unreleased);
        state.stats.host_waits += 1;
        drop(state);

        let mut outcome = self.device.synchronize();
        for address in addresses {
            // The driver may hand the address to another thread as soon as it is freed.
            let block = self.state.lock().blocks.remove(&address).expect("unreleased blocks are on record");
            outcome = outcome.and_then(|()| self.device.free(address));
            let mut state = self.state.lock();
            if outcome.is_ok() {
                state.note_released(address, block);
            } else {
                state.blocks.insert(address, block);
                state.unreleased.push(address);
            }
        }
        Ok(outcome?)
    }

    /// For callers whose own job is done whether or not the driver takes the memory now.
    fn try_release_freed(&self) {
        _ = self.release_freed();
    }

    fn out_of_memory(&self, state: &mut State, request_bytes: u64, stream: Stream) -> Error {
        let device_free_bytes = self.device.memory_info().map_or(0, |info| info.free_bytes);
        state.stats.out_of_memory_errors += 1;
        let request = Block { bytes: request_bytes, stream, is_freed: false };
        state.announce(MemoryAction::OutOfMemory, device_free_bytes, request);
        Error::from(OutOfMemory {
            device: self.device.ordinal(),
            request_bytes,
            live_bytes: state.stats.allocated_bytes.all.current,
            held_bytes: state.stats.reserved_bytes.all.current,
            largest_free_block_bytes: 0,
            limit_bytes: state.stats.limit_bytes,
            device_free_bytes,
            device_total_bytes: self.total_bytes,
        })
    }
}

impl Allocator for PassThrough {
    fn allocate(&self, bytes: u64, stream: Stream) -> Result<Allocation> {
        if bytes == 0 {
            return Ok(Allocation::at(0));
        }
        if self.device.capture_id(stream)?.is_some() {
            return Err(Error::Unsupported("graph capture, because caching is turned off"));
        }
        self.try_release_freed();
        let mut state = self.state.lock();
        let room_bytes = state.stats.limit_bytes.saturating_sub(state.stats.reserved_bytes.all.current);
        let fits = bytes <= room_bytes.min(REQUEST_BYTES_MAX);
        match if fits { self.device.allocate(bytes) } else { Err(DeviceError::OutOfMemory) } {
            Ok(address) => {
                state.note_allocated(address, Block { bytes, stream, is_freed: false });
                Ok(Allocation::at(address))
            }
            Err(DeviceError::OutOfMemory) => Err(self.out_of_memory(&mut state, bytes, stream)),
            Err(error) => Err(error.into()),
        }
    }

    fn free(&self, allocation: Allocation) -> Result<()> {
        self.state.lock().mark_freed(allocation.address())?;
        self.try_release_freed();
        Ok(())
    }

    fn free_on(&self, allocation: Allocation, stream: Stream) -> Result<()> {
        // The block's own stream may be gone by now.
        if self.state.lock().blocks.get(&allocation.address()).is_none_or(|block| block.stream != stream) {
            self.record_stream(allocation.address(), stream)?;
        }
        self.free(allocation)
    }

    fn free_from_callback(&self, allocation: Allocation) -> Result<()> {
        self.callback_frees.push(allocation.address());
        Ok(())
    }

    fn record_stream(&self, address: u64, stream: Stream) -> Result<()> {
        if address != 0 {
            let mut state = self.state.lock();
            state.live_block(address)?;
            state.streams.insert(stream);
        }
        Ok(())
    }

    fn block_bytes(&self, address: u64) -> Option<u64> {
        self.state.lock().live_block(address).ok().map(|block| block.bytes)
    }

    fn check_stream(&self, stream: Stream) -> Result<()> {
        self.state.lock().checked_streams.insert(stream);
        Ok(())
    }

    fn retire_stream(&self, stream: Stream) -> Result<()> {
        self.state.lock().streams.remove(&stream);
        Ok(())
    }

    fn empty_cache(&self) -> Result<()> {
        self.release_freed()
    }

    fn stats(&self) -> Stats {
        self.state.lock().stats.clone()
    }

    fn reset_peaks(&self) {
        self.state.lock().stats.reset_peaks();
    }

    fn reset_totals(&self) {
        self.state.lock().stats.reset_totals();
    }

    fn snapshot(&self) -> Snapshot {
        let segments =
            self.state.lock().blocks.iter().map(|(&address, block)| block.segment(address)).collect();
        Snapshot { device: self.device.ordinal(), segments }
    }

    fn set_memory_fraction(&self, fraction: f64) -> Result<()> {
        if !(0.0..=1.0).contains(&fraction) {
            return Err(Error::InvalidArgument(format!("the memory fraction {fraction} is not from 0 to 1")));
        }
        self.state.lock().stats.limit_bytes =
            self.ceiling_bytes.min((self.total_bytes as f64 * fraction) as u64);
        Ok(())
    }

    fn add_observer(&self, observer: Arc<dyn Observer>) -> Result<()> {
        self.state.lock().observers.add(observer);
        Ok(())
    }

    fn remove_observer(&self, observer: &Arc<dyn Observer>) -> Result<()> {
        let _removed = self.state.lock().observers.remove(observer);
        Ok(())
    }

    fn set_observer(&self, observer: Option<Arc<dyn Observer>>) -> Result<()> {
        let _previous = self.state.lock().observers.set(observer);
        Ok(())
    }
}

impl Drop for PassThrough {
    fn drop(&mut self) {
        let state = self.state.get_mut();
        for address in state.blocks.keys().copied().collect::<Vec<_>>() {
            _ = state.mark_freed(address);
        }
        self.try_release_freed();
    }
}

impl State {
    fn live_block(&mut self, address: u64) -> Result<&mut Block> {
        self.blocks.get_mut(&address).filter(|block| !block.is_freed).ok_or(Error::UnknownAddress(address))
    }

    fn note_allocated(&mut self, address: u64, block: Block) {
        self.blocks.insert(address, block);
        self.streams.insert(block.stream);
        let stats = &mut self.stats;
        for count in [&mut stats.allocated_blocks, &mut stats.active_blocks, &mut stats.segments] {
            count.increase(block.is_small(), 1);
        }
        let Stats { allocated_bytes, active_bytes, requested_bytes, reserved_bytes, .. } = stats;
        for size in [allocated_bytes, active_bytes, requested_bytes, reserved_bytes] {
            size.increase(block.is_small(), block.bytes);
        }
        stats.device_allocations += 1;
        self.announce(MemoryAction::SegmentAlloc, address, block);
        self.announce(MemoryAction::Alloc, address, block);
    }

    fn mark_freed(&mut self, address: u64) -> Result<()> {
        if address == 0 {
            return Ok(());
        }
        let block = self.live_block(address)?;
        block.is_freed = true;
        let block = *block;
        self.unreleased.push(address);
        self.stats.allocated_blocks.decrease(block.is_small(), 1);
        self.stats.allocated_bytes.decrease(block.is_small(), block.bytes);
        self.announce(MemoryAction::FreeRequested, address, block);
        Ok(())
    }

    fn note_released(&mut self, address: u64, block: Block) {
        let stats = &mut self.stats;
        for count in [&mut stats.active_blocks, &mut stats.segments] {
            count.decrease(block.is_small(), 1);
        }
        for size in [&mut stats.active_bytes, &mut stats.requested_bytes, &mut stats.reserved_bytes] {
            size.decrease(block.is_small(), block.bytes);
        }
        stats.device_frees += 1;
        self.announce(MemoryAction::FreeCompleted, address, block);
        self.announce(MemoryAction::SegmentFree, address, block);
    }

    fn announce(&self, action: MemoryAction, address: u64, block: Block) {
        self.observers.tell(MemoryEvent {
            action,
            address,
            bytes: block.bytes,
            stream: block.stream.snapshot_id(),
            pool: PoolId::GENERAL,
        });
    }
}

impl Block {
    fn is_small(&self) -> bool {
        self.bytes <= SMALL_BYTES_MAX
    }

    fn segment(&self, address: u64) -> SegmentSnapshot {
        let (bytes, stream) = (self.bytes, self.stream.snapshot_id());
        let state = if self.is_freed { BlockState::PendingFree } else { BlockState::Allocated };
        let blocks = vec![BlockSnapshot { address, bytes, requested_bytes: bytes, stream, state }];
        SegmentSnapshot {
            address,
            bytes,
            stream,
            is_small: self.is_small(),
            blocks,
            ..SegmentSnapshot::default()
        }
    }
}

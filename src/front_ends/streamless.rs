//! Memory for callers that name no stream and no device, such as ONNX Runtime.
//!
//! Any stream may use a block, unknown to the pool. So a block is handed out only once all earlier work on it has
//! finished, and goes back only once everything that the context had queued at its free has. That is what
//! `cudaMalloc` and `cudaFree` promise, but the host seldom waits: freed blocks queue here behind events.

use std::collections::{BTreeMap, VecDeque};

use parking_lot::Mutex;

use super::contexts::{self, Primary};
use super::global::{self, DEVICES_MAX, global};
use crate::allocators::error::{Error, Result};
use crate::allocators::interface::Allocation;
use crate::device::{Device, EventHandle};

/// Besides the newest, freed blocks may queue up to this share of the live bytes. Then the host waits for the
/// oldest, or it would run ahead of the device and reuse nothing.
const QUEUED_SHARE: u64 = 8;

/// By address, with each block's device. It is locked after a device's books, and never during a wait.
static LIVE: Mutex<BTreeMap<u64, (usize, Block)>> = Mutex::new(BTreeMap::new());
static DEVICES: [Mutex<Books>; DEVICES_MAX] = [const { Mutex::new(Books::new()) }; DEVICES_MAX];

struct Block {
    allocation: Allocation,
    bytes: u64,
}

struct Books {
    live_bytes: u64,
    /// Oldest first, each with an event that covers the whole context.
    queued: VecDeque<(Block, EventHandle)>,
    queued_bytes: u64,
    spare_events: Vec<EventHandle>,
}

/// Allocates on the device of the thread's context.
pub fn allocate(bytes: u64) -> Result<u64> {
    if bytes == 0 {
        return Ok(0);
    }
    let primary = contexts::current_or_first()?;
    let mut books = DEVICES[primary.ordinal()].lock();
    books.give_back(primary, u64::MAX)?;
    let allocation = match primary.allocate_for_any_stream(bytes) {
        Err(Error::OutOfMemory(_)) if !books.queued.is_empty() => {
            books.give_back(primary, 0)?;
            primary.allocate_for_any_stream(bytes)?
        }
        allocation => allocation?,
    };
    let address = allocation.address();
    books.live_bytes += bytes;
    LIVE.lock().insert(address, (primary.ordinal(), Block { allocation, bytes }));
    Ok(address)
}

/// Makes a device the thread's, allocates there, and leaves it so.
pub fn allocate_on(device: usize, bytes: u64) -> Result<u64> {
    global::check_in_service()?;
    contexts::of_device(device)?.make_current()?;
    allocate(bytes)
}

/// Frees a block of [`allocate`], from any thread.
pub fn free(address: u64) -> Result<()> {
    if address == 0 {
        return Ok(());
    }
    global::check_in_service()?;
    let (device, block) = LIVE.lock().remove(&address).ok_or(Error::UnknownAddress(address))?;
    let primary = contexts::of_device(device)?;
    let mut books = DEVICES[device].lock();
    books.live_bytes -= block.bytes;
    // From here a failure leaks the block, which is better than reusing it too soon.
    if !primary.device.has_context_events() {
        primary.device.synchronize()?;
        return global(device)?.free(block.allocation);
    }
    let event = books.spare_events.pop().map_or_else(|| primary.device.create_event(), Ok)?;
    primary.device.record_context_event(event).inspect_err(|_| books.spare_events.push(event))?;
    // After the last free no call may come that would give the rest back.
    let kept_bytes = if books.live_bytes == 0 { 0 } else { books.live_bytes / QUEUED_SHARE + block.bytes };
    books.queued_bytes += block.bytes;
    books.queued.push_back((block, event));
    books.give_back(primary, kept_bytes)
}

/// Waits for the queued frees, and gives the idle memory of every device back to the driver.
pub fn empty_cache() -> Result<()> {
    for device in global::devices() {
        let allocator = global(device)?;
        DEVICES[device].lock().give_back(contexts::of_device(device)?, 0)?;
        allocator.empty_cache()?;
    }
    Ok(())
}

impl Books {
    const fn new() -> Self {
        Self { live_bytes: 0, queued: VecDeque::new(), queued_bytes: 0, spare_events: Vec::new() }
    }

    /// Frees the blocks whose work has finished, and waits for more until at most `kept_bytes` are queued.
    fn give_back(&mut self, primary: &Primary, kept_bytes: u64) -> Result<()> {
        while let Some(&(_, event)) = self.queued.front() {
            if self.queued_bytes > kept_bytes {
                primary.device.synchronize_event(event)?;
            } else if !primary.device.event_finished(event)? {
                break;
            }
            let (block, event) = self.queued.pop_front().expect("it has a front");
            self.queued_bytes -= block.bytes;
            self.spare_events.push(event);
            global(primary.ordinal())?.free(block.allocation)?;
        }
        Ok(())
    }
}

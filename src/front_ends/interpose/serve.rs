//! Each intercepted call's guarantees, in the pool's terms. `Ok(None)` leaves the call to the driver.

use std::cell::Cell;
use std::ops::Range;
use std::ptr::null_mut;

use super::drivers_pool;
use crate::allocators::error::{Error, Result};
use crate::allocators::interface::{Allocation, BlockState, Confirmed, FrameworkAllocator, Home, HomeFree};
use crate::device::{Answers, Stream, stream_id};
use crate::front_ends::contexts::{self, Primary};
use crate::front_ends::global::{self, global};
use crate::front_ends::{home_stream, room};

/// `cuMemFree`. For memory from `cuMemAllocAsync` it waits for nothing: the program has seen the work finish.
pub fn free(address: u64) -> Result<Option<()>> {
    let Some((_, allocator)) = owner(address)? else { return Ok(None) };
    allocator.free(Allocation::at(address)).map(Some)
}

/// `cuMemAllocAsync`. In a capture the driver makes it a node of the graph, which then owns the memory.
#[inline]
pub fn allocate_on(bytes: u64, stream: Stream) -> Result<Option<u64>> {
    match uncaptured(stream) {
        Some((primary, answers)) if drivers_pool::is_replaced(primary.ordinal())? => {
            let allocator = global(primary.ordinal())?;
            Ok(Some(answers.during(|| allocator.allocate(bytes, stream))?.address()))
        }
        Some(_) => Ok(None),
        None => follow_capture(stream).map(|()| None),
    }
}

/// A capture that began through the runtime was not announced.
#[cold]
fn follow_capture(stream: Stream) -> Result<()> {
    let primary = (global::check_in_service().is_ok() && has_pools()).then(|| contexts::of_stream(stream));
    primary.flatten().map_or(Ok(()), |primary| global::follow_capture(primary.ordinal(), stream))
}

/// The primary context of a stream that is not capturing, and what finding that out has shown.
#[inline]
fn uncaptured(stream: Stream) -> Option<(&'static Primary, Answers)> {
    // A stream's id is never given to another, so it stands for the context too, and saves that question.
    const SLOTS: usize = 31;
    thread_local!(static BY_ID: [Cell<Option<(u64, &'static Primary)>>; SLOTS] = const { [const { Cell::new(None) }; SLOTS] });
    if global::check_in_service().is_err() || is_capturing(stream).ok()? {
        return None;
    }
    if is_default(stream) {
        let primary = contexts::of_stream(stream)?;
        return Some((primary, Answers { context: primary.context(), stream, stream_id: None }));
    }
    let id = stream_id(stream).ok()?;
    let primary = BY_ID.with(|slots| {
        let slot = &slots[id as usize % SLOTS];
        if slot.get().is_none_or(|(known, _)| known != id) {
            slot.set(Some((id, contexts::of_stream(stream)?)));
        }
        slot.get().map(|(_, primary)| primary)
    })?;
    Some((primary, Answers { context: null_mut(), stream, stream_id: Some(id) }))
}

/// Whether the handle means a stream of whichever context is current.
#[inline]
fn is_default(stream: Stream) -> bool {
    stream == Stream::LEGACY || stream == Stream::PER_THREAD
}

/// `cuMemFreeAsync`, on any stream of any device.
#[inline]
pub fn free_on(address: u64, stream: Stream) -> Result<Option<()>> {
    if !has_pools() {
        return Ok(None);
    }
    if let Ok((device, allocator)) = global::owner(address)
        && allocator.free_at_home(HomeFree {
            address,
            stream,
            confirm: &|home| confirm(device, stream, home),
        })
    {
        return Ok(Some(()));
    }
    free_elsewhere(address, stream)
}

#[inline]
fn confirm(device: usize, stream: Stream, home: Home) -> Option<Confirmed> {
    // An event on the legacy stream would spoil a blocking stream's capture.
    let must_ask = stream != Stream::LEGACY || home.fence.is_some();
    if must_ask && home_stream::is_capturing(stream).ok()? {
        return None;
    }
    let is_home = if is_default(stream) {
        home_stream::is_in_context(contexts::of_device(device).ok()?.context(), home)
    } else {
        home.driver_id? == stream_id(stream).ok()?
    };
    is_home.then(|| home_stream::record_fence(stream, home, Confirmed::Fully))?
}

#[cold]
fn free_elsewhere(address: u64, stream: Stream) -> Result<Option<()>> {
    // A busy pool would queue the free without looking at the address.
    let Some((device, allocator)) = owner(address)? else { return Ok(None) };
    if let Some((_, answers)) = uncaptured(stream).filter(|(primary, _)| primary.ordinal() == device) {
        return answers.during(|| allocator.free_ordered(Allocation::at(address), stream)).map(Some);
    }
    if is_capturing(stream)? {
        // The driver's rule too: a replay would free the memory again.
        let cause =
            format!("{address:#x} was allocated outside the graph capture, so it cannot be freed in it");
        return Err(Error::InvalidArgument(cause));
    }
    // The owner cannot record an event on a stream of another context, so the host waits for it.
    contexts::synchronize(stream)?;
    allocator.free(Allocation::at(address)).map(Some)
}

/// Before `cuStreamDestroy`.
pub fn retire(stream: Stream) -> Result<()> {
    if !is_default(stream)
        && let Some((_, allocator)) = existing_pool(stream)?
    {
        allocator.retire_stream(stream)?;
    }
    Ok(())
}

/// The live buffer that holds `address`, if a pool gave it out.
pub fn block_around(address: u64) -> Result<Option<Range<u64>>> {
    let Some((_, allocator)) = owner(address)? else { return Ok(None) };
    let blocks = allocator.snapshot().segments.into_iter().flat_map(|segment| segment.blocks);
    let live = blocks.filter(|block| block.state == BlockState::Allocated);
    Ok(live
        .map(|block| block.address..block.address + block.requested_bytes)
        .find(|it| it.contains(&address)))
}

/// What `cuMemGetInfo` adds to the driver's free bytes.
pub fn idle_bytes() -> Result<u64> {
    Ok(existing_pool(Stream::LEGACY)?.map_or(0, |(_, allocator)| room::idle_bytes(&allocator.stats())))
}

/// After the driver ran out of memory, for a call that may not name its device. `None` if nothing was idle.
pub fn reclaim() -> Result<Option<()>> {
    let mut reclaimed = None;
    for device in global::devices() {
        let allocator = global(device)?;
        if room::idle_bytes(&allocator.stats()) > 0 {
            reclaimed = Some(allocator.empty_cache()?);
        }
    }
    Ok(reclaimed)
}

/// The pool of a stream's device. In a process that has allocated nothing, this makes no driver call.
pub fn existing_pool(stream: Stream) -> Result<Option<(&'static Primary, &'static dyn FrameworkAllocator)>> {
    let Some(primary) = has_pools().then(|| contexts::of_stream(stream)).flatten() else { return Ok(None) };
    Ok(global::existing(primary.ordinal())?.map(|allocator| (primary, allocator)))
}

fn has_pools() -> bool {
    global::devices().next().is_some()
}

/// The legacy stream cannot be captured.
#[inline]
pub fn is_capturing(stream: Stream) -> Result<bool> {
    Ok(stream != Stream::LEGACY && home_stream::is_capturing(stream)?)
}

/// The pool whose memory holds `address`, live or not. Passed on, a second free could take a whole segment.
fn owner(address: u64) -> Result<Option<(usize, &'static dyn FrameworkAllocator)>> {
    for device in global::devices() {
        let allocator = global(device)?;
        if allocator.owns(address) {
            return Ok(Some((device, allocator)));
        }
    }
    Ok(None)
}

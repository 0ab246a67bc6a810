//! Finding a snapshot's `empty_cache` calls, which it shows only as segments going back to the driver.
//!
//! The allocator also gives segments back by itself, when a request does not fit. Those releases belong to the
//! recorded allocator and device, so a replay with other settings must not repeat them.

use super::history::{Action, DeviceTrace, Event};
use super::stacks::StackId;

/// Puts an `EmptyCache` event before each run of releases that the program asked for.
pub(super) fn mark_empty_cache_calls(trace: &mut DeviceTrace, collects_garbage: bool) {
    let peak_bytes = trace.peak_reserved_bytes();
    let frees_have_stacks = trace
        .events
        .iter()
        .any(|event| event.action == Action::FreeRequested && event.stack != StackId::NONE);
    let is_release = |event: &Event| event.reserved_change_bytes() < 0;
    let calls: Vec<usize> = (trace.events.iter().enumerate().zip(trace.reserved_bytes()))
        .filter(|&((index, event), _)| {
            is_release(event) && (index == 0 || !is_release(&trace.events[index - 1]))
        })
        .filter(|&((index, _), held_bytes)| {
            let room_bytes = if collects_garbage { 0 } else { peak_bytes - held_bytes };
            is_asked_for(&trace.events[index..], room_bytes, frees_have_stacks)
        })
        .map(|((index, _), _)| index)
        .collect();
    if calls.is_empty() {
        return;
    }

    let shift = |index: u32| index + calls.partition_point(|&call| call <= index as usize) as u32;
    for buffer in &mut trace.buffers {
        (buffer.allocated_at, buffer.freed_at) = (buffer.allocated_at.map(shift), buffer.freed_at.map(shift));
    }
    let mut events = Vec::with_capacity(trace.events.len() + calls.len());
    let mut copied = 0;
    for call in calls {
        let Event { stack, time_us, .. } = trace.events[call];
        events.extend_from_slice(&trace.events[copied..call]);
        events.push(Event { stack, time_us, ..Event::new(Action::EmptyCache) });
        copied = call;
    }
    events.extend_from_slice(&trace.events[copied..]);
    trace.events = events;
}

/// Judges the run of releases that `events` starts with, given how much more the device is known to have held.
fn is_asked_for(events: &[Event], room_bytes: u64, frees_have_stacks: bool) -> bool {
    let (releases, rest) =
        events.split_at(events.iter().take_while(|e| e.reserved_change_bytes() < 0).count());
    let (growth, rest) = rest.split_at(rest.iter().take_while(|e| e.reserved_change_bytes() > 0).count());
    let total_bytes =
        |events: &[Event]| events.iter().fold(0, |sum: u64, event| sum.saturating_add(event.bytes));
    let stack = releases[0].stack;
    match rest.first() {
        Some(request) if request.action == Action::OutOfMemory => false,
        Some(request) if request.action == Action::Alloc && !growth.is_empty() => {
            // Where only allocations have stacks, a release carries the stack that created its segment.
            if stack != StackId::NONE && frees_have_stacks {
                return stack != request.stack;
            }
            let is_page_move =
                growth[0].action == Action::SegmentMap && total_bytes(releases) <= total_bytes(growth);
            !is_page_move && total_bytes(growth) <= room_bytes
        }
        // An emptied cache can still serve a request from a segment that is partly in use.
        Some(request) if request.action == Action::Alloc => stack == StackId::NONE || stack != request.stack,
        _ => true,
    }
}

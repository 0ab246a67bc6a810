//! What is replayed of a recorded history, and where the host waits in it.

use cudapool::simulator::trace::{Action, BufferId, DeviceTrace};

/// More calls than a layer of a model makes, and fewer than a whole pass through one.
const LULL_CALLS: usize = 256;

#[derive(Clone, Copy)]
pub enum Call {
    Allocate { buffer: BufferId, bytes: u64 },
    Free { buffer: BufferId },
}

/// Where a replay ends, and what it has to fit.
pub struct Bounds {
    pub live_bytes: u64,
    pub calls: usize,
    /// The kernels' time goes by the byte.
    pub total_bytes: u64,
}

/// It leaves out the history's private pools and its calls of `empty_cache`.
pub struct Script<'a> {
    pub history: &'a DeviceTrace,
    /// The host waits for the device after each.
    pub steps: Vec<Vec<Call>>,
    /// Sizes are divided by this power of two.
    pub divisor: u64,
    pub peak_live_bytes: u64,
}

impl<'a> Script<'a> {
    pub fn new(history: &'a DeviceTrace, bounds: &Bounds) -> Self {
        let divisor = history.peak_live_bytes.div_ceil(bounds.live_bytes.max(1)).next_power_of_two();
        let older = history.older_buffers.iter().map(|&buffer| (Action::Alloc, buffer));
        let events = older.chain(history.events.iter().map(|event| (event.action, event.buffer)));
        let (mut calls, mut live_bytes, mut peak_live_bytes, mut total_bytes) = (Vec::new(), 0, 0, 0);
        for (action, buffer) in
            events.filter(|(action, _)| matches!(action, Action::Alloc | Action::FreeCompleted))
        {
            let bytes = (history.buffers[buffer as usize].bytes / divisor).max(8);
            if action == Action::Alloc {
                (live_bytes, total_bytes) = (live_bytes + bytes, total_bytes + bytes);
                calls.push(Call::Allocate { buffer, bytes });
            } else {
                live_bytes -= bytes;
                calls.push(Call::Free { buffer });
            }
            peak_live_bytes = peak_live_bytes.max(live_bytes);
            if calls.len() >= bounds.calls || total_bytes >= bounds.total_bytes {
                break;
            }
        }
        Self { history, steps: split_into_steps(&calls), divisor, peak_live_bytes }
    }
}

/// No trace records a wait, and a wait is when the driver's pool gives memory back. A program reads a token or a loss at
/// the end of each step, when all its temporaries have gone. So a step ends where fewer buffers are live than nearby.
fn split_into_steps(calls: &[Call]) -> Vec<Vec<Call>> {
    let count = |live: &mut usize, call: &Call| {
        *live = if matches!(call, Call::Allocate { .. }) { *live + 1 } else { *live - 1 };
        Some(*live)
    };
    let live: Vec<usize> = calls.iter().scan(0, count).collect();
    let mut ends_step = (0..live.len()).map(|at| {
        at >= LULL_CALLS
            && live[at + 1..].iter().take(LULL_CALLS).all(|&later| live[at] <= later)
            && live[at - LULL_CALLS..at].iter().rev().all(|&earlier| live[at] < earlier)
    });
    calls.split_inclusive(|_| ends_step.next() == Some(true)).map(<[Call]>::to_vec).collect()
}

#[cfg(test)]
#[test]
fn a_step_ends_with_each_token_and_not_with_each_layer() {
    let (allocate, free) = (Call::Allocate { buffer: 0, bytes: 8 }, Call::Free { buffer: 0 });
    let layer = [[allocate; 10], [free; 10]].concat();
    let token = [vec![allocate], layer.repeat(30), vec![free]].concat();
    let steps = split_into_steps(&[vec![allocate; 300], token.repeat(3)].concat());
    assert_eq!(steps.iter().map(Vec::len).collect::<Vec<_>>(), [300 + token.len(), token.len(), token.len()]);
}

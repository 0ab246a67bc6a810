//! Counting driver calls, and making them fail.

use super::counters::{Call, Counters, Fault};
use super::{Machine, Status, Store, code};

impl<S: Store> Machine<S> {
    pub fn counters(&self, device: usize) -> Counters {
        let (host_bytes, peak_host_bytes) = (self.host.held_bytes, self.host.peak_held_bytes);
        Counters {
            host_bytes,
            peak_host_bytes,
            violations: self.violation_count,
            ..self.gpus[device].counters
        }
    }

    /// Lets `calls_to_spare` calls of a kind pass, then fails one, which has no other effect.
    pub fn inject_fault(&mut self, device: usize, call: Call, calls_to_spare: u64, code: u32) {
        self.faults.push(Fault { device, call, calls_to_spare, code });
    }

    /// Withdraws the faults that have not struck, and says how many there were.
    pub fn clear_faults(&mut self) -> usize {
        self.faults.drain(..).count()
    }

    /// From now on every call fails as it does once the process is exiting.
    pub fn shut_down(&mut self) {
        self.is_shut_down = true;
    }

    pub(super) fn enter(&mut self, device: usize, call: Call) -> Status {
        self.gpus[device].counters.count(call, 1);
        let mut status = if self.is_shut_down { Err(code::DEINITIALIZED) } else { Ok(()) };
        self.faults.retain_mut(|fault| {
            if (fault.device, fault.call) != (device, call) {
                return true;
            }
            if fault.calls_to_spare == 0 {
                status = Err(fault.code);
                return false;
            }
            fault.calls_to_spare -= 1;
            true
        });
        status
    }
}

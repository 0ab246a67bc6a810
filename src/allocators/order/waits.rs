//! Waits by the host. Each is planned under the caller's lock and made outside it, because the device may be running
//! a stream callback that is freeing a block.

use std::sync::Arc;

use super::fences::Fence;
use super::{LastUse, Moment, Order, StreamId};
use crate::device::{Device, DeviceResult};

#[must_use]
pub struct HostWait {
    moment: Moment,
    /// Waited for as a whole.
    devices: Vec<Arc<dyn Device>>,
    /// Each with its stream, unless it is the context's.
    fences: Vec<(Option<StreamId>, Fence)>,
}

impl HostWait {
    pub fn make(&self) -> DeviceResult<()> {
        self.devices.iter().try_for_each(|device| device.synchronize())?;
        self.fences.iter().try_for_each(|(_, it)| it.event.device.synchronize_event(it.event.handle))
    }

    pub fn is_device_wide(&self) -> bool {
        !self.devices.is_empty()
    }

    pub fn is_empty(&self) -> bool {
        self.devices.is_empty() && self.fences.is_empty()
    }
}

impl Order {
    /// A wait for the own device, and for the streams of all pending frees. Without `is_device_wide`, which needs
    /// [no capture](Self::may_be_capturing), it covers only those streams that have fences.
    pub fn wait_for_all(&mut self, is_device_wide: bool) -> HostWait {
        let mut wait = HostWait { moment: self.advance(), devices: Vec::new(), fences: Vec::new() };
        let mut ordinals = Vec::from_iter(is_device_wide.then_some(self.own_device));
        for id in self.awaited.clone() {
            let ordinal = self.streams[&id].key.device;
            if ordinals.contains(&ordinal) {
                continue;
            }
            if self.streams[&id].lacks_fence() && self.streams[&id].is_at_hand() {
                self.fence_at_hand(id);
            }
            wait.fences.extend(self.streams[&id].fences.back().map(|fence| (Some(id), fence.clone())));
            if is_device_wide && self.streams[&id].lacks_fence() && !self.may_capture_on(ordinal) {
                ordinals.push(ordinal);
            }
        }
        wait.devices = ordinals.into_iter().map(|ordinal| self.device(ordinal).clone()).collect();
        wait
    }

    /// The least wait after which all that work is over. Work with no fence needs [no capture](Self::may_be_capturing).
    pub fn wait_for(&mut self, uses: &[LastUse]) -> HostWait {
        let mut wait = HostWait { moment: self.now, devices: Vec::new(), fences: Vec::new() };
        for &last_use in uses.iter().filter(|&&last_use| !self.is_over(last_use)) {
            let Some(fence) = self.fence_for(last_use) else { return self.wait_for_all(true) };
            if !wait.fences.iter().any(|(_, other)| Arc::ptr_eq(&other.event, &fence.event)) {
                let is_its_own =
                    |id: &StreamId| self.streams.get(id).is_some_and(|it| it.fenced() >= last_use.moment);
                wait.fences.push((last_use.stream.filter(is_its_own), fence.clone()));
            }
        }
        wait
    }

    /// After the wait has succeeded.
    pub fn note_wait(&mut self, wait: HostWait) {
        for device in wait.devices {
            self.gpu(device.ordinal()).finished = wait.moment.max(self.gpus[&device.ordinal()].finished);
        }
        for (id, Fence { event, moment }) in wait.fences {
            drop(event);
            match id {
                Some(id) if self.streams.contains_key(&id) => self.pass(id, moment),
                Some(_) => {}
                None => self.gpu(self.own_device).finished = self.gpus[&self.own_device].finished.max(moment),
            }
        }
    }
}

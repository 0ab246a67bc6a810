//! The driver's events, kept for reuse.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::device::{Device, DeviceResult, EventHandle};

struct Supply {
    device: Arc<dyn Device>,
    spare: Vec<EventHandle>,
}

/// An event belongs to one device, so the pool's own and each peer have a supply.
pub struct Events {
    own_ordinal: usize,
    supplies: FxHashMap<usize, Supply>,
    /// A thread waits on events without the lock, so none may be recorded anew.
    is_frozen: bool,
}

impl Events {
    pub fn new(device: Arc<dyn Device>) -> Self {
        let own_ordinal = device.ordinal();
        let supplies = [(own_ordinal, Supply { device, spare: Vec::new() })].into_iter().collect();
        Self { own_ordinal, supplies, is_frozen: false }
    }

    pub fn own_ordinal(&self) -> usize {
        self.own_ordinal
    }

    pub fn open_peer(&mut self, ordinal: usize) -> DeviceResult<()> {
        if !self.supplies.contains_key(&ordinal) {
            let device = self.device(self.own_ordinal).peer(ordinal)?;
            self.supplies.insert(ordinal, Supply { device, spare: Vec::new() });
        }
        Ok(())
    }

    pub fn ordinals(&self) -> impl Iterator<Item = usize> {
        self.supplies.keys().copied()
    }

    pub fn device(&self, ordinal: usize) -> &Arc<dyn Device> {
        &self.supplies[&ordinal].device
    }

    pub fn take(&mut self, ordinal: usize) -> Option<EventHandle> {
        let supply = self.supplies.get_mut(&ordinal)?;
        supply.spare.pop_if(|_| !self.is_frozen).or_else(|| supply.device.create_event().ok())
    }

    pub fn put_back(&mut self, ordinal: usize, event: EventHandle) {
        self.supplies.entry(ordinal).and_modify(|supply| supply.spare.push(event));
    }

    pub fn is_frozen(&self) -> bool {
        self.is_frozen
    }

    pub fn set_frozen(&mut self, is_frozen: bool) {
        self.is_frozen = is_frozen;
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        for Supply { device, spare } in self.supplies.values() {
            // Nothing more can be done about an event that will not go.
            spare.iter().for_each(|&event| _ = device.destroy_event(event));
        }
    }
}

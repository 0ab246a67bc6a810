//! One audience for the events of two pools.

use parking_lot::Mutex;

use crate::allocators::interface::{MemoryAction, MemoryEvent, Observer, Observers, PoolId};
use crate::device::Stream;

/// Passes on what happens to memory. Failures and `empty_cache` calls are for the pools' owner to announce.
#[derive(Default)]
pub struct Relay(pub Mutex<Observers>);

impl Relay {
    pub fn announce(&self, action: MemoryAction, address: u64, bytes: u64, stream: Stream) {
        let (stream, pool) = (stream.snapshot_id(), PoolId::GENERAL);
        self.0.lock().tell(MemoryEvent { action, address, bytes, stream, pool });
    }
}

impl Observer for Relay {
    fn observe(&self, event: MemoryEvent) {
        if !matches!(event.action, MemoryAction::OutOfMemory | MemoryAction::EmptyCache) {
            self.0.lock().tell(event);
        }
    }

    fn watches_blocks(&self) -> bool {
        self.0.lock().watch_blocks()
    }
}

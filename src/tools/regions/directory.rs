//! What can be asked of a device's regions at any time: during a sleep, and under the pool's lock.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use parking_lot::Mutex;

use super::memory::RegionMemory;
use crate::allocators::error::Result;
use crate::device::HostAccess;

#[derive(Default)]
pub struct Directory {
    pub sleeping_bytes: Arc<AtomicU64>,
    memories: Mutex<Vec<Arc<RegionMemory>>>,
}

impl Directory {
    pub fn add_memory(&self, device: Arc<dyn HostAccess>) -> Result<Arc<RegionMemory>> {
        let memory = Arc::new(RegionMemory::new(device, self.sleeping_bytes.clone())?);
        self.memories.lock().push(memory.clone());
        Ok(memory)
    }

    pub fn memory_at(&self, address: u64) -> Option<Arc<RegionMemory>> {
        self.memories.lock().iter().find(|memory| memory.lock().contains(address)).cloned()
    }
}

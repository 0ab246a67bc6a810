//! What GPUs may still do with pinned blocks.
//!
//! The host writes to a block as soon as it gets it, so stream order is of no use: a freed block is idle only once its
//! copies have finished.

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::allocators::error::{Error, Result};
use crate::allocators::interface::PoolId;
use crate::device::{Device, DeviceResult, EventHandle, Stream};

/// Its methods pass `idle` the address of each freed block that nothing uses any more.
pub struct Uses {
    /// The first opens the others.
    gpus: Vec<Gpu>,
    /// Blocks that were never recorded are not here.
    blocks: FxHashMap<u64, Block>,
    /// Oldest first.
    pending: VecDeque<Pending>,
}

struct Gpu {
    device: Arc<dyn Device>,
    spare_events: Vec<EventHandle>,
}

#[derive(Default)]
struct Block {
    /// Each with the index of its GPU.
    streams: Vec<(usize, Stream)>,
    /// The graphs that use it at every replay. One that nobody announced is never released.
    graphs: Vec<PoolId>,
    is_freed: bool,
    pending_events: usize,
    /// Work that no event covers may use it, so it takes a wait for every device.
    needs_wait: bool,
}

struct Pending {
    gpu: usize,
    event: EventHandle,
    address: u64,
}

const UNANNOUNCED_GRAPH: PoolId = PoolId::GENERAL;

impl Uses {
    pub fn new(device: Arc<dyn Device>) -> Self {
        let gpus = vec![Gpu { device, spare_events: Vec::new() }];
        Self { gpus, blocks: FxHashMap::default(), pending: VecDeque::new() }
    }

    /// Notes a use on a stream, as part of `graph` if the caller knows of one.
    pub fn record(
        &mut self,
        address: u64,
        ordinal: usize,
        stream: Stream,
        graph: Option<PoolId>,
    ) -> Result<()> {
        let gpu = self.open(ordinal)?;
        // The free may come on another thread, but the legacy stream follows every thread's own.
        let later_name = if stream == Stream::PER_THREAD { Stream::LEGACY } else { stream };
        let block = self.blocks.entry(address).or_default();
        if block.is_freed {
            return Err(Error::UnknownAddress(address));
        }
        add_once(&mut block.streams, (gpu, later_name));
        match graph {
            Some(graph) => add_once(&mut block.graphs, graph),
            // The legacy stream never captures.
            None if stream != Stream::LEGACY && self.gpus[gpu].device.capture_id(stream)?.is_some() => {
                add_once(&mut block.graphs, UNANNOUNCED_GRAPH);
            }
            None => {}
        }
        Ok(())
    }

    /// Returns whether the block is idle at once.
    pub fn free(&mut self, address: u64) -> Result<bool> {
        let Some(block) = self.blocks.get_mut(&address) else { return Ok(true) };
        if std::mem::replace(&mut block.is_freed, true) {
            return Err(Error::UnknownAddress(address));
        }
        for (gpu, stream) in block.streams.drain(..) {
            match self.gpus[gpu].mark(stream) {
                Ok(Some(event)) => {
                    self.pending.push_back(Pending { gpu, event, address });
                    block.pending_events += 1;
                }
                Ok(None) | Err(_) => block.needs_wait = true,
            }
        }
        Ok(self.forget_if_idle(address))
    }

    pub fn has_blocks(&self) -> bool {
        !self.blocks.is_empty()
    }

    pub fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Polls the oldest events, up to the first that has not finished.
    pub fn poll_oldest(&mut self, mut idle: impl FnMut(u64)) {
        while self.pending.front().is_some_and(|oldest| self.has_finished(oldest))
            && let Some(finished) = self.pending.pop_front()
        {
            self.complete(finished, &mut idle);
        }
    }

    /// Polls them all, since a slow stream may be holding up the frees of others.
    pub fn poll_all(&mut self, mut idle: impl FnMut(u64)) {
        for pending in std::mem::take(&mut self.pending) {
            if self.has_finished(&pending) {
                self.complete(pending, &mut idle);
            } else {
                self.pending.push_back(pending);
            }
        }
    }

    /// The graph gets no more replays, though its last may still be running.
    pub fn release_graph(&mut self, graph: PoolId) {
        for block in self.blocks.values_mut() {
            block.needs_wait |= block.graphs.extract_if(.., |&mut other| other == graph).count() > 0;
        }
    }

    /// The freed blocks that only a wait for every device can make idle. They stay until [`Self::note_wait`].
    pub fn needing_wait(&self) -> Vec<u64> {
        let is_meant = |block: &Block| block.is_freed && block.needs_wait && block.graphs.is_empty();
        self.blocks.iter().filter(|(_, block)| is_meant(block)).map(|(&address, _)| address).collect()
    }

    pub fn devices(&self) -> Vec<Arc<dyn Device>> {
        self.gpus.iter().map(|gpu| gpu.device.clone()).collect()
    }

    /// Every device has been waited for since `addresses` were listed.
    pub fn note_wait(&mut self, addresses: Vec<u64>, mut idle: impl FnMut(u64)) {
        for address in addresses {
            self.blocks.entry(address).and_modify(|block| block.needs_wait = false);
            if self.forget_if_idle(address) {
                idle(address);
            }
        }
        self.poll_all(idle);
    }

    fn open(&mut self, ordinal: usize) -> DeviceResult<usize> {
        if let Some(index) = self.gpus.iter().position(|gpu| gpu.device.ordinal() == ordinal) {
            return Ok(index);
        }
        self.gpus.push(Gpu { device: self.gpus[0].device.peer(ordinal)?, spare_events: Vec::new() });
        Ok(self.gpus.len() - 1)
    }

    fn has_finished(&self, pending: &Pending) -> bool {
        self.gpus[pending.gpu].device.event_finished(pending.event) == Ok(true)
    }

    fn complete(&mut self, Pending { gpu, event, address }: Pending, idle: &mut impl FnMut(u64)) {
        self.gpus[gpu].spare_events.push(event);
        self.blocks.entry(address).and_modify(|block| block.pending_events -= 1);
        if self.forget_if_idle(address) {
            idle(address);
        }
    }

    fn forget_if_idle(&mut self, address: u64) -> bool {
        let block = &self.blocks[&address];
        let is_idle = block.pending_events == 0 && block.graphs.is_empty() && !block.needs_wait;
        is_idle && self.blocks.remove(&address).is_some()
    }
}

impl Gpu {
    /// An event behind the stream's work; none while it captures, as the event would be part of the graph.
    fn mark(&mut self, stream: Stream) -> DeviceResult<Option<EventHandle>> {
        if self.device.capture_id(stream)?.is_some() {
            return Ok(None);
        }
        let event = self.spare_events.pop().map_or_else(|| self.device.create_event(), Ok)?;
        self.device.record_event(event, stream).inspect_err(|_| self.spare_events.push(event))?;
        Ok(Some(event))
    }
}

impl Drop for Uses {
    fn drop(&mut self) {
        self.pending.iter().for_each(|pending| self.gpus[pending.gpu].spare_events.push(pending.event));
        for Gpu { device, spare_events } in &self.gpus {
            // The pool's memory goes next.
            _ = device.synchronize();
            spare_events.iter().for_each(|&event| _ = device.destroy_event(event));
        }
    }
}

fn add_once<T: PartialEq>(list: &mut Vec<T>, item: T) {
    if !list.contains(&item) {
        list.push(item);
    }
}

//! Blocks that were recorded on other streams. Their frees stay pending until those streams have finished.

use std::collections::{BTreeMap, VecDeque};

use rustc_hash::FxHashMap;

use super::heap::BlockId;
use super::moment::Moment;
use super::order::{Order, StreamId};

#[derive(Default)]
pub struct PendingFrees {
    /// For a live block, its other streams. For a pending one, those that have not finished.
    streams: FxHashMap<BlockId, Vec<StreamId>>,
    /// Oldest first.
    queues: BTreeMap<StreamId, VecDeque<(Moment, BlockId)>>,
}

impl PendingFrees {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.queues.is_empty()
    }

    /// Whether a block has other streams to wait for.
    pub fn waits_for(&self, block: BlockId) -> bool {
        self.streams.contains_key(&block)
    }

    pub fn record(&mut self, block: BlockId, stream: StreamId, order: &mut Order) {
        let streams = self.streams.entry(block).or_default();
        if !streams.contains(&stream) {
            streams.push(stream);
            order.change_recorded_blocks(stream, 1);
        }
    }

    /// Returns whether the free that is happening has to stay pending. One that is not `on_time` touches no stream.
    pub fn begin(&mut self, block: BlockId, order: &mut Order, on_time: bool) -> bool {
        let Some(streams) = self.streams.get(&block) else { return false };
        for &stream in streams {
            if on_time {
                order.fence(stream);
            }
            self.queues.entry(stream).or_default().push_back((order.now(), block));
        }
        true
    }

    /// Polls each stream up to its first unfinished free, and returns the frees that wait for none any more.
    pub fn take_finished(&mut self, order: &mut Order) -> Vec<(BlockId, Moment)> {
        let mut finished = Vec::new();
        self.queues.retain(|&stream, queue| {
            while let Some(&(moment, block)) = queue.front()
                && order.has_passed(stream, moment)
            {
                queue.pop_front();
                order.change_recorded_blocks(stream, -1);
                let streams = self.streams.entry(block).or_default();
                streams.retain(|&other| other != stream);
                if streams.is_empty() {
                    self.streams.remove(&block);
                    finished.push((block, moment));
                }
            }
            !queue.is_empty()
        });
        finished
    }
}

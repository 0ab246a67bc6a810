//! Blocks: the nodes that tile every segment and address range.

use std::ops::{Index, IndexMut, Range};

use super::LaneId;

/// An index into [`Blocks`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct BlockId(u32);

impl BlockId {
    /// Ends every list. It names a real, `Unused` node, so following or writing a link needs no branch.
    pub const NONE: Self = Self(0);

    #[inline(always)]
    pub fn is_some(self) -> bool {
        self != Self::NONE
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum State {
    /// A spare node, or [`BlockId::NONE`].
    #[default]
    Unused,
    /// Handed out; chained in the live table.
    Live,
    /// Live, and recorded on other streams.
    Shared,
    /// Freed, but other streams may still use it; in no list.
    Pending,
    /// Idle; in its lane's bins. Two adjacent free blocks are of different lanes.
    Free,
    /// Reserved addresses with no page of their own. Never adjacent to another vacant block.
    Vacant,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Block {
    pub address: u64,
    pub bytes: u64,
    /// While free: the tick of its lane's stream by which all work on it was queued. Before: the size asked for.
    pub tick_or_request: u64,
    /// Address neighbours within one segment or range.
    pub below: BlockId,
    pub above: BlockId,
    /// Links of the one list that its state puts it in. A live block keeps its birth in `previous`.
    pub previous: BlockId,
    pub next: BlockId,
    /// Meaningless while vacant.
    pub lane: LaneId,
    /// While free, the bin that it is in.
    pub bin: u16,
    pub state: State,
}

const _: () = assert!(size_of::<Block>() <= 48);

impl Block {
    #[inline(always)]
    pub fn end(&self) -> u64 {
        self.address + self.bytes
    }

    pub fn range(&self) -> Range<u64> {
        self.address..self.end()
    }

    #[inline(always)]
    pub fn tick(&self) -> u64 {
        debug_assert_eq!(self.state, State::Free);
        self.tick_or_request
    }

    #[inline(always)]
    pub fn request_bytes(&self) -> u64 {
        debug_assert!(matches!(self.state, State::Live | State::Shared | State::Pending));
        self.tick_or_request
    }

    /// Numbers a block that is becoming live.
    #[inline(always)]
    pub fn set_birth(&mut self, number: u32) {
        self.previous = BlockId(number);
    }

    /// Compares two live blocks. The numbers wrap, so this is only a hint.
    #[inline(always)]
    pub fn is_older_than(&self, other: &Self) -> bool {
        self.previous.0.wrapping_sub(other.previous.0).cast_signed() < 0
    }

    /// Whether it covers its whole segment or range.
    pub fn is_whole(&self) -> bool {
        !self.below.is_some() && !self.above.is_some()
    }
}

/// All nodes, in one array.
pub struct Blocks {
    nodes: Vec<Block>,
    spare: BlockId,
}

impl Default for Blocks {
    fn default() -> Self {
        Self { nodes: vec![Block::default()], spare: BlockId::NONE }
    }
}

impl Blocks {
    #[inline(always)]
    pub fn add(&mut self, block: Block) -> BlockId {
        if !self.spare.is_some() {
            self.add_spare();
        }
        let id = self.spare;
        self.spare = std::mem::replace(&mut self[id], block).next;
        id
    }

    #[cold]
    fn add_spare(&mut self) {
        if self.nodes.len() == self.nodes.capacity() {
            // Doubling could leave a job with twice the host memory that it needs.
            self.nodes.reserve_exact(self.nodes.len() / 8 + 256);
        }
        self.spare = BlockId(u32::try_from(self.nodes.len()).expect("host memory ends before 2^32 blocks"));
        self.nodes.push(Block::default());
    }

    #[inline(always)]
    pub fn remove(&mut self, id: BlockId) {
        let spare = std::mem::replace(&mut self.spare, id);
        let node = &mut self[id];
        (node.state, node.next) = (State::Unused, spare);
    }

    /// Cuts off the first `bytes` as a new block in the same state and in no list. `id` keeps the rest.
    #[inline(always)]
    pub fn split_off_low(&mut self, id: BlockId, bytes: u64) -> BlockId {
        let whole = self[id];
        let low = self.add(Block { bytes, above: id, ..whole });
        self[whole.below].above = low;
        let rest = &mut self[id];
        (rest.address, rest.bytes, rest.below) = (whole.address + bytes, whole.bytes - bytes, low);
        low
    }

    /// Cuts off the last `bytes` likewise.
    #[inline(always)]
    pub fn split_off_high(&mut self, id: BlockId, bytes: u64) -> BlockId {
        let whole = self[id];
        let high = self.add(Block { address: whole.end() - bytes, bytes, below: id, ..whole });
        self[whole.above].below = high;
        let rest = &mut self[id];
        (rest.bytes, rest.above) = (whole.bytes - bytes, high);
        high
    }

    /// Extends `id` over its lower neighbour, which must be in no list.
    #[inline(always)]
    pub fn absorb_below(&mut self, id: BlockId) {
        let victim = self[id].below;
        let Block { address, bytes, below, .. } = self[victim];
        let block = &mut self[id];
        (block.address, block.bytes, block.below) = (address, block.bytes + bytes, below);
        self[below].above = id;
        self.remove(victim);
    }

    /// Extends `id` over its upper neighbour, which must be in no list.
    #[inline(always)]
    pub fn absorb_above(&mut self, id: BlockId) {
        let victim = self[id].above;
        let Block { bytes, above, .. } = self[victim];
        let block = &mut self[id];
        (block.bytes, block.above) = (block.bytes + bytes, above);
        self[above].below = id;
        self.remove(victim);
    }

    /// Every block in use, in no particular order.
    pub fn iter(&self) -> impl Iterator<Item = (BlockId, &Block)> {
        (0..).map(BlockId).zip(&self.nodes).filter(|(_, block)| block.state != State::Unused)
    }

    /// Follows the `next` links from `head`.
    #[inline(always)]
    pub fn list(&self, head: BlockId) -> impl Iterator<Item = BlockId> {
        let present = |id: BlockId| id.is_some().then_some(id);
        std::iter::successors(present(head), move |&id| present(self[id].next))
    }
}

impl Index<BlockId> for Blocks {
    type Output = Block;

    #[inline(always)]
    fn index(&self, id: BlockId) -> &Block {
        &self.nodes[id.0 as usize]
    }
}

impl IndexMut<BlockId> for Blocks {
    #[inline(always)]
    fn index_mut(&mut self, id: BlockId) -> &mut Block {
        &mut self.nodes[id.0 as usize]
    }
}

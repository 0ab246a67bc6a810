//! How blocks are grouped.
//!
//! An *arena* is the addresses of one size class of one pool. Its free blocks are divided into *lanes*, one
//! for each stream, and a lane's blocks may be handed to its stream at once.

use std::collections::BTreeMap;

use super::bins::Bins;
use super::block::{Block, BlockId, Blocks, State};
use crate::allocators::config::Config;
use crate::allocators::interface::{ALIGNMENT_BYTES, PoolId, SMALL_BYTES_MAX};
use crate::allocators::pool::streams::StreamId;
use crate::device::Stream;

pub type ArenaId = usize;
pub type LaneId = u32;

/// Classes never share an arena, so that a small block cannot pin the addresses of a large one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Class {
    Small,
    Large,
    /// From `max_split_size_mb` up.
    Oversize,
}

impl Class {
    pub const ALL: [Self; 3] = [Self::Small, Self::Large, Self::Oversize];

    #[inline]
    pub fn of(block_bytes: u64, config: &Config) -> Self {
        if block_bytes <= SMALL_BYTES_MAX {
            Self::Small
        } else if config.max_split_size_bytes.is_some_and(|bytes| block_bytes >= bytes) {
            Self::Oversize
        } else {
            Self::Large
        }
    }
}

/// When a free block may serve a smaller request.
#[derive(Clone, Copy)]
pub struct Fit {
    /// A smaller remainder stays with the block.
    pub remainder_bytes_min: u64,
    /// A block with more to spare is passed over.
    pub excess_bytes_max: u64,
}

impl Fit {
    /// Pages always split. Segments follow PyTorch's rules.
    pub(super) fn new(class: Class, has_pages: bool, config: &Config) -> Self {
        let rounding_bytes = config.max_non_split_rounding_bytes.unwrap_or(config.large_segment_bytes);
        let (remainder_bytes_min, excess_bytes_max) = match (class, has_pages) {
            (Class::Small, _) | (_, true) => (ALIGNMENT_BYTES, u64::MAX),
            (Class::Large, false) => (SMALL_BYTES_MAX + 1, u64::MAX),
            (Class::Oversize, false) => (u64::MAX, rounding_bytes.saturating_sub(1)),
        };
        Self { remainder_bytes_min, excess_bytes_max }
    }
}

pub struct Arena {
    pub pool: PoolId,
    pub class: Class,
    pub has_pages: bool,
    pub lanes: Vec<LaneId>,
    /// Its vacant blocks by address.
    pub vacant: BTreeMap<u64, BlockId>,
    /// Set whenever free blocks of two lanes come to touch, and so fail to merge.
    pub may_have_seams: bool,
}

pub struct Lane {
    pub arena: ArenaId,
    pub stream: StreamId,
    pub handle: Stream,
    pub is_small: bool,
    pub is_private: bool,
    /// Whether a free has more to do than return the block.
    pub frees_need_care: bool,
    /// Blocks that are live or pending.
    pub active_blocks: u64,
    pub fit: Fit,
    pub(super) bins: Bins,
}

impl Lane {
    /// Cuts `bytes` from one end of a free block and returns that part, in no list.
    ///
    /// A large block goes next to its older neighbour. The younger one is likely to be freed first, and then
    /// merges with the remainder rather than leaving a second gap.
    #[inline(always)]
    pub(super) fn cut(&mut self, blocks: &mut Blocks, id: BlockId, is_small: bool, bytes: u64) -> BlockId {
        self.active_blocks += 1;
        let Block { bytes: free_bytes, below, above, .. } = blocks[id];
        if free_bytes - bytes < self.fit.remainder_bytes_min {
            self.bins.remove(blocks, id);
            return id;
        }
        let goes_high = !is_small && {
            let (below, above) = (&blocks[below], &blocks[above]);
            above.state == State::Live && (below.state != State::Live || above.is_older_than(below))
        };
        let taken =
            if goes_high { blocks.split_off_high(id, bytes) } else { blocks.split_off_low(id, bytes) };
        self.bins.refile(blocks, id);
        taken
    }
}

//! How blocks are grouped: into segments, and those into arenas.

use std::ops::Range;

use super::bins::Bins;
use super::block::{ArenaId, SegmentId};
use super::gaps::Gaps;
use super::slots::Slots;
use crate::allocators::config::Config;
use crate::allocators::interface::{ALIGNMENT_BYTES, PoolId, SMALL_BYTES_MAX};
use crate::allocators::pool::moment::Moment;
use crate::allocators::pool::order::StreamId;
use crate::device::Stream;

/// Classes never share an arena, so that a small block cannot pin the addresses of a large one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Class {
    Small,
    Large,
    /// From `max_split_size_mb` up.
    Oversize,
}

impl Class {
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

/// Whose blocks an arena holds. A block never leaves its arena, so reusing one needs no thought of stream order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ArenaKey {
    pub stream: StreamId,
    pub pool: PoolId,
    pub class: Class,
    pub is_expandable: bool,
}

/// When a free block may serve a smaller request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fit {
    /// A smaller remainder stays with the block.
    pub remainder_bytes_min: u64,
    /// A block with more to spare is passed over.
    pub excess_bytes_max: u64,
}

impl Fit {
    pub const NO_SPLIT: Self = Self { remainder_bytes_min: u64::MAX, excess_bytes_max: u64::MAX };

    /// PyTorch's rules.
    #[inline]
    pub fn new(class: Class, is_expandable: bool, config: &Config) -> Self {
        let rounding_bytes = config.max_non_split_rounding_bytes.unwrap_or(config.large_segment_bytes);
        let (remainder_bytes_min, excess_bytes_max) = match (class, is_expandable) {
            (Class::Small, _) | (_, true) => (ALIGNMENT_BYTES, u64::MAX),
            (Class::Large, false) => (SMALL_BYTES_MAX + 1, u64::MAX),
            (Class::Oversize, false) => (u64::MAX, rounding_bytes.saturating_sub(1)),
        };
        Self { remainder_bytes_min, excess_bytes_max }
    }
}

pub struct Arena {
    pub key: ArenaKey,
    pub handle: Stream,
    /// Whether a free that names `handle` is sure to mean this arena's stream.
    pub handle_is_certain: bool,
    /// Blocks that are neither free nor vacant.
    pub active_blocks: u64,
    /// Oldest first.
    pub segments: Vec<SegmentId>,
    pub(super) bins: Bins,
}

impl Arena {
    #[inline(always)]
    pub fn is_small(&self) -> bool {
        self.key.class == Class::Small
    }
}

/// How a segment has grown.
#[derive(Default)]
pub struct Growth {
    /// Since its last free.
    pub bytes: u64,
    /// The blocks that it grew for, newest first. A model's layers repeat within this many.
    block_bytes: [u64; 32],
}

impl Growth {
    pub(super) fn note(&mut self, bytes: u64, block_bytes: u64) {
        self.bytes += bytes;
        self.block_bytes.rotate_right(1);
        self.block_bytes[0] = block_bytes;
    }

    pub fn count_of(&self, block_bytes: u64) -> usize {
        self.block_bytes.iter().filter(|&&bytes| bytes == block_bytes).count()
    }
}

/// Memory from `cuMemAlloc` or a pool's own source (*plain*), or reserved addresses (*expandable*).
pub struct Segment {
    pub addresses: Range<u64>,
    pub arena: ArenaId,
    pub last_free: Moment,
    pub growth: Growth,
    /// Of a plain segment. Pages have their own.
    pub pins: u64,
    /// `None` if it is plain.
    pub slots: Option<Slots>,
    /// Whether it is among those that may have idle pages.
    pub(super) is_listed: bool,
    pub(super) gaps: Gaps,
}

impl Segment {
    pub fn bytes(&self) -> u64 {
        self.addresses.end - self.addresses.start
    }

    pub fn slots(&self) -> &Slots {
        self.slots.as_ref().expect("the segment is expandable")
    }
}

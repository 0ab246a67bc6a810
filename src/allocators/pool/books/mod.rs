//! Everything behind the pool's lock, and the calls that are served from it alone.
//!
//! Nothing here maps memory or waits for the device. Each part keeps its own invariants behind private fields;
//! this folder ties them together.

mod allocate;
mod free;
mod streams;

use std::ops::Range;
use std::sync::Arc;

use super::announcer::Announcer;
use super::budget::Budget;
use super::heap::{ArenaId, ArenaKey, BlockId, Class, Fit, Heap, SLOT_UNIT_BYTES};
use super::moment::Moment;
use super::order::{Coverage, Order};
use super::pages::PageTable;
use super::pending::PendingFrees;
use super::private::PrivatePools;
use super::ration::Ration;
use super::tally::Tally;
use super::windows::Windows;
use crate::allocators::config::Config;
use crate::allocators::interface::{ALIGNMENT_BYTES, PoolId, REQUEST_BYTES_MAX, Stats};
use crate::device::{Device, DeviceResult, Stream};

/// An allocation, once its size is rounded and its arena is known.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub bytes: u64,
    pub request_bytes: u64,
    pub arena: ArenaId,
    pub key: ArenaKey,
    pub fit: Fit,
}

/// A plain segment that serves nobody any more, on its way back to the driver or its source.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LeavingSegment {
    pub addresses: Range<u64>,
    pub pool: PoolId,
    pub is_small: bool,
}

/// The general pool's arenas for a stream that allocated lately.
#[derive(Clone, Copy)]
struct Shortcut {
    handle: Stream,
    small: ArenaId,
    large: ArenaId,
}

pub struct Books {
    pub config: Config,
    pub device: Arc<dyn Device>,
    /// What pages must be multiples of; `None` if the device has none.
    pub page_unit_bytes: Option<u64>,
    pub heap: Heap,
    pub pages: PageTable,
    pub windows: Windows,
    pub leaving: Vec<LeavingSegment>,
    pub order: Order,
    pub pending: PendingFrees,
    pub private: PrivatePools,
    pub budget: Budget,
    pub ration: Ration,
    pub tally: Tally,
    /// The figures that only misses change.
    pub stats: Stats,
    pub announcer: Announcer,
    /// Newest first. Empty whenever an allocation has more to do than take a block.
    shortcuts: [Option<Shortcut>; 4],
    /// Requests up to this size are touched by neither `roundup_power2_divisions` nor `max_split_size_mb`.
    plain_request_bytes_max: u64,
    large_fit: Fit,
    /// While pages pass between streams: when the next barrier is due, and when to stop.
    barrier_due: Moment,
    barriers_end: Moment,
}

impl Books {
    pub fn new(device: Arc<dyn Device>, config: Config) -> DeviceResult<Self> {
        let (heap, pages, windows, leaving, pending, private, ration, tally, stats, announcer) =
            Default::default();
        let mut books = Self {
            page_unit_bytes: device.granularity_bytes().map(|bytes| SLOT_UNIT_BYTES.next_multiple_of(bytes)),
            order: Order::new(device.clone()),
            budget: Budget::new(device.memory_info()?.total_bytes),
            config: Config::default(),
            device,
            heap,
            pages,
            windows,
            leaving,
            pending,
            private,
            ration,
            tally,
            stats,
            announcer,
            shortcuts: [None; 4],
            plain_request_bytes_max: 0,
            large_fit: Fit::NO_SPLIT,
            barrier_due: Moment::MAX,
            barriers_end: 0,
        };
        books.configure(config);
        Ok(books)
    }

    pub fn configure(&mut self, config: Config) {
        // A peer's streams may read our blocks too, and no event of ours covers them.
        let coverage =
            match (config.share_streams && self.pages.peers().is_empty(), config.captures_are_announced) {
                (true, false) => Coverage::KnownStreams,
                (true, true) if self.device.has_context_events() => Coverage::Context,
                _ => Coverage::DeviceWait,
            };
        self.order.configure(coverage, config.check_streams);
        self.budget.configure(&self.config, &config);
        self.plain_request_bytes_max = match config.max_split_size_bytes {
            _ if config.roundup_divisions.iter().any(|&divisions| divisions > 1) => 0,
            Some(bytes) => bytes.saturating_sub(ALIGNMENT_BYTES).min(REQUEST_BYTES_MAX),
            None => REQUEST_BYTES_MAX,
        };
        self.config = config;
        self.large_fit = Fit::new(Class::Large, self.is_expandable(PoolId::GENERAL), &self.config);
        self.clear_shortcuts();
    }

    pub fn held_bytes(&self) -> u64 {
        self.stats.reserved_bytes.all.current
    }

    pub fn clear_shortcuts(&mut self) {
        self.shortcuts = [None; 4];
    }

    fn is_expandable(&self, pool: PoolId) -> bool {
        self.page_unit_bytes.is_some() && self.private.is_expandable(pool, self.config.expandable_segments)
    }

    pub fn fit(&self, key: ArenaKey) -> Fit {
        let may_split = key.is_expandable || !self.private.rules(key.pool).no_split;
        if may_split { Fit::new(key.class, key.is_expandable, &self.config) } else { Fit::NO_SPLIT }
    }

    /// Where the program sees a block.
    pub fn address_of(&self, id: BlockId) -> u64 {
        self.windows.address_of(id).unwrap_or(self.heap.blocks()[id].address)
    }

    pub fn find_live(&self, address: u64) -> Option<BlockId> {
        self.heap.find_live(address).or_else(|| self.windows.find_live(address))
    }
}

//! Everything behind the pool's lock, and the calls that are served from it alone.
//!
//! Nothing here maps memory or waits for the device. Each part keeps its own invariants behind private fields;
//! this folder ties them together.

mod allocate;
mod free;
mod orphans;

use std::ops::Range;
use std::sync::{Arc, Weak};

use rustc_hash::FxHashMap;

use super::announcer::Announcer;
use super::budget::Budget;
use super::heap::{ArenaId, ArenaKey, BlockId, Class, Fit, Heap, SLOT_UNIT_BYTES};
use super::pages::PageTable;
use super::tally::Tally;
use crate::allocators::config::Config;
use crate::allocators::interface::{ALIGNMENT_BYTES, PoolId, REQUEST_BYTES_MAX, Stats};
use crate::allocators::order::{Moment, Named, Order, StreamId};
use crate::allocators::private::PrivatePools;
use crate::device::{Device, Stream};
use crate::support::thread::ExitHook;

/// An allocation, once its size is rounded and its arena is known.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub bytes: u64,
    pub request_bytes: u64,
    pub stream: Named,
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

/// The general pool's arenas for a trusted stream that allocated lately.
#[derive(Clone, Copy)]
struct Shortcut {
    handle: Stream,
    small: ArenaId,
    large: ArenaId,
}

pub struct Books {
    pub config: Config,
    /// What pages must be multiples of; `None` if the device has none.
    pub page_unit_bytes: Option<u64>,
    /// False once a reservation has failed, until the cache is emptied.
    has_addresses: bool,
    pub heap: Heap,
    pub pages: PageTable,
    pub leaving: Vec<LeavingSegment>,
    pub order: Order,
    /// By address, the freed blocks that wait for other streams, with the moment that their memory then gets.
    pub pending: FxHashMap<u64, (BlockId, Moment)>,
    pub private: PrivatePools,
    pub budget: Budget,
    pub tally: Tally,
    /// The figures that only misses change.
    pub stats: Stats,
    pub announcer: Announcer,
    /// Newest first. Empty whenever an allocation has more to do than take a block.
    shortcuts: [Option<Shortcut>; 4],
    /// The same for a stream that each allocation checks first: by its id, and whether the block is small.
    checked_shortcuts: FxHashMap<(StreamId, bool), ArenaId>,
    /// Requests up to this size are touched by neither `roundup_power2_divisions` nor `max_split_size_mb`.
    plain_request_bytes_max: u64,
    large_fit: Fit,
}

impl Books {
    pub fn new(
        device: Arc<dyn Device>,
        device_bytes: u64,
        config: Config,
        exit_hook: Weak<dyn ExitHook>,
    ) -> Self {
        let (heap, pages, leaving, pending, private, tally, stats, announcer) = Default::default();
        let mut books = Self {
            config: Config::default(),
            page_unit_bytes: device.granularity_bytes().map(|bytes| SLOT_UNIT_BYTES.next_multiple_of(bytes)),
            has_addresses: true,
            heap,
            pages,
            leaving,
            order: Order::new(device, Some(exit_hook)),
            pending,
            private,
            budget: Budget::new(device_bytes),
            tally,
            stats,
            announcer,
            shortcuts: [None; 4],
            checked_shortcuts: FxHashMap::default(),
            plain_request_bytes_max: 0,
            large_fit: Fit::NO_SPLIT,
        };
        books.configure(config);
        books
    }

    pub fn configure(&mut self, config: Config) {
        self.order.configure(&config);
        self.budget.configure(&self.config, &config);
        self.plain_request_bytes_max = match config.max_split_size_bytes {
            _ if config.roundup_divisions.iter().any(|&divisions| divisions > 1) => 0,
            Some(bytes) => bytes.saturating_sub(ALIGNMENT_BYTES).min(REQUEST_BYTES_MAX),
            None => REQUEST_BYTES_MAX,
        };
        self.config = config;
        self.set_has_addresses(self.has_addresses);
    }

    pub fn set_has_addresses(&mut self, has_addresses: bool) {
        self.has_addresses = has_addresses;
        self.large_fit = Fit::new(Class::Large, self.is_expandable(PoolId::GENERAL), &self.config);
        self.clear_shortcuts();
    }

    pub fn held_bytes(&self) -> u64 {
        self.stats.reserved_bytes.all.current
    }

    pub fn clear_shortcuts(&mut self) {
        self.shortcuts = [None; 4];
        self.checked_shortcuts.clear();
    }

    pub fn release_destroyed_graphs(&mut self) {
        self.private.release_destroyed_graphs(&mut self.order);
    }

    pub fn fit(&self, key: ArenaKey) -> Fit {
        let may_split = key.is_expandable || !self.private.rules(key.pool).no_split;
        if may_split { Fit::new(key.class, key.is_expandable, &self.config) } else { Fit::NO_SPLIT }
    }
}

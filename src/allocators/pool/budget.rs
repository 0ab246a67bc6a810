//! How much the pool may hold, and how hard it tries to hold less.

use super::heap::SLOT_UNIT_BYTES;
use crate::allocators::config::Config;
use crate::device::MemoryInfo;
use crate::support::units::MIB;

/// Held memory may pass its budget by this much, so that a small job is not squeezed.
const SLACK_BYTES: u64 = 16 * MIB;
/// Each gap between live blocks strands about a page. On the recordings PyTorch's pages strand up to 1.3%, so a
/// budget below about twice that gets smaller ones.
const WASTE_OF_FULL_PAGES: f64 = 0.03;

// With `max_waste` unset. These were fitted to the recordings and to `tests/promise`.

/// Memory that nobody lacks is not worth a driver call, so pages move only once this share of the room is held.
const ROOMY_SHARE: f64 = 0.7;
/// Pages move once this share is wasted, which is about what live blocks strand anyway.
const DEFAULT_WASTE: f64 = 0.012;
/// A slot that has lost a page and is wanted again shows that the job needs both, so it may waste more.
const CONTESTED_WASTE: f64 = 0.04;
/// A stream soon wants its own gaps again. They give up pages only to a block that is this many times the mean, as
/// logits are, and that saves this much: such a block is rare and brief, so its pages are back in time.
const OUTSIZED_FACTOR: u64 = 28;
const OUTSIZED_SAVING_BYTES_MIN: u64 = 448 * MIB;
/// To map a page and open it. A miss moves pages only if the ration can pay for all that it wants.
const CALLS_PER_MOVE: f64 = 2.0;
/// Every page that is saved may have to be created later, when PyTorch makes no calls. This bounds that debt.
const SAVED_PAGES_MAX: u64 = 200;

/// What a miss may do with idle pages, in place of creating new ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Allowance {
    /// This much is created before any page moves.
    pub create_bytes: u64,
    /// How many pages may go where they need a new mapping.
    pub moves_max: usize,
    /// Whether they may come from the stream's own gaps, and *early*: before the host has seen their work finish,
    /// so that the aliases which they leave cannot be unmapped yet.
    pub moves_freely: bool,
    /// Whether the miss must be served this way, whatever it costs.
    pub insists: bool,
}

impl Allowance {
    pub fn insisting(create_bytes: u64) -> Self {
        Self { create_bytes, moves_max: usize::MAX, moves_freely: true, insists: true }
    }
}

pub struct Budget {
    device_bytes: u64,
    /// The user's two limits.
    share_bytes: u64,
    fixed_limit_bytes: u64,
    /// What the pool held and the driver had free, when it was last asked.
    device_room_bytes: u64,
    max_waste: Option<Option<f64>>,
    collection_threshold: Option<f64>,
    /// The peak of live and pending blocks since the cache was emptied.
    active_bytes_peak: u64,
    /// What was held beyond PyTorch's figure when the cache was last emptied.
    surplus_bytes: u64,
    /// The most that PyTorch would have held since then, plus the surplus.
    ceiling_bytes: u64,
}

impl Budget {
    pub fn new(device_bytes: u64) -> Self {
        Self {
            device_bytes,
            share_bytes: u64::MAX,
            fixed_limit_bytes: u64::MAX,
            device_room_bytes: device_bytes,
            max_waste: None,
            collection_threshold: None,
            active_bytes_peak: 0,
            surplus_bytes: 0,
            ceiling_bytes: 0,
        }
    }

    /// A fraction from [`Self::set_fraction`] outlasts settings that leave it as it was.
    pub fn configure(&mut self, old: &Config, new: &Config) {
        (self.max_waste, self.collection_threshold) = (new.max_waste, new.garbage_collection_threshold);
        self.fixed_limit_bytes = new.memory_limit_bytes.unwrap_or(u64::MAX);
        if new.memory_fraction != old.memory_fraction {
            self.set_fraction(new.memory_fraction);
        }
    }

    pub fn set_fraction(&mut self, fraction: f64) {
        self.share_bytes =
            if fraction < 1.0 { (self.device_bytes as f64 * fraction).round() as u64 } else { u64::MAX };
    }

    pub fn device_bytes(&self) -> u64 {
        self.device_bytes
    }

    /// Only a limit that the user has set is judged by the pool's own count. A private pool's source may have
    /// unmapped memory that still counts as held, so the device's room is the driver's to say.
    pub fn user_limit_bytes(&self) -> u64 {
        self.share_bytes.min(self.fixed_limit_bytes)
    }

    pub fn limit_bytes(&self) -> u64 {
        self.user_limit_bytes().min(self.device_bytes)
    }

    /// The most that could be held.
    pub fn capacity_bytes(&self) -> u64 {
        self.user_limit_bytes().min(self.device_room_bytes)
    }

    pub fn note_memory(&mut self, info: MemoryInfo, held_bytes: u64) {
        self.device_room_bytes = held_bytes.saturating_add(info.free_bytes);
    }

    #[inline(always)]
    pub fn note_active(&mut self, active_bytes: u64) {
        self.active_bytes_peak = self.active_bytes_peak.max(active_bytes);
    }

    pub fn ceiling_bytes(&self) -> u64 {
        self.ceiling_bytes
    }

    pub fn note_nominal(&mut self, nominal_bytes: u64) {
        self.ceiling_bytes = self.ceiling_bytes.max(nominal_bytes + self.surplus_bytes);
    }

    /// What is held now is what could not be given back.
    pub fn note_released(&mut self, held_bytes: u64, nominal_bytes: u64) {
        self.surplus_bytes = held_bytes.saturating_sub(nominal_bytes);
        self.note_nominal(nominal_bytes);
    }

    /// The program has emptied the cache, so what follows is held to its own peak.
    pub fn start_stage(&mut self, active_bytes: u64, held_bytes: u64, nominal_bytes: u64) {
        (self.active_bytes_peak, self.ceiling_bytes) = (active_bytes, 0);
        self.note_released(held_bytes, nominal_bytes);
    }

    /// The size of a new segment's slots for large blocks, before the driver's rounding.
    pub fn slot_bytes(&self, pytorch_page_bytes: u64) -> u64 {
        let share = self.max_waste.flatten().map_or(1.0, |waste| (waste / WASTE_OF_FULL_PAGES).min(1.0));
        let bytes = (pytorch_page_bytes as f64 * share) as u64;
        (bytes / SLOT_UNIT_BYTES).clamp(1, 1024) * SLOT_UNIT_BYTES
    }

    /// By how much `held_bytes` passes `garbage_collection_threshold`.
    pub fn garbage_bytes(&self, held_bytes: u64) -> u64 {
        let level_bytes = self.collection_threshold.map(|share| (self.limit_bytes() as f64 * share) as u64);
        level_bytes.map_or(0, |level_bytes| held_bytes.saturating_sub(level_bytes))
    }

    fn create_bytes(&self, waste: f64, need: Need) -> u64 {
        let peak_bytes = self.active_bytes_peak.max(need.active_bytes + need.block_bytes);
        ((peak_bytes as f64 * (1.0 + waste)) as u64 + SLACK_BYTES).saturating_sub(need.held_bytes)
    }

    /// `spare_calls` is what the ration has left.
    pub fn allowance(&self, need: Need, spare_calls: f64) -> Allowance {
        match self.max_waste {
            Some(Some(waste)) => Allowance::insisting(self.create_bytes(waste, need)),
            Some(None) => Allowance { create_bytes: u64::MAX, ..Allowance::default() },
            None => self.default_allowance(need, spare_calls),
        }
    }

    fn default_allowance(&self, need: Need, spare_calls: f64) -> Allowance {
        let waste = if need.is_contested { CONTESTED_WASTE } else { DEFAULT_WASTE };
        let roomy_bytes = (self.capacity_bytes() as f64 * ROOMY_SHARE) as u64;
        let create_bytes =
            (self.create_bytes(waste, need) + SLACK_BYTES).max(roomy_bytes.saturating_sub(need.held_bytes));
        let saving_bytes = need.missing_bytes.saturating_sub(create_bytes);
        if spare_calls <= CALLS_PER_MOVE * (saving_bytes / need.slot_bytes).max(1) as f64 {
            return Allowance { create_bytes, ..Allowance::default() };
        }
        let saved_bytes = need.nominal_bytes.saturating_sub(need.held_bytes + need.missing_bytes);
        Allowance {
            create_bytes,
            moves_max: SAVED_PAGES_MAX.saturating_sub(saved_bytes / need.slot_bytes) as usize,
            moves_freely: need.block_bytes / OUTSIZED_FACTOR >= need.mean_block_bytes
                && saving_bytes > OUTSIZED_SAVING_BYTES_MIN,
            insists: false,
        }
    }
}

/// What a block lacks, and what the pool has.
#[derive(Clone, Copy, Debug)]
pub struct Need {
    pub active_bytes: u64,
    pub held_bytes: u64,
    pub nominal_bytes: u64,
    pub block_bytes: u64,
    /// Of all the large blocks so far.
    pub mean_block_bytes: u64,
    pub missing_bytes: u64,
    pub slot_bytes: u64,
    /// Whether a slot lacks its page because that has moved.
    pub is_contested: bool,
}

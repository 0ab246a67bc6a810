//! The order of a miss.

use super::pages::{Outcome, PagePlan, Room, plan_pages};
use super::release::Release;
use crate::allocators::interface::{PoolId, segment_bytes};
use crate::allocators::pool::books::{Books, Request};
use crate::allocators::pool::heap::{ArenaKey, BlockId, Class, Fit, Place};
use crate::support::units::{GIB, MIB};

/// All reserved addresses together never exceed this, an eighth of a 47-bit address space.
pub const ADDRESS_BYTES_MAX: u64 = 16384 * GIB;
/// A segment gets PyTorch's 9/8 of the device, or this part of what is left of the first half of that.
const SEGMENTS_PER_ADDRESS_SPACE: u64 = 32;
/// The least segment, in slots. It leaves room for over 11,000 private pools.
const SEGMENT_SLOTS_MIN: u64 = 32;
/// Windows hold no memory, so they are cleared away only once there are this many.
const WINDOWS_KEPT: usize = 64;

/// One thing for a miss to do, after which it asks again.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// Hand out the start of this free block. That ends the miss.
    Take(BlockId, Fit),
    /// The same, once it has these pages.
    Back(PagePlan),
    /// Put up a barrier, and poll.
    Observe,
    AskForRoom,
    /// Put the vacant addresses that follow this block to use.
    Grow(BlockId),
    /// PyTorch would run out here, so follow it: complete the pending frees, and make the idle slots vacant.
    Trim,
    /// Reserve `bytes`, or as little as `bytes_min`, for a segment with such slots, or else for a window.
    Reserve {
        bytes: u64,
        bytes_min: u64,
        slot_bytes: Option<u64>,
    },
    AddPlainSegment(u64),
    ClearWindows,
    /// `garbage_collection_threshold`.
    Collect(Release),
    /// Release what has finished already and is no use where it is.
    ReleaseFinished(Release),
    Wait,
    ReleaseAll(Release),
    /// See whether the driver would give this much after all.
    Probe(u64),
    Fail,
}

/// What a miss has done so far.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tried {
    pub observe: bool,
    pub ask_for_room: bool,
    pub trim: bool,
    pub clear_windows: bool,
    pub collect: bool,
    pub release_finished: bool,
    pub wait: bool,
    pub release_all: bool,
    pub probe: bool,
    /// Whether the probe showed the driver's figure to be too low, as where it counts the host's file cache as used.
    pub distrusts_figure: bool,
    /// How often the driver has been out of memory since the last remedy.
    pub refusals: u8,
    /// How much it gave before the last refusal.
    pub granted_bytes: u64,
}

pub fn next_step(books: &Books, request: &Request, place: Place, tried: &Tried) -> Step {
    let Request { bytes, key, fit, .. } = *request;
    let (held_bytes, limit_bytes) = (books.held_bytes(), books.budget.user_limit_bytes());
    let capacity_bytes = if tried.distrusts_figure { limit_bytes } else { books.budget.capacity_bytes() };
    let addresses = match place {
        Place::Block(id) => books.heap.blocks()[id].address..books.heap.blocks()[id].address + bytes,
        _ => 0..0,
    };

    // 1. The cache has it after all.
    if let Place::Block(id) = place
        && books.is_backed(addresses.clone())
    {
        return Step::Take(id, fit);
    }

    // 2. Nothing that the pool could do would help.
    if !tried.ask_for_room && (addresses.is_empty() || tried.refusals > 0) {
        return Step::AskForRoom;
    }
    let least_bytes = books.tally.live_bytes() + bytes;
    // A pool's own source may have memory that the driver's figure knows nothing of.
    let trusts_figure = tried.ask_for_room && !books.private.has_source(key.pool);
    let most_bytes = if trusts_figure { capacity_bytes } else { limit_bytes };
    if least_bytes > most_bytes {
        match books.page_unit_bytes {
            // A stream callback may be about to free live blocks.
            _ if bytes <= most_bytes && !tried.wait => return Step::Wait,
            _ if least_bytes > limit_bytes => return Step::Fail,
            Some(_) if !tried.probe => return Step::Probe(least_bytes.saturating_sub(held_bytes)),
            None if bytes <= books.budget.device_bytes() => {}
            _ => return Step::Fail,
        }
    }

    // 3. The user has asked for idle memory to be given back before the pool grows.
    if !tried.observe && key.is_expandable {
        return Step::Observe;
    }
    let garbage_bytes = books.budget.garbage_bytes(held_bytes + bytes);
    if garbage_bytes > 0 && !tried.collect && (!addresses.is_empty() || !key.is_expandable) {
        let (count_max, kept_addresses) = (books.ration.collectable_pages(), addresses);
        return Step::Collect(Release {
            bytes_max: garbage_bytes,
            count_max,
            kept_addresses,
            ..Release::IDLE
        });
    }

    // 4. Addresses, as PyTorch would choose them, and then memory behind them.
    let mut kept_page_bytes = None;
    match place {
        _ if tried.refusals > 1 => {}
        _ if !key.is_expandable => {
            let sizes = [segment_bytes(bytes, &books.config), bytes.next_multiple_of(2 * MIB)];
            let fits = |size: &u64| (bytes..=limit_bytes.saturating_sub(held_bytes)).contains(size);
            let is_worth_trying = |size: &u64| tried.refusals == 0 || (tried.release_all && *size < sizes[0]);
            if let Some(size) = sizes.into_iter().filter(fits).find(is_worth_trying) {
                return Step::AddPlainSegment(size);
            }
        }
        Place::Nowhere => {
            let slot_bytes = new_slot_bytes(books, key);
            let bytes_min = bytes.next_multiple_of(slot_bytes);
            if !tried.trim && would_run_out(books, request, bytes_min, capacity_bytes) {
                return Step::Trim;
            }
            let bytes = new_segment_bytes(books, slot_bytes).max(bytes_min);
            return Step::Reserve { bytes, bytes_min, slot_bytes: Some(slot_bytes) };
        }
        Place::Gap { first, growth_bytes } => {
            let must_trim = !tried.trim && would_run_out(books, request, growth_bytes, capacity_bytes);
            return if must_trim { Step::Trim } else { Step::Grow(first) };
        }
        Place::Block(id) => {
            if books.windows.len() >= WINDOWS_KEPT && !tried.clear_windows {
                return Step::ClearWindows;
            }
            // Sooner than hold more than PyTorch ever would have, the pool waits for the device, as PyTorch did.
            let most_bytes =
                if tried.wait { capacity_bytes } else { capacity_bytes.min(books.budget.ceiling_bytes()) };
            let granted_bytes = if tried.refusals > 0 { tried.granted_bytes } else { u64::MAX };
            let room_bytes = most_bytes.saturating_sub(held_bytes).min(granted_bytes);
            for may_cut_short in [false, true].into_iter().filter(|&is_cut| !is_cut || tried.release_all) {
                match plan_pages(
                    books,
                    request,
                    id,
                    Room { bytes: room_bytes, is_final: tried.wait, may_cut_short },
                ) {
                    Outcome::Plan(plan) => return Step::Back(plan),
                    Outcome::Window(bytes) => {
                        return Step::Reserve { bytes, bytes_min: bytes, slot_bytes: None };
                    }
                    Outcome::Wait => return Step::Wait,
                    Outcome::NoRoom if !tried.ask_for_room => return Step::AskForRoom,
                    Outcome::NoRoom => {}
                }
            }
            let slot_bytes = books.heap.segment(books.heap.blocks()[id].segment).slots().slot_bytes();
            kept_page_bytes = Some(slot_bytes).filter(|_| books.config.move_pages);
        }
    }

    // 5. Remedies, the cheapest first. After each, step 4 gets another try.
    if let Some((id, fit)) = borrowable(books, request) {
        Step::Take(id, fit)
    } else if !tried.release_finished {
        Step::ReleaseFinished(Release {
            bytes_max: bytes,
            kept_page_bytes,
            kept_addresses: addresses,
            ..Release::IDLE
        })
    } else if !tried.wait {
        Step::Wait
    } else if !tried.release_all {
        let pool = Some(key.pool).filter(|&pool| books.private.yields_to_itself(pool));
        Step::ReleaseAll(Release { pool, ..Release::EVERYTHING })
    } else if !tried.probe && key.is_expandable && tried.refusals == 0 && capacity_bytes < limit_bytes {
        Step::Probe(capacity_bytes.saturating_sub(held_bytes) + 1)
    } else {
        Step::Fail
    }
}

/// PyTorch checks a limit against the size of a plain segment, whatever it maps.
fn would_run_out(books: &Books, request: &Request, growth_bytes: u64, capacity_bytes: u64) -> bool {
    let nominal_bytes = books.heap.nominal_bytes();
    nominal_bytes + growth_bytes > capacity_bytes
        || nominal_bytes + segment_bytes(request.bytes, &books.config) > books.budget.user_limit_bytes()
}

fn new_slot_bytes(books: &Books, key: ArenaKey) -> u64 {
    let bytes =
        if key.class == Class::Small { 1 } else { books.budget.slot_bytes(books.config.large_segment_bytes) };
    bytes.next_multiple_of(books.page_unit_bytes.unwrap_or(1))
}

fn new_segment_bytes(books: &Books, slot_bytes: u64) -> u64 {
    let spare_bytes = (ADDRESS_BYTES_MAX / 2).saturating_sub(books.stats.address_space_bytes);
    let bytes = (books.budget.device_bytes() / 8 * 9).min(spare_bytes / SEGMENTS_PER_ADDRESS_SPACE);
    bytes.div_ceil(slot_bytes).max(SEGMENT_SLOTS_MIN) * slot_bytes
}

/// A block of a `use_on_oom` pool, for a request of the general pool.
fn borrowable(books: &Books, request: &Request) -> Option<(BlockId, Fit)> {
    let lenders = books.private.lenders().take_while(|_| request.key.pool == PoolId::GENERAL);
    let mut keys = lenders
        .flat_map(|pool| [false, true].map(|is_expandable| ArenaKey { pool, is_expandable, ..request.key }));
    keys.find_map(|key| {
        let fit = books.fit(key);
        let id = books.heap.best_fit(books.heap.find_arena(key)?, request.bytes, fit)?;
        books.heap.is_ready(id, request.bytes).then_some((id, fit))
    })
}

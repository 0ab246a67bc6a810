//! Chooses a site for a missed request, and the pages that fill the gaps there. It moves nothing.

use std::collections::VecDeque;
use std::ops::Range;

use rustc_hash::FxHashSet;

use super::idle::{Donor, IdleBlocks};
use super::sites::Site;
use super::table::PageId;
use crate::allocators::pool::engine::Engine;
use crate::allocators::pool::heap::BlockId;
use crate::allocators::pool::miss::Demand;
use crate::support::units::MIB;

/// How many of the cheapest sites are planned in full.
const SITES_TRIED_MAX: usize = 16;
/// Where the budget allows, a run of modest requests shares one page rather than paying for one each.
const LARGE_PAGE_BYTES_MIN: u64 = 4 * MIB;

#[derive(Clone, Copy)]
pub enum Source {
    Create,
    Move(Donor),
    /// The page has an alias at the step's address already.
    Revive(Donor),
}

pub struct Step {
    pub address: u64,
    pub bytes: u64,
    pub source: Source,
}

impl Step {
    pub fn range(&self) -> Range<u64> {
        self.address..self.address + self.bytes
    }

    pub fn donor(&self) -> Option<Donor> {
        match self.source {
            Source::Create => None,
            Source::Move(donor) | Source::Revive(donor) => Some(donor),
        }
    }
}

/// Pages for every gap under a request, by address.
pub struct Plan {
    pub site: Site,
    pub steps: Vec<Step>,
    pub created_bytes: u64,
}

impl Engine {
    /// The best plan within the arena's present addresses. It may create more than the demand has room for.
    pub(super) fn plan(&mut self, demand: Demand, may_move: bool) -> Option<Plan> {
        let arena = self.heap.lane(demand.lane).arena;
        let gaps: Vec<BlockId> = self.heap.arenas[arena].vacant.values().copied().collect();
        let idle = if may_move { self.idle_blocks(demand) } else { IdleBlocks::default() };
        let mut sites: Vec<Site> = gaps.iter().filter_map(|&gap| self.site_at(gap, demand)).collect();
        sites.sort_by_cached_key(|site| self.unmapped_bytes(site, &idle));
        sites.truncate(SITES_TRIED_MAX);
        // Last comes a site that nothing can obstruct.
        sites.extend(gaps.iter().rev().find_map(|&gap| self.clear_site(gap, demand)));

        let mut best: Option<Plan> = None;
        for site in sites {
            let Some(plan) = self.plan_site(site, demand, &idle) else { continue };
            if plan.created_bytes <= demand.budget_room_bytes {
                return Some(plan);
            }
            best = best.into_iter().chain([plan]).min_by_key(|plan| plan.created_bytes);
        }
        best
    }

    /// Pages end where the request does, as far as they can: the same block is likely to come again, and its
    /// pages can then move without stranding any.
    fn new_page_bytes(&self, demand: Demand, wanted_bytes: u64) -> u64 {
        let granularity_bytes = self.pages.granularity_bytes;
        let bytes =
            if self.heap.lane(demand.lane).is_small { 0 } else { wanted_bytes.max(LARGE_PAGE_BYTES_MIN) };
        (bytes.min(self.budget.page_bytes_max(demand.bytes)) / granularity_bytes).max(1) * granularity_bytes
    }

    /// Fills each gap page by page: with a page that has an alias there, else with a new one within the
    /// budget, else with an idle one, else with a new one anyway. `None` if an alias that may still be in
    /// use is in the way.
    fn plan_site(&mut self, site: Site, demand: Demand, idle: &IdleBlocks) -> Option<Plan> {
        let gaps: Vec<Range<u64>> = self.gaps_of(&site).collect();
        let mut plan = Plan { site, steps: Vec::new(), created_bytes: 0 };
        let mut donors: Option<VecDeque<Donor>> = None;
        let mut taken: FxHashSet<PageId> = FxHashSet::default();
        for gap in gaps {
            let (mut address, end) = (gap.start, gap.end.min(plan.site.addresses.end));
            while address < end {
                let space_bytes = gap.end - address;
                let wanted_bytes = (end - address).next_multiple_of(self.pages.granularity_bytes);
                let revived = self.pages.mappings.get(&address).and_then(|alias| self.revivable(alias, idle));
                let step = match revived {
                    Some(donor) if !self.is_under(&plan.site, donor.block) && taken.insert(donor.page) => {
                        Step { address, bytes: donor.bytes, source: Source::Revive(donor) }
                    }
                    _ => {
                        let bytes = self.new_page_bytes(demand, wanted_bytes).min(space_bytes);
                        let step = if plan.created_bytes + bytes <= demand.budget_room_bytes {
                            Step { address, bytes, source: Source::Create }
                        } else {
                            let donors = donors.get_or_insert_with(|| self.donors(&plan.site, idle));
                            match take_donor(donors, &mut taken, wanted_bytes, space_bytes) {
                                Some(donor) => {
                                    Step { address, bytes: donor.bytes, source: Source::Move(donor) }
                                }
                                None => {
                                    Step { address, bytes: bytes.min(wanted_bytes), source: Source::Create }
                                }
                            }
                        };
                        let in_the_way: Vec<_> = self.pages.overlapping(step.range()).collect();
                        in_the_way.iter().all(|(_, alias)| self.may_unmap(alias)).then_some(step)?
                    }
                };
                plan.created_bytes += if step.donor().is_none() { step.bytes } else { 0 };
                address += step.bytes;
                plan.steps.push(step);
            }
        }
        Some(plan)
    }
}

/// Takes the first page that is no larger than what is wanted, or else the smallest that there is space for.
fn take_donor(
    donors: &mut VecDeque<Donor>,
    taken: &mut FxHashSet<PageId>,
    wanted_bytes: u64,
    space_bytes: u64,
) -> Option<Donor> {
    let usable = || {
        donors
            .iter()
            .enumerate()
            .filter(|(_, donor)| donor.bytes <= space_bytes && !taken.contains(&donor.page))
    };
    let (index, _) = usable()
        .find(|(_, donor)| donor.bytes <= wanted_bytes)
        .or_else(|| usable().min_by_key(|(_, donor)| donor.bytes))?;
    donors.remove(index).inspect(|donor| _ = taken.insert(donor.page))
}

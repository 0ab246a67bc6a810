//! Sends moved pages home, so that a training loop settles.
//!
//! A move leaves a gap. If the gap stayed, the next step would be laid out around it, miss somewhere else
//! and move other pages, for ever. With the pages back, the step repeats exactly, and its miss finds the
//! aliases that the last one left. Neither direction then costs a driver call.

use super::idle::Donor;
use super::plan::{Plan, Source, Step};
use super::table::Loan;
use crate::allocators::pool::engine::Engine;

impl Engine {
    /// Remembers where a plan's pages are leaving from, unless they are away from home already.
    pub(super) fn note_loans(&mut self, plan: &Plan) {
        for step in &plan.steps {
            let Some(donor) = step.donor() else { continue };
            let class = self.heap.arenas[self.heap.lane(self.heap.blocks[donor.block].lane).arena].class;
            let loan = self.pages.loans.entry(donor.page).or_insert(Loan {
                home: donor.address,
                class,
                is_new: false,
            });
            loan.is_new |= matches!(step.source, Source::Move(_));
        }
        self.budget.schedule_review(!self.pages.loans.is_empty());
    }

    /// Returns every idle page to its home.
    #[cold]
    pub fn return_loans(&mut self) {
        let idle = self.sorted_by_address(self.large_free_blocks());
        let revival = |loan: &Loan| {
            let donor = self.revivable(&self.pages.mappings[&loan.home], &idle)?;
            Some((*loan, donor, self.heap.stream_of(donor.block), self.heap.blocks[donor.block].tick()))
        };
        let mut revivals: Vec<_> = self.pages.loans.values().filter_map(revival).collect();
        revivals.sort_unstable_by_key(|(loan, ..)| loan.home);

        let mut donors: Vec<Donor> = revivals.iter().map(|&(_, donor, ..)| donor).collect();
        self.vacate(&mut donors);
        // Each page stays with the stream that used it last, so nothing needs ordering.
        let runs = revivals.chunk_by(|(low, donor, low_stream, _), (high, _, high_stream, _)| {
            let starts_a_range = self.pages.ranges.contains_key(&high.home);
            low.home + donor.bytes == high.home && !starts_a_range && low_stream == high_stream
        });
        for run in runs.collect::<Vec<_>>() {
            let (first, _, stream, _) = run[0];
            let (bytes, tick) = run
                .iter()
                .fold((0, 0), |(bytes, last), (_, donor, _, tick)| (bytes + donor.bytes, last.max(*tick)));
            if run.iter().any(|(loan, ..)| loan.is_new) {
                self.streams.fence(stream, tick);
            }
            self.occupy(
                first.home..first.home + bytes,
                self.general_lanes[stream][first.class as usize],
                tick,
            );
        }
        self.budget.schedule_review(!self.pages.loans.is_empty());
    }

    /// Fences the addresses that pages are newly leaving. By the time those are wanted for other pages,
    /// the fence has usually passed, and they can be unmapped without a wait.
    pub(super) fn fence_departures(&mut self, steps: &[Step]) {
        for step in steps {
            if let Source::Move(donor) = step.source {
                self.streams.fence(self.heap.stream_of(donor.block), self.heap.blocks[donor.block].tick());
            }
        }
    }
}

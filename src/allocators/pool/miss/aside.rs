//! Emptying the cache at a moment that the program did not choose.
//!
//! The device may be waiting for the program, whose next miss waits for the turn. So no wait here holds the turn.

use super::plan::{Patience, Plan};
use super::release::Emptied;
use super::turn::Turn;
use crate::allocators::error::Result;
use crate::allocators::order::HostWait;
use crate::allocators::pool::books::Books;
use crate::allocators::pool::inspect;
use crate::allocators::pool::locks::Shared;

/// One for fences, and one for the device.
const WAITS_MAX: usize = 2;

/// It stops if the program allocates or begins a capture meanwhile.
pub fn empty_aside(shared: &Shared, what: Emptied) -> Result<()> {
    let allocations = |books: &mut Books| inspect::stats(books).allocated_blocks.all.increased;
    let allocations_before = allocations(&mut shared.books());
    let mut patience = Patience::None;
    for waits in 0..=WAITS_MAX {
        let wait = Turn::run(shared, |turn| -> Result<_> {
            let mut books = turn.books();
            if allocations(&mut books) != allocations_before || books.order.may_be_capturing() {
                return Ok(None);
            }
            books.release_destroyed_graphs();
            books.complete_finished_frees();
            books.order.poll_all();
            turn.give_back(books, what, patience)?;
            Ok((waits < WAITS_MAX).then(|| turn.books().wait_to_empty(what)).flatten())
        })?;
        let Some(wait) = wait else { break };
        wait.make()?;
        patience = if wait.is_device_wide() { Patience::Frees } else { Patience::None };
        let mut books = shared.books();
        books.stats.host_waits += 1;
        books.order.note_wait(wait);
    }
    Ok(())
}

impl Books {
    /// Fences come first: while one is unfinished, a wait for the whole device would be long.
    fn wait_to_empty(&mut self, what: Emptied) -> Option<HostWait> {
        let mut plan = Plan::for_emptying(self, what, Patience::Device);
        let is_left = !plan.host_waits.is_empty() || !plan.segments.is_empty() || self.order.has_pending();
        plan.host_waits.retain(|&last_use| self.order.has_fence(last_use));
        if plan.host_waits.is_empty() {
            is_left.then(|| self.order.wait_for_all(true))
        } else {
            Some(self.order.wait_for(&plan.host_waits))
        }
    }
}

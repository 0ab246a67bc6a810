//! How many driver calls the pool may spend on saving memory: it earns them by what PyTorch would spend.
//!
//! The promise allows a quarter more than PyTorch's calls, plus 200, both over a whole run and over its second half.
//! The margins here were fitted to the recordings and to `tests/promise`. They are well inside that, since a move
//! may have to be undone later, when there is no choice.

use std::collections::VecDeque;

use super::moment::Moment;

/// To create, map and open a page; to unmap and release it; to map, open and unmap it in a window.
const CALLS_TO_ADD_PAGE: f64 = 3.0;
const CALLS_TO_RELEASE_PAGE: f64 = 2.0;
const CALLS_PER_WINDOW_PAGE: f64 = 3.0;
const CALLS_PER_PYTORCH_CALL: f64 = 1.2;
/// Held back from the whole run's balance, so that a job of a few GiB moves nothing.
const RESERVE_CALLS: f64 = 150.0;
/// Of the promise's 200.
const FREE_CALLS: f64 = 100.0;
/// Garbage collection may account for this share of all calls. At 0.4, its knock-on costs doubled one recording's.
const COLLECTION_SHARE: f64 = 0.2;

#[derive(Default)]
pub struct Ration {
    calls: f64,
    pytorch_calls: f64,
    /// Counted against moves, although they were not made.
    surcharge_calls: f64,
    collection_calls: f64,
    /// The balance at some earlier moments, oldest first. Only the first is from the older half of all time.
    balances: VecDeque<(Moment, f64)>,
}

impl Ration {
    pub fn note_calls(&mut self, calls: usize, now: Moment) {
        self.calls += calls as f64;
        let balance = self.balance();
        match self.balances.back_mut() {
            Some((moment, last)) if now <= *moment + *moment / 64 => *last = balance,
            _ => self.balances.push_back((now, balance)),
        }
        while self.balances.get(1).is_some_and(|&(moment, _)| moment <= now / 2) {
            self.balances.pop_front();
        }
    }

    pub fn note_pytorch_pages(&mut self, added: usize, released: usize) {
        self.pytorch_calls += CALLS_TO_ADD_PAGE * added as f64 + CALLS_TO_RELEASE_PAGE * released as f64;
    }

    /// Its unmapping is still to come.
    pub fn note_window(&mut self, pages: usize) {
        self.surcharge_calls += pages as f64;
    }

    /// What is collected will probably be needed again.
    pub fn note_collected(&mut self, pages: usize) {
        self.collection_calls += (CALLS_TO_ADD_PAGE + CALLS_TO_RELEASE_PAGE) * pages as f64;
    }

    fn balance(&self) -> f64 {
        CALLS_PER_PYTORCH_CALL * self.pytorch_calls - self.calls - self.surcharge_calls
    }

    /// The calls that moves may spend now. A long run must not live off what it earned at its start, so the newer
    /// half of its life has to balance too.
    pub fn spare_calls(&self, now: Moment) -> f64 {
        let older = self.balances.iter().take_while(|&&(moment, _)| moment <= now / 2).last();
        let recent = self.balance() - older.map_or(0.0, |&(_, balance)| balance);
        (self.balance() - RESERVE_CALLS).min(recent + FREE_CALLS)
    }

    /// Whether the calls really made over the whole run would stay within the ration.
    pub fn can_afford_window(&self, pages: u64) -> bool {
        CALLS_PER_WINDOW_PAGE * pages as f64 <= self.balance() + self.surcharge_calls + FREE_CALLS
    }

    pub fn collectable_pages(&self) -> usize {
        let spare_calls = COLLECTION_SHARE * self.calls + FREE_CALLS / 2.0 - self.collection_calls;
        (spare_calls / (CALLS_TO_ADD_PAGE + CALLS_TO_RELEASE_PAGE)) as usize
    }
}

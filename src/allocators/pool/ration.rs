//! How many driver calls the pool may spend on saving memory: it earns them by what PyTorch would spend.

use std::collections::VecDeque;

use super::moment::Moment;

/// To create, map and open a page, and to unmap and release it.
const CALLS_TO_ADD_PAGE: f64 = 3.0;
const CALLS_TO_RELEASE_PAGE: f64 = 2.0;
/// Garbage collection may add this share to the calls. The user asked for it, so it gets more than moves do.
const COLLECTION_SHARE: f64 = 0.4;
const COLLECTION_CALLS_FREE: f64 = 100.0;

pub fn tune(name: &str, default: f64) -> f64 {
    thread_local!(static CACHE: std::cell::RefCell<std::collections::HashMap<String, f64>> = Default::default());
    CACHE.with_borrow_mut(|cache| match cache.get(name) {
        Some(&value) => value,
        None => *cache
            .entry(name.into())
            .or_insert(std::env::var(format!("STANDIN_T_{name}")).map_or(default, |v| v.parse().unwrap())),
    })
}

#[derive(Default)]
pub struct Ration {
    calls: f64,
    pytorch_calls: f64,
    collection_calls: f64,
    /// The balance at some earlier moments, oldest first. Only the first is from the older half of all time.
    balances: VecDeque<(Moment, f64)>,
}

impl Ration {
    pub fn note_calls(&mut self, calls: usize, now: Moment) {
        self.calls += calls as f64;
        self.remember(now);
    }

    pub fn note_pytorch_pages(&mut self, added: usize, released: usize) {
        self.pytorch_calls += CALLS_TO_ADD_PAGE * added as f64 + CALLS_TO_RELEASE_PAGE * released as f64;
    }

    /// What is collected will probably be needed again.
    pub fn note_collected(&mut self, pages: usize) {
        self.collection_calls += (CALLS_TO_ADD_PAGE + CALLS_TO_RELEASE_PAGE) * pages as f64;
    }

    fn balance(&self) -> f64 {
        (1.0 + tune("SHARE", 0.2)) * self.pytorch_calls - self.calls
    }

    fn remember(&mut self, now: Moment) {
        let balance = self.balance();
        match self.balances.back_mut() {
            Some((moment, last)) if now <= *moment + *moment / 64 => *last = balance,
            _ => self.balances.push_back((now, balance)),
        }
        while self.balances.get(1).is_some_and(|&(moment, _)| moment <= now / 2) {
            self.balances.pop_front();
        }
    }

    /// The calls that may be spent now. A long run must not live off what it earned at its start, so the newer
    /// half of its life has to balance too.
    pub fn spare_calls(&self, now: Moment) -> f64 {
        let older = self.balances.iter().take_while(|&&(moment, _)| moment <= now / 2).last();
        let recent = self.balance() - older.map_or(0.0, |&(_, balance)| balance);
        (self.balance() + tune("TB", -150.0)).min(recent + tune("BASE", 100.0))
    }

    pub fn collectable_pages(&self) -> usize {
        let spare_calls = COLLECTION_SHARE * self.calls + COLLECTION_CALLS_FREE - self.collection_calls;
        (spare_calls / (CALLS_TO_ADD_PAGE + CALLS_TO_RELEASE_PAGE)) as usize
    }
}

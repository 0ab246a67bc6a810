//! The real lock and queue, with a point before each operation at which shuttle may switch threads.
//! Outside [`explore`] they behave as they do in a release.

use std::cell::{Cell, RefCell};
use std::ops::{Deref, DerefMut};
use std::rc::Rc;
use std::time::Duration;

type Hook = Rc<dyn Fn(&str)>;

// Shuttle runs all the threads of a model on the one real thread that started it.
thread_local! {
    static IS_EXPLORING: Cell<bool> = const { Cell::new(false) };
    static DRIVER_HOOK: RefCell<Option<Hook>> = const { RefCell::new(None) };
}

/// Runs `model` under random schedules, and under schedules with few pre-emptions, which find deeper bugs.
pub fn explore(model: fn()) {
    let schedules = std::env::var("SHUTTLE_SCHEDULES").map_or(100, |text| text.parse().unwrap());
    let run = move || {
        model();
        DRIVER_HOOK.set(None);
    };
    IS_EXPLORING.set(true);
    shuttle::check_random(run, schedules);
    shuttle::check_pct(run, schedules, 4);
    IS_EXPLORING.set(false);
}

/// Gives `hook` the name of each call of a simulated device, before it is made, for the rest of this schedule.
pub fn on_driver_call(hook: impl Fn(&str) + 'static) {
    DRIVER_HOOK.set(Some(Rc::new(hook)));
}

pub fn before_driver_call(call: &str) {
    allow_switch();
    if let Some(hook) = DRIVER_HOOK.with_borrow(Clone::clone) {
        hook(call);
    }
}

fn allow_switch() {
    if IS_EXPLORING.get() && !std::thread::panicking() {
        shuttle::thread::sleep(Duration::ZERO);
    }
}

pub struct Mutex<T> {
    value: parking_lot::Mutex<T>,
    /// Held with `value`, so that shuttle knows who waits for whom.
    gate: Option<shuttle::sync::Mutex<()>>,
}

pub struct MutexGuard<'a, T> {
    // Dropped first: opening the gate may switch threads.
    value: parking_lot::MutexGuard<'a, T>,
    _gate: Option<shuttle::sync::MutexGuard<'a, ()>>,
}

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self { value: value.into(), gate: IS_EXPLORING.get().then(Default::default) }
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        let _gate = self.gate.as_ref().map(|gate| gate.lock().unwrap());
        MutexGuard { value: self.value.lock(), _gate }
    }

    /// In a model, the time runs out whenever the lock is held.
    pub fn try_lock_for(&self, patience: Duration) -> Option<MutexGuard<'_, T>> {
        let _gate = self.gate.as_ref().map(|gate| gate.try_lock()).transpose().ok()?;
        Some(MutexGuard { value: self.value.try_lock_for(patience)?, _gate })
    }

    pub fn get_mut(&mut self) -> &mut T {
        self.value.get_mut()
    }
}

impl<T: Default> Default for Mutex<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

pub struct SegQueue<T>(crossbeam::queue::SegQueue<T>);

impl<T> SegQueue<T> {
    pub fn new() -> Self {
        Self(Default::default())
    }

    pub fn push(&self, value: T) {
        allow_switch();
        self.0.push(value);
    }

    pub fn pop(&self) -> Option<T> {
        allow_switch();
        self.0.pop()
    }

    pub fn is_empty(&self) -> bool {
        allow_switch();
        self.0.is_empty()
    }
}

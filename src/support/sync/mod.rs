//! The locks and the queue of the allocators. In unit tests a model checker can take over their scheduling.

#[cfg(test)]
pub mod scheduled;

#[cfg(test)]
pub use scheduled::{Mutex, MutexGuard, SegQueue, before_driver_call};
#[cfg(not(test))]
pub use {
    crossbeam::queue::SegQueue,
    parking_lot::{Mutex, MutexGuard},
};

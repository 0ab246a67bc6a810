//! Plumbing that every layer may use.

pub mod sync;
pub mod units;

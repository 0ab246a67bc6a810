//! The process-wide pools, and what a front end to them needs. Front ends translate, and hold no policy.
//!
//! Buffers and the interposer are the front ends of this crate. The C interface, the Python package and
//! `cudapool run` are built on the public part of this module, which a Rust program has no need of. It changes with
//! them, in any release.

mod awake;
pub(crate) mod buffer;
#[cfg(target_os = "linux")]
pub mod channel;
mod contexts;
mod diagnostics;
mod foreign;
pub mod global;
mod holders;
mod home_stream;
pub mod host;
mod idle;
#[cfg(unix)]
pub mod interpose;
#[cfg(all(target_os = "linux", target_env = "gnu"))]
pub mod outsiders;
pub mod record_path;
pub mod recordings;
pub mod regions;
mod room;
mod service;
mod setup;
#[cfg(unix)]
pub mod streamless;

pub use foreign::{guard, print};
pub use idle::note_foreign_source;

/// `1` says that every process which is sent a tensor uses cudapool. `cudapool run` sets it.
pub const RECEIVERS_VARIABLE: &str = "CUDAPOOL_IN_RECEIVERS";

/// Adds to an out-of-memory error what holds the memory, here and in the user's other processes. Each front end does
/// it on its own path of failure, since a wrapper around the allocator would slow every success.
#[cold]
pub fn with_neighbours(mut error: crate::Error) -> crate::Error {
    if let crate::Error::OutOfMemory(failure) = &mut error {
        holders::name_in(failure);
        #[cfg(target_os = "linux")]
        channel::neighbours::name_in(failure);
    }
    error
}

//! The process-wide pools, and the ways into them. They translate, and hold no policy.

pub mod buffer;
mod contexts;
pub mod diagnostics;
#[cfg(unix)]
pub mod ffi;
pub mod global;
pub mod host;
#[cfg(unix)]
pub mod interpose;
pub mod record_path;
pub mod regions;
mod room;
pub mod run_report;
mod service;
mod setup;
#[cfg(unix)]
mod streamless;
mod unvouched;

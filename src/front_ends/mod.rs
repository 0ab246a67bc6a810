//! The process-wide pools, and the ways into them. They translate, and hold no policy.

pub mod buffer;
mod contexts;
pub mod diagnostics;
pub mod ffi;
pub mod global;
pub mod host;
pub mod interpose;
pub mod regions;
mod room;
mod service;
mod setup;
mod streamless;
mod unvouched;

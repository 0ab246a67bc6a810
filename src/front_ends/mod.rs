//! The process-wide pools, and the ways into them. They translate, and hold no policy.

pub mod buffer;
pub mod diagnostics;
pub mod ffi;
pub mod global;
pub mod interpose;
mod service;
mod setup;

//! The `Allocator` trait with its settings and errors, and the two allocators: the pool and the pass-through.

pub mod config;
pub mod error;
pub mod forward;
pub mod interface;
#[cfg(test)]
mod interleavings;
pub mod owned;
pub mod pass_through;
mod pointers;
pub mod pool;
pub mod scopes;
mod source;

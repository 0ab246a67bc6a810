//! Typed device buffers for cudarc programs, drawn from the process-wide pool.

mod capture;
mod errors;
mod pinned;
mod pool_buffer;
mod pooled;
mod questions;

pub use capture::{PoolCapture, PoolGraph};
pub use pinned::PinnedBuffer;
pub use pool_buffer::PoolBuffer;
pub use pooled::{Pooled, PooledStream};

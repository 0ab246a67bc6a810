//! What watches or wraps any allocator: the recorder with its scopes, guard bytes, regions and spill. And the pool of
//! pinned host memory.

pub mod debug;
pub mod host;
pub mod record;
pub mod regions;
pub mod spill;

//! What watches or wraps any allocator: the recorder with its scopes, and guard bytes.

pub mod debug;
pub mod record;

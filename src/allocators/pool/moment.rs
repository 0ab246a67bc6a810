//! The pool's time.

/// The number of frees so far. Memory that was freed at a moment may still be used by any work queued before it.
pub type Moment = u64;

/// The moment of memory that no work has used.
pub const NEVER_USED: Moment = 0;

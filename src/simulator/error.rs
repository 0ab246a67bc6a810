//! Why a simulation gave no score.

use super::replay::BrokenRule;
use crate::allocators::error;

/// Why a simulation gave no score. Running out of memory is no error: see [`Score::fits`](super::Score::fits).
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file, a scenario, a workload built in code or a device's size is wrong. The text names the cause.
    #[error(transparent)]
    Input(Box<dyn std::error::Error + Send + Sync>),
    /// The allocator is wrong.
    #[error("{contender} {broken}")]
    #[non_exhaustive]
    BrokenRule {
        /// Its name.
        contender: String,
        /// What it did.
        broken: BrokenRule,
    },
    /// The allocator could not be made, or failed a valid call.
    #[error("{contender} failed: {error}")]
    #[non_exhaustive]
    Allocator {
        /// Its name.
        contender: String,
        /// What it returned.
        error: error::Error,
    },
}

impl Error {
    pub(super) fn input(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::Input(cause.into())
    }
}

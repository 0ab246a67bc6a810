//! What can be learned from a trace, a log or a GPU: verdicts, tuning, reports and estimates.

#[doc(hidden)]
pub mod environment;
pub(crate) mod estimate;
#[doc(hidden)]
pub mod explain;
pub(crate) mod gpu_check;
#[doc(hidden)]
pub mod message;
pub(crate) mod printable;
pub(crate) mod report;
#[doc(hidden)]
pub mod settings_check;
mod shell;
pub(crate) mod spill;
pub(crate) mod training;
pub mod tune;

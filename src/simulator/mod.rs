//! Traces, scenarios, replay and the model of PyTorch: allocators at work with no GPU.

pub mod compare;
pub mod pytorch;
pub mod replay;
pub mod scenario;
pub mod trace;

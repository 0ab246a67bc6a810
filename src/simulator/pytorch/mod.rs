//! A model of PyTorch's native CUDA caching allocator. It places every block where PyTorch would, and makes
//! the same driver calls.
//!
//! It is for simulated devices: it gives nothing back when it is dropped, and knows nothing of graph capture.

mod blocks;
mod cache;
mod expandable;
mod free_set;
mod model;
mod recording;
mod release;
mod tie_break;

pub use model::PytorchModel;
pub use recording::RecordedSegment;
pub use tie_break::TieBreak;

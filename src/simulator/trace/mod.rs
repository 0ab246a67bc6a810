//! Allocation histories, and the readers that make them from files.

mod builder;
mod document;
mod error;
mod history;
mod input;
mod json;
mod layout;
mod pickle;
mod profile;
mod releases;
mod snapshot;
mod stacks;
mod table;
mod unpack;
mod viewer;

pub use builder::ProgramBuilder;
pub use error::{ReadError, ReadErrorKind};
pub use history::{
    Action, Buffer, BufferId, DeviceTrace, Event, NO_BUFFER, PoolIndex, Profiled, Segment, StreamIndex, Trace,
};
pub use input::Contents;
pub use stacks::{Frame, StackId, Stacks};

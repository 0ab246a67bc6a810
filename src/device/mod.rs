//! The lowest layer: everything an allocator asks of a GPU, real or simulated.

pub(crate) mod cuda;
mod error;
mod host;
mod interface;
#[cfg(feature = "unstable")]
pub mod kernels;
#[cfg(not(feature = "unstable"))]
pub(crate) mod kernels;
mod sim;
mod stream;

pub(crate) use cuda::{Answers, driver, raw_stream, stream_id};
#[cfg(feature = "unstable")]
pub use cuda::{CudaDevice, SegmentCalls, sparing_captures};
#[cfg(not(feature = "unstable"))]
pub(crate) use cuda::{CudaDevice, sparing_captures};
pub use error::{DeviceError, DeviceResult};
pub use host::HostAccess;
pub use interface::{CaptureWatch, Device, EventHandle, MemoryInfo, PageHandle};
pub use sim::{Call, CallCosts, QueuedWork, Resources, SimCounters, SimDevice, SimOptions, Span};
pub use stream::Stream;

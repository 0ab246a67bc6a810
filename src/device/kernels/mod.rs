//! Running the kernels in `kernels/`: on a GPU from the committed PTX, or on a simulated device's host memory.

mod cuda;
mod host;
mod simulated;
mod table;

#[cfg(feature = "cli")]
pub(crate) use host::floats_from_bytes;
pub use host::{HostMemory, run_on_host};
pub(crate) use table::Damage;
pub use table::Kernel;

use crate::allocators::error::Result;
use crate::device::{Device, DeviceResult, SimDevice, Stream};

/// Queues work on one device. It is private to the crate because it trusts the addresses that it is given.
pub(crate) trait Runner: Send + Sync {
    fn device(&self) -> &dyn Device;
    /// A stream that does not synchronise with the legacy stream.
    fn new_stream(&self) -> DeviceResult<Stream>;
    fn drop_stream(&self, stream: Stream);
    fn wait_for(&self, stream: Stream) -> DeviceResult<()>;
    /// Each argument fills the low bytes of its word. The first is the number of elements.
    fn launch(&self, kernel: Kernel, stream: Stream, arguments: &[u64]) -> DeviceResult<()>;
    #[cfg_attr(not(feature = "cli"), expect(dead_code))]
    fn upload(&self, stream: Stream, address: u64, bytes: &[u8]) -> DeviceResult<()>;
    /// Waits for the stream.
    fn download(&self, stream: Stream, address: u64, bytes: &mut [u8]) -> DeviceResult<()>;
}

/// The kernels, loaded on one device.
pub struct Kernels(pub(crate) Box<dyn Runner>);

impl Kernels {
    /// On a GPU. The driver compiles the PTX, so no toolkit is needed.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        Ok(Self(Box::new(cuda::CudaRunner::load(ordinal)?)))
    }

    /// On the host, in a simulated device's memory.
    pub fn simulated(device: &SimDevice) -> Self {
        Self(Box::new(device.clone()))
    }
}

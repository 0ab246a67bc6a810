//! Kernels on a simulated device. They run at once, and the device counts them as queued.

use super::host::{HostMemory, run_on_host};
use super::runner::Runner;
use super::table::Kernel;
use crate::device::{Device, DeviceResult, SimDevice, Stream};

/// Keeps the first failed access, as a GPU keeps its first fault.
struct Memory<'a> {
    device: &'a SimDevice,
    outcome: DeviceResult<()>,
}

impl HostMemory for Memory<'_> {
    fn read(&mut self, address: u64, bytes: &mut [u8]) {
        if self.outcome.is_ok() {
            self.outcome = self.device.read(address, bytes);
        }
    }

    fn write(&mut self, address: u64, bytes: &[u8]) {
        if self.outcome.is_ok() {
            self.outcome = self.device.write(address, bytes);
        }
    }
}

impl Runner for SimDevice {
    fn device(&self) -> &dyn Device {
        self
    }

    fn new_stream(&self) -> DeviceResult<Stream> {
        Ok(self.create_stream())
    }

    fn drop_stream(&self, stream: Stream) {
        self.destroy_stream(stream);
    }

    fn wait_for(&self, stream: Stream) -> DeviceResult<()> {
        self.synchronize_stream(stream);
        Ok(())
    }

    fn launch(&self, kernel: Kernel, stream: Stream, arguments: &[u64]) -> DeviceResult<()> {
        if let (Kernel::FillBytes, &[bytes, address, _]) = (kernel, arguments) {
            self.overwrite(address, bytes, stream);
        }
        self.submit(stream);
        let mut memory = Memory { device: self, outcome: Ok(()) };
        run_on_host(kernel, arguments, &mut memory);
        memory.outcome
    }

    fn upload(&self, stream: Stream, address: u64, bytes: &[u8]) -> DeviceResult<()> {
        self.submit(stream);
        self.write(address, bytes)
    }

    fn download(&self, stream: Stream, address: u64, bytes: &mut [u8]) -> DeviceResult<()> {
        self.synchronize_stream(stream);
        self.read(address, bytes)
    }
}

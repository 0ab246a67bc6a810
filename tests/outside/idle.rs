//! A program that asks about the device, as a monitor does, and never allocates.

use cudarc::driver::{CudaContext, DriverError, result};

fn main() -> Result<(), DriverError> {
    let context = CudaContext::new(0)?;
    context.new_stream()?.synchronize()?;
    let (free_bytes, total_bytes) = result::mem_get_info()?;
    println!("{} has {free_bytes} of {total_bytes} bytes free", context.name()?);
    Ok(())
}

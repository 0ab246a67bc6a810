//! A cudarc program that knows nothing of cudapool, built with candle's features or with Burn's. Like candle, it uses the
//! per-thread stream and plain `CudaSlice`s. It leaks 1,234 bytes, for a leak report to show who served them.

use cudarc::driver::{CudaContext, DriverError, result};

pub fn main() -> Result<(), DriverError> {
    let context = CudaContext::new(0)?;
    let stream = context.per_thread_stream();
    for step in 0..20u8 {
        let data = vec![step; 100_000 * (1 + step as usize)];
        let side_stream = context.new_stream()?;
        let uploaded = side_stream.clone_htod(&data)?;
        assert!(stream.clone_dtoh(&stream.clone_dtod(&uploaded)?)? == data);
    }
    // SAFETY: a context is current, and the memory is not used.
    unsafe { result::free_sync(result::malloc_sync(5000)?) }?;
    stream.alloc_zeros::<u8>(1234)?.leak();
    context.check_err()
}

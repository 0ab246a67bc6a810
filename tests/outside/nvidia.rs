//! A program on NVIDIA's `cuda-core`, which knows nothing of cudapool. It leaves 1,234 bytes alive.

use cuda_core::{Context, DriverError, free_async, malloc_async, memset_d8_async};

const BYTES: usize = 64 << 20;

fn main() -> Result<(), DriverError> {
    let context = Context::new(0)?;
    let (stream, pool) = (context.new_stream()?, context.default_mem_pool()?);
    for _ in 0..3 {
        // SAFETY: each buffer is used between its allocation and its free, on one stream.
        unsafe {
            let buffer = malloc_async(BYTES, &stream)?;
            memset_d8_async(buffer, 0, BYTES, &stream)?;
            assert_eq!(pool.mem_stats()?.used_current, BYTES as u64);
            free_async(buffer, &stream)?;
            stream.synchronize()?;
        }
    }
    // SAFETY: it is never used.
    unsafe { malloc_async(1234, &stream) }.map(drop)
}

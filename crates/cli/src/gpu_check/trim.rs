//! What `cudapool trim` and `idle_release_s` assume: that a free waits for the device, and leaves a capture whole.

use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use cudapool::device::sparing_captures;
use cudapool::units::MIB;
use cudapool::{Allocator, DeviceError, Error};

use super::bench::Bench;
use super::outcome::Outcome;

/// Longer than the work by which the wait checks itself.
const READER_DELAY: Duration = Duration::from_millis(200);

pub fn beside_a_capture(bench: &Bench) -> Result<Outcome> {
    let (pool, [home, reader, captured]) = (bench.pool("")?, [0, 1, 2].map(|index| bench.stream(index)));
    let block = bench.mark(&pool, 40 * MIB, home, 1)?;
    bench.streams[1].join(&bench.streams[0])?;
    bench.delay(reader, READER_DELAY)?;
    bench.verify(&block, reader)?;
    pool.free(block.allocation)?;

    let (trimmed, _graph) = bench.capture(2, || {
        bench.delay(captured, Duration::ZERO)?;
        Ok(thread::scope(|threads| threads.spawn(|| sparing_captures(|| pool.empty_cache())).join()))
    })?;
    match trimmed.expect("the pool does not panic") {
        Err(Error::Device(DeviceError::Unavailable(_))) => {
            return Ok(Outcome::Skipped("a free does not wait on this driver, so trim needs --force"));
        }
        trimmed => trimmed?,
    }
    ensure!(pool.stats().reserved_bytes.all.current == 0, "the cache did not go back");
    bench.expect_no_damage()?;
    Ok(Outcome::Passed(
        "the cache went back behind an unknown reader, and an unknown capture stayed whole".into(),
    ))
}

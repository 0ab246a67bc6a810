//! What uses host memory: regions, spill and the pinned pool.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use cudapool::device::{CudaDevice, HostAccess};
use cudapool::tools::{HostPool, Regions};
use cudapool::units::{Bytes, MIB};
use cudapool::{Allocation, Allocator, Error, Spill};

use super::bench::{Bench, Marked, timed};
use super::outcome::Outcome;

/// Long enough that work is still queued when the host has gone on.
const DELAY: Duration = Duration::from_millis(20);
const NO_PAGES: &str = "no virtual memory management";

fn open(bench: &Bench) -> Result<Arc<dyn HostAccess>, Error> {
    Ok(Arc::new(CudaDevice::open(bench.ordinal())?))
}

pub fn sleep_and_wake(bench: &Bench) -> Result<Outcome> {
    if bench.device().granularity_bytes().is_none() {
        return Ok(Outcome::Skipped(NO_PAGES));
    }
    let (pool, regions, stream) = (bench.pool("")?, Regions::default(), bench.stream(0));
    regions.serve(bench.ordinal(), &pool, || open(bench))?;
    let inside = regions.enter("model", true)?;
    let sizes = [4096, 3 * MIB, bench.rounds(20, 1000) as u64 * MIB, 17 * MIB];
    let blocks = (1..).zip(sizes).map(|(seed, bytes)| bench.mark(&pool, bytes, stream, seed));
    let blocks = blocks.collect::<Result<Vec<_>>>()?;
    drop(inside);
    let verify_all = || blocks.iter().try_for_each(|block| bench.verify(block, stream));

    let ((), graph) = bench.capture(0, verify_all)?;

    bench.delay(stream, DELAY)?;
    verify_all()?;
    let free_bytes = bench.device().memory_info()?.free_bytes;
    let (slept, sleep_micros) = timed(|| regions.sleep(&[]));
    slept?;
    let sleeping_bytes = regions.sleeping_bytes(bench.ordinal());
    let returned_bytes = bench.device().memory_info()?.free_bytes.saturating_sub(free_bytes);
    ensure!(returned_bytes >= sleeping_bytes / 10 * 9, "only {} came back", Bytes(returned_bytes));
    // So that the old contents cannot survive by chance.
    bench.verify_and_free(&pool, bench.mark(&pool, sleeping_bytes, stream, 9)?, stream)?;
    pool.empty_cache()?;
    let (woken, wake_micros) = timed(|| regions.wake(&[]));
    woken?;

    graph.launch()?;
    blocks.into_iter().try_for_each(|block| bench.verify_and_free(&pool, block, stream))?;
    bench.expect_clean(&pool)?;
    Ok(Outcome::Passed(format!(
        "{} intact, to a graph too; asleep in {:.0} ms, awake in {:.0} ms",
        Bytes(sleeping_bytes),
        sleep_micros / 1e3,
        wake_micros / 1e3
    )))
}

pub fn spill(bench: &Bench) -> Result<Outcome> {
    const SETTINGS: &str = "memory_limit_mb:100,spill_mb:200";
    let pool = match Spill::new(bench.pool(SETTINGS)?, open(bench)?, &SETTINGS.parse()?, false) {
        Err(Error::Config(_)) => return Ok(Outcome::Skipped("no host pages")),
        pool => pool?,
    };
    let (stream, bytes) = (bench.stream(0), 80 * MIB);
    let blocks = [bench.mark(&pool, bytes, stream, 1)?, bench.mark(&pool, bytes, stream, 2)?];
    ensure!(pool.stats().spilled_bytes == bytes, "the second block did not spill");
    bench.expect_no_damage()?;
    let mut micros = Vec::new();
    for block in blocks {
        let (read, taken) = timed(|| bench.verify(&block, stream).and_then(|()| bench.expect_no_damage()));
        micros.push(read.map(|()| taken)?);
        bench.delay(stream, DELAY)?;
        bench.verify_and_free(&pool, block, stream)?;
    }
    let next = bench.mark(&pool, bytes, stream, 3)?;
    ensure!(pool.stats().spilled_bytes == 0, "a block spilled while the device had room");
    bench.verify_and_free(&pool, next, stream)?;
    pool.empty_cache()?;
    bench.expect_no_damage()?;
    Ok(Outcome::Passed(format!(
        "intact; a kernel takes {:.1} times as long to read it",
        micros[1] / micros[0]
    )))
}

pub fn pinned_pool(bench: &Bench) -> Result<Outcome> {
    let (pool, rounds) = (HostPool::new(open(bench)?), bench.rounds(4, 40) as u64);
    for round in 0..rounds {
        // Two streams, so that a block that is reused too soon is overwritten under the first one's check.
        let (stream, bytes) = (bench.stream(round as usize % 2), (8 + round / 4) * MIB);
        // SAFETY: the block is new, and goes back only to the pinned pool.
        let allocation = unsafe { Allocation::from_address(pool.allocate(bytes)?) };
        let block = Marked { allocation, bytes, seed: round };
        bench.write_pattern(&block, stream)?;
        bench.delay(stream, DELAY)?;
        bench.verify(&block, stream)?;
        pool.record_stream(block.allocation.address(), bench.ordinal(), stream, None)?;
        pool.free(block.allocation.address())?;
    }
    bench.expect_no_damage()?;
    pool.empty_cache()?;
    let (held, [pinning, _]) = (pool.stats().reserved_bytes.all, pool.call_times());
    ensure!(held.current == 0, "{} are still pinned after empty_cache", Bytes(held.current));
    let millis_per_gib = pinning.total_micros as f64 / 1e3 / (held.increased as f64 / (1024 * MIB) as f64);
    Ok(Outcome::Passed(format!("{rounds} blocks intact; pinning takes {millis_per_gib:.0} ms a GiB")))
}

//! The promises of the `Allocator` trait, one check each, on both backings.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use cudapool::device::kernels::{Kernel, Kernels};
use cudapool::tools::DebugAllocator;
use cudapool::units::MIB;
use cudapool::{Allocation, Allocator, Error, FaultKind, Pool, Stream, tag};

use super::bench::Bench;
use super::outcome::Outcome;

/// Long enough for the host to get ahead of the device.
const DELAY: Duration = Duration::from_millis(20);

fn on_both_backings(
    bench: &Bench,
    settings: &str,
    seen: &str,
    check: impl Fn(&Pool) -> Result<()>,
) -> Result<Outcome> {
    for backing in ["", "expandable_segments:False"] {
        let pool = bench.pool(&format!("{backing} {settings}"))?;
        let outcome = check(&pool).and_then(|()| bench.expect_clean(&pool));
        outcome
            .map_err(|error| error.context(if backing.is_empty() { "default backing" } else { backing }))?;
    }
    Ok(Outcome::Passed(seen.into()))
}

pub fn reuse_on_one_stream(bench: &Bench) -> Result<Outcome> {
    on_both_backings(bench, "", "freed blocks are reused at once, behind their queued work", |pool| {
        for stream in [Stream::LEGACY, Stream::PER_THREAD, bench.stream(0)] {
            for bytes in [8, 1000, MIB, 5 * MIB, 50 * MIB] {
                let first = bench.mark(pool, bytes, stream, 1)?;
                let obtained = pool.stats().device_allocations;
                bench.verify_and_free(pool, first, stream)?;
                bench.verify_and_free(pool, bench.mark(pool, bytes, stream, 2)?, stream)?;
                ensure!(
                    pool.stats().device_allocations == obtained,
                    "a repeat of {bytes} bytes took new memory"
                );
            }
        }
        Ok(())
    })
}

pub fn bad_requests(bench: &Bench) -> Result<Outcome> {
    on_both_backings(
        bench,
        "",
        "size 0, a huge size, a double free and a foreign address do no harm",
        |pool| {
            let stream = bench.stream(0);
            let (kept, freed) = (bench.mark(pool, 3 * MIB, stream, 1)?, pool.allocate(MIB, stream)?);
            let freed_address = freed.address();
            pool.free(freed)?;
            ensure!(pool.allocate(0, stream)?.address() == 0, "size 0 gave an address");
            ensure!(
                matches!(pool.allocate(u64::MAX, stream), Err(Error::OutOfMemory(_))),
                "a huge size was served"
            );
            for address in [freed_address, kept.allocation.address() + 512, 0x1000] {
                // SAFETY: no live block starts there.
                let refusal = pool.free(unsafe { Allocation::from_address(address) });
                ensure!(refusal == Err(Error::UnknownAddress(address)), "a bad free gave {refusal:?}");
            }
            bench.verify_and_free(pool, kept, stream)
        },
    )
}

pub fn out_of_memory_at_the_limit(bench: &Bench) -> Result<Outcome> {
    on_both_backings(
        bench,
        "memory_limit_mb:256",
        "the cache gives way first, and the pool works afterwards",
        |pool| {
            let (stream, other) = (bench.stream(0), bench.stream(1));
            let kept = bench.mark(pool, 40 * MIB, stream, 1)?;
            bench.delay(other, DELAY)?;
            bench.verify_and_free(pool, bench.mark(pool, 120 * MIB, other, 2)?, other)?;
            let large = bench.mark(pool, 180 * MIB, stream, 3)?;
            expect_out_of_memory(pool, 100 * MIB, stream)?;
            bench.verify_and_free(pool, large, stream)?;
            bench.verify_and_free(pool, bench.mark(pool, 100 * MIB, stream, 4)?, stream)?;
            bench.verify_and_free(pool, kept, stream)
        },
    )
}

pub fn out_of_memory_on_the_device(bench: &Bench) -> Result<Outcome> {
    let too_many_bytes = || anyhow::Ok(bench.device().memory_info()?.free_bytes + 100 * MIB);
    if let Ok(address) = bench.device().allocate(too_many_bytes()?) {
        bench.device().free(address)?;
        return Ok(Outcome::Skipped("this driver itself gives more than it has free, as under WSL"));
    }
    on_both_backings(bench, "", "a request for more than is free fails cleanly", |pool| {
        let stream = bench.stream(0);
        let kept = bench.mark(pool, 200 * MIB, stream, 1)?;
        expect_out_of_memory(pool, too_many_bytes()?, stream)?;
        bench.verify_and_free(pool, bench.mark(pool, 100 * MIB, stream, 2)?, stream)?;
        bench.verify_and_free(pool, kept, stream)
    })
}

fn expect_out_of_memory(pool: &Pool, bytes: u64, stream: Stream) -> Result<()> {
    match pool.allocate(bytes, stream) {
        Err(Error::OutOfMemory(figures)) if figures.request_bytes == bytes => Ok(()),
        other => bail!("a request of {bytes} bytes should have run out of memory, but gave {other:?}"),
    }
}

pub fn recorded_streams(bench: &Bench) -> Result<Outcome> {
    on_both_backings(bench, "", "a block that a slow stream still reads is not reused", |pool| {
        let (home, reader) = (bench.stream(0), bench.stream(1));
        let block = bench.mark(pool, 8 * MIB, home, 1)?;
        bench.streams[1].join(&bench.streams[0])?;
        bench.delay(reader, DELAY)?;
        bench.verify_and_free(pool, block, reader)?;
        bench.verify_and_free(pool, bench.mark(pool, 8 * MIB, home, 2)?, home)
    })
}

pub fn destroyed_streams(bench: &Bench) -> Result<Outcome> {
    for settings in ["check_streams:True", "check_streams:False"] {
        on_both_backings(bench, settings, "", |pool| {
            for seed in 0..8 {
                let stream = bench.runner().new_stream()?;
                let block = bench.mark(pool, 30 * MIB, stream, seed)?;
                bench.delay(stream, DELAY / 4)?;
                bench.verify_and_free(pool, block, stream)?;
                if settings.ends_with("False") {
                    pool.retire_stream(stream)?;
                }
                bench.runner().drop_stream(stream);
            }
            Ok(())
        })?;
    }
    Ok(Outcome::Passed("their work is waited for, whether retired or found out by check_streams".into()))
}

/// Also shows that the checking kernels can see damage at all.
pub fn debug_setting(bench: &Bench) -> Result<Outcome> {
    let debug = DebugAllocator::new(Arc::new(bench.pool("")?), Kernels::cuda(bench.ordinal())?)?;
    let (stream, _tag) = (bench.stream(0), tag("planted on purpose by gpu-check"));
    let plant = |address: u64| bench.runner().launch(Kernel::FillBytes, stream, &[4, address, 0x5a]);
    let block = bench.mark(&debug, 1000, stream, 1)?;
    let address = block.allocation.address();
    plant(address + 998)?;
    bench.verify_and_free(&debug, block, stream)?;
    plant(address + 16)?;
    let found: Vec<_> =
        debug.check()?.iter().map(|fault| (fault.kind, fault.offset_bytes, fault.changed_bytes)).collect();
    ensure!(bench.take_damage()? == 1, "the pattern check missed a damaged word");
    ensure!(
        found == [(FaultKind::Overrun, 1000, 2), (FaultKind::WriteAfterFree, 16, 4)],
        "it found {found:?}"
    );
    Ok(Outcome::Passed("a planted overrun and a write after free are found".into()))
}

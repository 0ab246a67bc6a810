//! Random allocation on several streams, with every block's contents checked by kernels that are still in
//! flight when it is freed.

use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use cudapool::units::MIB;
use cudapool::{Allocator, FrameworkAllocator, PassThrough, Stream};
use fastrand::Rng;

use super::bench::{Bench, Marked};
use super::outcome::Outcome;

const LIVE_BYTES_MAX: u64 = 300 * MIB;
const BLOCK_BYTES_MAX: u64 = 96 * MIB;
const DELAY: Duration = Duration::from_micros(500);

/// Ends with every block freed, and much of the work still queued.
pub fn churn(
    bench: &Bench,
    allocator: &dyn FrameworkAllocator,
    streams: &[Stream],
    steps: usize,
    seed: u64,
) -> Result<()> {
    let (mut random, mut live) = (Rng::with_seed(seed), Vec::<(Marked, Stream)>::new());
    let (device, event) = (bench.device(), bench.device().create_event()?);
    let free_one = |live: &mut Vec<(Marked, Stream)>, random: &mut Rng| {
        let (block, home) = live.swap_remove(random.usize(..live.len()));
        let reader = if random.u8(..4) == 0 { streams[random.usize(..streams.len())] } else { home };
        if reader != home {
            device.record_event(event, home)?;
            device.stream_wait_event(reader, event)?;
        }
        if random.bool() {
            bench.delay(reader, DELAY)?;
        }
        bench.verify_and_free(allocator, block, reader)
    };
    for step in 0..steps as u64 {
        let bytes_max = if random.u8(..3) == 0 { MIB } else { BLOCK_BYTES_MAX };
        let bytes = 8 * random.u64(1..=bytes_max / 8);
        while live.iter().map(|(block, _)| block.bytes).sum::<u64>() + bytes > LIVE_BYTES_MAX {
            free_one(&mut live, &mut random)?;
        }
        let stream = streams[random.usize(..streams.len())];
        live.push((bench.mark(allocator, bytes, stream, (seed << 13) + step)?, stream));
    }
    while !live.is_empty() {
        free_one(&mut live, &mut random)?;
    }
    Ok(device.destroy_event(event)?)
}

fn four_streams(bench: &Bench) -> [Stream; 4] {
    std::array::from_fn(|index| bench.stream(index))
}

pub fn across_page_moves(bench: &Bench) -> Result<Outcome> {
    while_pages_move(bench, "max_waste:0", bench.rounds(200, 8000))
}

/// Here the mark is the driver's own figure, and no setting's.
pub fn on_a_full_device(bench: &Bench) -> Result<Outcome> {
    let device = bench.device();
    let ballast = device.allocate(device.memory_info()?.free_bytes.saturating_sub(2 * LIVE_BYTES_MAX))?;
    let outcome = while_pages_move(bench, "", bench.rounds(100, 2000));
    device.free(ballast).map_err(Into::into).and(outcome)
}

fn while_pages_move(bench: &Bench, settings: &str, steps: usize) -> Result<Outcome> {
    if bench.device().granularity_bytes().is_none() {
        return Ok(Outcome::Skipped("the device has no virtual memory management"));
    }
    let pool = bench.pool(settings)?;
    churn(bench, &pool, &four_streams(bench), steps, 1)?;
    let stats = pool.stats();
    bench.expect_clean(&pool)?;
    ensure!(stats.page_moves > 0, "no page moved, so nothing was shown");
    Ok(Outcome::Passed(format!(
        "{steps} blocks on 4 streams intact after {} moves, {} stream waits and {} host waits",
        stats.page_moves, stats.stream_waits, stats.host_waits
    )))
}

pub fn under_each_setting(bench: &Bench) -> Result<Outcome> {
    const SETTINGS: [&str; 9] = [
        "memory_limit_mb:512",
        "",
        "move_pages:False",
        "cross_stream_waits:False",
        "check_streams:True",
        "max_split_size_mb:32,roundup_power2_divisions:4",
        "garbage_collection_threshold:0.2,memory_limit_mb:1024",
        "expandable_segments:False,memory_limit_mb:1536",
        "expandable_segments:False,max_split_size_mb:32,garbage_collection_threshold:0.3,memory_limit_mb:1024",
    ];
    let steps = bench.rounds(40, 600);
    let is_possible =
        |settings: &&str| bench.device().granularity_bytes().is_some() || !settings.ends_with(":512");
    let tried: Vec<_> = SETTINGS.into_iter().filter(is_possible).collect();
    for &settings in &tried {
        let pool = bench.pool(settings)?;
        churn(bench, &pool, &four_streams(bench), steps, 2)
            .and_then(|()| bench.expect_clean(&pool))
            .context(settings)?;
    }
    let pass_through = PassThrough::cuda(bench.ordinal(), Default::default())?;
    churn(bench, &pass_through, &four_streams(bench), steps, 3)
        .and_then(|()| bench.expect_no_damage())
        .context("no caching")?;
    Ok(Outcome::Passed(format!(
        "{steps} blocks intact under each of {} settings, and with no caching",
        tried.len()
    )))
}

pub fn across_threads(bench: &Bench) -> Result<Outcome> {
    let (pool, steps) = (&bench.pool("max_waste:0")?, bench.rounds(40, 1000));
    // The threads have no context of their own, and their per-thread streams end with them.
    thread::scope(|scope| {
        let work = |index| {
            move || churn(bench, pool, &[Stream::PER_THREAD, bench.stream(index)], steps, 4 + index as u64)
        };
        let threads = [0, 1, 2].map(|index| scope.spawn(work(index)));
        threads.into_iter().try_for_each(|thread| thread.join().map_err(|_| anyhow!("a thread panicked"))?)
    })?;
    bench.expect_clean(pool)?;
    Ok(Outcome::Passed(format!("{steps} blocks intact on each of 3 threads, with per-thread streams")))
}

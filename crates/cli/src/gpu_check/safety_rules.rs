//! Each of the five safety rules, beside a graph capture that nobody announced. A call that breaks a rule spoils the
//! capture, or damages a block.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use cudapool::units::{Bytes, MIB};
use cudapool::{Allocator, Error, Pool, Stream};

use super::bench::{Bench, Marked};
use super::churn::churn;
use super::outcome::Outcome;

const BLOCK_BYTES: u64 = 40 * MIB;
/// Long enough that work is still queued when the host has gone on.
const DELAY: Duration = Duration::from_millis(20);
/// The driver runs a user object's destructor on a thread of its own, some time after the graph has gone.
const DESTRUCTOR_TIME_MAX: Duration = Duration::from_secs(2);

fn held_bytes(pool: &Pool) -> u64 {
    pool.stats().reserved_bytes.all.current
}

/// Uses a new block, and frees it with that work still queued.
fn use_briefly(bench: &Bench, pool: &Pool, bytes: u64, stream: Stream, seed: u64) -> Result<()> {
    let block = bench.mark(pool, bytes, stream, seed)?;
    bench.delay(stream, DELAY / 4)?;
    bench.verify_and_free(pool, block, stream)
}

/// Rule 1. The pool last saw both streams alive and not capturing, and would like a fence from each.
pub fn handles(bench: &Bench) -> Result<Outcome> {
    let (pool, doomed) = (bench.pool("")?, bench.runner().new_stream()?);
    let [captured, other] = [0, 1].map(|index| bench.stream(index));
    let kept = bench.mark(&pool, BLOCK_BYTES, captured, 1)?;
    let mut freed_later = vec![pool.allocate(BLOCK_BYTES, captured)?, pool.allocate(BLOCK_BYTES, doomed)?];
    for reader in [captured, doomed] {
        let block = pool.allocate(BLOCK_BYTES, other)?;
        pool.record_stream(block.address(), reader)?;
        freed_later.push(block);
    }
    bench.runner().drop_stream(doomed);
    let ((), graph) = bench.capture(0, || {
        bench.verify(&kept, captured)?;
        freed_later.into_iter().try_for_each(|block| pool.free(block))?;
        (1..=4).try_for_each(|count| use_briefly(bench, &pool, count * BLOCK_BYTES, other, 1 + count))
    })?;
    graph.launch()?;
    bench.verify_and_free(&pool, kept, captured)?;
    bench.expect_clean(&pool)?;
    Ok(Outcome::Passed(
        "blocks of a capturing and of a destroyed stream were freed, and the capture stayed whole".into(),
    ))
}

/// Rule 2. The second large block fits only in the pages of the first, which takes a wait for the device.
pub fn whole_context(bench: &Bench) -> Result<Outcome> {
    let (pool, large_bytes) = (bench.pool("memory_limit_mb:256")?, 140 * MIB);
    let [captured, owner, taker] = [0, 1, 2].map(|index| bench.stream(index));
    use_briefly(bench, &pool, large_bytes, owner, 1)?;
    let (output, graph) = bench.capture(0, || {
        let (output, waits) = (bench.mark(&pool, MIB, captured, 2)?, pool.stats().host_waits);
        match pool.allocate(large_bytes, taker) {
            Ok(block) => pool.free(block)?,
            Err(Error::OutOfMemory(_)) => {}
            Err(error) => return Err(error.into()),
        }
        pool.empty_cache()?;
        ensure!(pool.stats().host_waits == waits, "the host waited for the device during the capture");
        Ok(output)
    })?;
    graph.launch()?;
    use_briefly(bench, &pool, large_bytes, taker, 3)?;
    bench.verify_and_free(&pool, output, captured)?;
    bench.expect_no_damage()?;
    Ok(Outcome::Passed(
        "neither a request at the limit nor empty_cache waited before the capture had ended".into(),
    ))
}

/// Rule 3. The graph reads a freed address, as a network card does through a registration that was cached.
pub fn addresses(bench: &Bench) -> Result<Outcome> {
    let (pool, [captured, owner, other]) = (bench.pool("")?, [0, 1, 2].map(|index| bench.stream(index)));
    let block = bench.mark(&pool, BLOCK_BYTES, owner, 1)?;
    let (address, neighbour) = (block.allocation.address(), bench.mark(&pool, BLOCK_BYTES, owner, 2)?);
    bench.device().synchronize()?;
    let ((), graph) = bench.capture(0, || {
        bench.verify(&block, captured)?;
        pool.free(block.allocation)?;
        // None of these fits the gap, and each could use its pages.
        [owner, other]
            .into_iter()
            .try_for_each(|stream| use_briefly(bench, &pool, 2 * BLOCK_BYTES, stream, 3))
    })?;
    bench.device().synchronize()?;
    churn(bench, &pool, &[other], 20, 4)?;
    bench.device().synchronize()?;
    graph.launch()?;
    bench.expect_no_damage()?;
    let again = Marked { allocation: pool.allocate(BLOCK_BYTES, owner)?, bytes: BLOCK_BYTES, seed: 1 };
    ensure!(again.allocation.address() == address, "the same request got another address");
    [again, neighbour].into_iter().try_for_each(|block| bench.verify_and_free(&pool, block, owner))?;
    bench.expect_clean(&pool)?;
    Ok(Outcome::Passed("a graph found the old bytes at a freed address after the pool had grown".into()))
}

/// Rule 4. Each replay writes blocks that were freed during the capture.
pub fn captured_memory(bench: &Bench) -> Result<Outcome> {
    let (pool, stream, replays) = (bench.pool("max_waste:0")?, bench.stream(0), bench.rounds(3, 20));
    use_briefly(bench, &pool, 2 * BLOCK_BYTES, stream, 1)?;
    let ((), graph) = bench.capture(0, || {
        (1..=2).try_for_each(|count| use_briefly(bench, &pool, count * BLOCK_BYTES, stream, 1 + count))
    })?;
    for replay in 0..replays as u64 {
        let bystander = bench.mark(&pool, 2 * BLOCK_BYTES, stream, 4)?;
        graph.launch()?;
        churn(bench, &pool, &[bench.stream(1), bench.stream(2)], 10, 5 + replay)?;
        bench.verify_and_free(&pool, bystander, stream)?;
        pool.empty_cache()?;
    }
    bench.expect_no_damage()?;
    let graphs_bytes = held_bytes(&pool);
    ensure!(graphs_bytes >= 2 * BLOCK_BYTES, "only {} were kept for the graph", Bytes(graphs_bytes));
    drop(graph);
    let start = Instant::now();
    while pool.empty_cache().map(|()| held_bytes(&pool) > 0)? && start.elapsed() < DESTRUCTOR_TIME_MAX {
        thread::sleep(DELAY);
    }
    bench.expect_clean(&pool)?;
    Ok(Outcome::Passed(format!(
        "{} stayed with the graph for {replays} replays, and came back with it",
        Bytes(graphs_bytes)
    )))
}

/// Rule 5. Streams that go without notice need an event for the whole context, which has to wait for the capture's end.
pub fn gone_streams(bench: &Bench) -> Result<Outcome> {
    /// More than the pool lets pile up before it acts.
    const ROUNDS: u64 = 12;
    let (pool, captured) = (&bench.pool("")?, bench.stream(0));
    let serve_two_requests = |seed| {
        let on_thread = || use_briefly(bench, pool, BLOCK_BYTES, Stream::PER_THREAD, seed);
        thread::scope(|scope| scope.spawn(on_thread).join()).map_err(|_| anyhow!("a thread panicked"))??;
        let stream = bench.runner().new_stream()?;
        use_briefly(bench, pool, BLOCK_BYTES, stream, ROUNDS + seed)?;
        bench.runner().drop_stream(stream);
        anyhow::Ok(())
    };
    let (output, graph) = bench.capture(0, || {
        let output = bench.mark(pool, MIB, captured, 2 * ROUNDS)?;
        (0..ROUNDS).try_for_each(serve_two_requests).map(|()| output)
    })?;
    graph.launch()?;
    let before_bytes = held_bytes(pool);
    for seed in 0..ROUNDS {
        // The pool is not told of this wait, but its fences finish.
        bench.device().synchronize()?;
        serve_two_requests(seed)?;
    }
    bench.verify_and_free(pool, output, captured)?;
    bench.expect_no_damage()?;
    if !bench.device().has_context_events() {
        return Ok(Outcome::Skipped("the capture stayed whole, but reuse below the mark needs CUDA 12.5"));
    }
    let growth_bytes = held_bytes(pool).saturating_sub(before_bytes);
    ensure!(
        growth_bytes < ROUNDS / 2 * BLOCK_BYTES,
        "later streams took {} of new memory",
        Bytes(growth_bytes)
    );
    Ok(Outcome::Passed(format!(
        "{ROUNDS} threads and {ROUNDS} streams ended during the capture, and as many after it took {} of new memory",
        Bytes(growth_bytes)
    )))
}

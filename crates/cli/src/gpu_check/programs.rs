//! Whole uses of the pool: a replayed graph, and the training example.

use anyhow::{Result, ensure};
use cudapool::units::{GIB, MIB};
use cudapool::{Allocator, Config, PassThrough, PoolId, PoolScope, SimDevice};
use cudapool_train::{Backend, Network};

use super::bench::Bench;
use super::churn::churn;
use super::outcome::Outcome;

pub fn graph_replay(bench: &Bench) -> Result<Outcome> {
    let (pool, id, replays) = (bench.pool("max_waste:0")?, PoolId(1, 0), bench.rounds(3, 20));
    let (stream, others) = (bench.stream(0), [bench.stream(1), bench.stream(2)]);
    // With idle memory and unfinished frees about, the pool is tempted to calls that a capture forbids.
    churn(bench, &pool, &[stream, others[0]], 20, 1)?;

    let (output, graph) = bench.capture(0, || {
        pool.begin_pool(id, PoolScope::Capture(stream))?;
        let output = bench.mark(&pool, 24 * MIB, stream, 1)?;
        for (seed, bytes) in (2..).zip([50 * MIB, 4096, 30 * MIB, 70 * MIB]) {
            bench.verify_and_free(&pool, bench.mark(&pool, bytes, stream, seed)?, stream)?;
        }
        pool.end_pool(id)?;
        Ok(output)
    })?;

    for replay in 0..replays {
        graph.launch()?;
        churn(bench, &pool, &others, 20, 10 + replay as u64)?;
        bench.verify(&output, stream)?;
        pool.empty_cache()?;
    }
    bench.expect_no_damage()?;
    drop(graph);
    pool.free(output.allocation)?;
    pool.release_pool(id)?;
    bench.expect_clean(&pool)?;
    Ok(Outcome::Passed(format!("{replays} replays intact, beside other streams' work and empty_cache")))
}

pub fn training(bench: &Bench) -> Result<Outcome> {
    let steps = bench.rounds(80, 150);
    let train = |allocator: &dyn Allocator, backend: &Backend| {
        let mut network = Network::new(allocator, backend, &[256, 8, 256])?;
        let losses = (0..steps)
            .map(|_| network.step(bench.rounds(128, 2048) as u64))
            .collect::<Result<Vec<_>, _>>()?;
        anyhow::Ok((losses, network.weights()?))
    };
    let on_gpu = Backend::cuda(bench.ordinal())?;
    let on_pool = train(&bench.pool("max_waste:0")?, &on_gpu)?;
    let (first_loss, last_loss) = (on_pool.0[0], on_pool.0[steps - 1]);
    ensure!(last_loss < first_loss / 3.0, "the loss went from {first_loss} to {last_loss}");
    let uncached = train(&PassThrough::cuda(bench.ordinal(), Config::default())?, &on_gpu)?;
    ensure!(on_pool == uncached, "the pool and the pass-through allocator give different results");
    let host = SimDevice::new(GIB);
    let on_host = train(&PassThrough::simulated(&host, Config::default())?, &Backend::simulated(&host))?;
    ensure!(on_pool == on_host, "both allocators agree, but the kernels' results differ from the host's");
    Ok(Outcome::Passed(format!(
        "loss {first_loss:.4} to {last_loss:.4} in {steps} steps, the same with no caching and on the host"
    )))
}

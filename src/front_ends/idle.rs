//! Giving a cache back from a thread of our own: for `cudapool trim`, and for the `idle_release_s` setting.

use std::collections::BTreeSet;
use std::thread;
use std::time::{Duration, Instant};

use once_cell::sync::OnceCell;
use parking_lot::{Mutex, RwLock};

use super::foreign::guard;
use super::service::{check_in_service, in_service};
use super::{contexts, global};
use crate::allocators::error::{Error, Result};
use crate::allocators::interface::{BlockState, FrameworkAllocator, PoolId, Stats};
use crate::device::{DeviceError, sparing_captures};
use crate::support::messages::warn_once;
use crate::support::thread::spawn_without_signals;

/// How long an exit waits for our threads to leave the driver.
const EXIT_PATIENCE: Duration = Duration::from_secs(5);
/// A release comes at most this share of `idle_release_s` late, twice over.
const LOOKS_PER_PERIOD: u32 = 8;

/// Read while a thread of ours uses an allocator, and written for good at exit.
static BACKGROUND_WORK: RwLock<()> = RwLock::new(());
static FOREIGN_POOLS: Mutex<BTreeSet<PoolId>> = Mutex::new(BTreeSet::new());

/// Says that a private pool's memory goes back through the program's own code, which our threads must not run. It may
/// need Python's lock, for one, from a thread that is waiting for the pool.
pub fn note_foreign_source(pool: PoolId) {
    FOREIGN_POOLS.lock().insert(pool);
}

fn would_run_foreign_code(allocator: &dyn FrameworkAllocator) -> bool {
    let mut dropped = FOREIGN_POOLS.lock().clone();
    dropped.retain(|&pool| allocator.pool_users(pool) == 0);
    !dropped.is_empty()
        && allocator.snapshot().segments.iter().any(|segment| {
            dropped.contains(&segment.pool)
                && segment.blocks.iter().all(|block| block.state != BlockState::Allocated)
        })
}

/// Has the process's exit wait for [`in_background`], so that the driver is not torn down under a call. It must be
/// called after the driver has started, since exit handlers run newest first.
pub(super) fn hold_exit_for_background_work() {
    static HANDLER: OnceCell<i32> = OnceCell::new();
    extern "C" fn at_exit() {
        if in_service() {
            std::mem::forget(BACKGROUND_WORK.try_write_for(EXIT_PATIENCE));
        }
    }
    // SAFETY: the handler is a plain function.
    HANDLER.get_or_init(|| unsafe { libc::atexit(at_exit) });
}

/// Runs `work` for a thread of ours. Once the process is exiting, it never returns.
pub(super) fn in_background<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let _work = BACKGROUND_WORK.read();
    guard(|| check_in_service().and_then(|()| work()).map(Ok), Err)
}

/// What an allocator holds that lies in no live block.
pub(super) fn idle_bytes(stats: &Stats) -> u64 {
    stats.reserved_bytes.all.current.saturating_sub(stats.allocated_bytes.all.current)
}

/// Why a cache was not emptied.
#[derive(Debug, thiserror::Error)]
pub(super) enum Declined {
    #[error("a graph is being captured")]
    Capturing,
    #[error(
        "a dropped MemPool has memory for the job's own allocator to free; --force calls that from another thread"
    )]
    ForeignCode,
    /// CUDA works all the same, so this does not call it unavailable.
    #[error("{0}")]
    CannotWait(Box<str>),
    #[error(transparent)]
    Failed(Error),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Release {
    /// Nobody asked for it, so the program must not notice. It stops once no more than this is held.
    Idle { kept_bytes: u64 },
    /// The program's misses wait for it, but it spoils no capture.
    Asked,
    /// As the program's own `empty_cache`.
    Forced,
}

/// Empties the cache, and returns how much came back.
pub(super) fn give_back(device: usize, release: Release) -> Result<u64, Declined> {
    let attempt = || {
        let allocator = global::beneath_tools(device)?;
        // NCCL hears of each segment's end. On a thread with no context, it would make one on device 0.
        contexts::of_device(device)?.make_current()?;
        let mut is_capturing = true;
        allocator.outside_captures(&mut || is_capturing = false);
        if is_capturing {
            return Ok(Err(Declined::Capturing));
        }
        if release != Release::Forced && would_run_foreign_code(allocator) {
            return Ok(Err(Declined::ForeignCode));
        }
        let before_bytes = allocator.stats().reserved_bytes.all.current;
        match release {
            Release::Idle { kept_bytes } => sparing_captures(|| allocator.shrink_aside(kept_bytes)),
            Release::Asked => sparing_captures(|| allocator.empty_cache()),
            Release::Forced => allocator.empty_cache(),
        }?;
        Ok(Ok(before_bytes.saturating_sub(allocator.stats().reserved_bytes.all.current)))
    };
    in_background(attempt).map_err(|error| match error {
        Error::Device(DeviceError::Unavailable(cause)) => Declined::CannotWait(cause),
        error => Declined::Failed(error),
    })?
}

/// Gives the cache back whenever `period` has passed with no allocation. It reads the statistics, so an allocation
/// pays nothing for it.
pub(super) fn release_when_idle(
    device: usize,
    period: Duration,
    kept_bytes: impl Fn() -> u64 + Send + 'static,
) {
    hold_exit_for_background_work();
    let complain =
        |error: &dyn std::fmt::Display| warn_once!("idle_release_s could not give the cache back: {error}");
    let watch = move || {
        let mut timer = IdleTimer::new(period, Instant::now());
        while let Ok(stats) = in_background(|| Ok(global::beneath_tools(device)?.stats())) {
            let blocks = stats.allocated_blocks.all;
            if timer.is_due(Instant::now(), blocks.increased, blocks.decreased)
                && idle_bytes(&stats) > 0
                && let Ok(kept_bytes) = in_background(|| Ok(kept_bytes()))
                && stats.reserved_bytes.all.current > kept_bytes
            {
                match give_back(device, Release::Idle { kept_bytes }) {
                    Ok(_) | Err(Declined::Capturing) => {}
                    Err(error) => complain(&error),
                }
            }
            thread::sleep((period / LOOKS_PER_PERIOD).min(Duration::from_secs(1)));
        }
    };
    spawn_without_signals("cudapool-idle", watch).unwrap_or_else(|error| complain(&error));
}

/// When to try. A capture's end or a graph's may free memory with no sign in the statistics, so it tries again while
/// the program stays quiet, but ever more rarely.
struct IdleTimer {
    period: Duration,
    allocations: u64,
    frees: u64,
    since: Instant,
    wait: Duration,
}

impl IdleTimer {
    fn new(period: Duration, now: Instant) -> Self {
        Self { period, allocations: 0, frees: 0, since: now, wait: period }
    }

    fn is_due(&mut self, now: Instant, allocations: u64, frees: u64) -> bool {
        if allocations != self.allocations {
            (self.since, self.wait) = (now, self.period);
        } else if frees != self.frees {
            self.wait = self.period;
        }
        (self.allocations, self.frees) = (allocations, frees);
        let is_due = now - self.since >= self.wait;
        if is_due {
            (self.since, self.wait) = (now, self.wait.saturating_mul(2));
        }
        is_due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_due_a_period_after_the_last_allocation_then_ever_more_rarely_until_a_free() {
        let start = Instant::now();
        let mut timer = IdleTimer::new(Duration::from_secs(10), start);
        let is_due = |&second: &u64| {
            timer.is_due(start + Duration::from_secs(second), second.min(25), (second >= 120).into())
        };
        assert_eq!((0..150).filter(is_due).collect::<Vec<_>>(), [35, 55, 95, 120, 140]);
    }
}

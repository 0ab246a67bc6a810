//! Replaying a trace through an [`Allocator`] on a simulated device.

mod following;
mod player;

use std::fmt;

pub use following::Agreement;
use player::Player;

use super::pytorch::{PytorchModel, TieBreak};
use crate::allocators::config::Config;
use crate::allocators::error::{OutOfMemory, Result};
use crate::allocators::interface::Allocator;
use crate::allocators::pool::Pool;
use crate::device::{SimCounters, SimDevice, SimOptions};
use crate::simulator::trace::{BufferId, DeviceTrace, Trace};
use crate::support::units::MIB;

/// The size of the device when none is given: room to spare for any real trace.
pub const ROOMY_BYTES: u64 = 1 << 40;
/// Every page is simulated, so the device's size bounds the time that a replay takes.
pub const CAPACITY_BYTES_MAX: u64 = 8 << 40;

/// Which allocator serves a replay.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Policy {
    /// cudapool's own pool: the code that runs on a GPU
    Cudapool,
    /// An exact model of PyTorch's native allocator
    Pytorch,
}

impl fmt::Display for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Cudapool => "cudapool",
            Self::Pytorch => "pytorch",
        })
    }
}

/// How much of a snapshot a replay takes over, besides its requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    /// Nothing. The cache starts empty, and what is older than the history is allocated first, by address.
    Cold,
    /// The same start, but the program's private pools and `empty_cache` calls are repeated.
    Fresh,
    /// The recorded layout and addresses too, where the model of PyTorch runs with the recorded settings and
    /// the layout fits the device. Otherwise the same as `Fresh`.
    Recorded,
}

/// What to replay a trace with.
#[derive(Clone, Debug)]
pub struct Setup {
    /// The allocator.
    pub policy: Policy,
    /// Its settings.
    pub config: Config,
    /// The device's size; `None` is [`ROOMY_BYTES`].
    pub capacity_bytes: Option<u64>,
    /// What is taken over from a snapshot.
    pub start: Start,
    /// PyTorch's release. `None`: whichever best matches a recording that is followed, and otherwise 2.11.
    pub tie_break: Option<TieBreak>,
    /// Whether the last request that failed in the recording is made again, and freed at once if it succeeds.
    pub retries_failure: bool,
    /// How many operations and polls pass before queued work has finished.
    pub lag_ticks: u64,
}

impl Setup {
    /// On a roomy device, from the recorded start, without the failed request.
    pub fn new(policy: Policy, config: Config) -> Self {
        Self {
            policy,
            config,
            capacity_bytes: None,
            start: Start::Recorded,
            tie_break: None,
            retries_failure: false,
            lag_ticks: SimOptions::default().lag_ticks,
        }
    }

    /// The allocator and settings that a trace was recorded with. A CSV counts as PyTorch's, with its defaults.
    pub fn as_recorded(trace: &Trace) -> Result<Self> {
        let policy = if trace.is_from_cudapool { Policy::Cudapool } else { Policy::Pytorch };
        Ok(Self::new(policy, trace.settings.parse()?))
    }

    /// The same on a device of this size.
    pub fn on(&self, capacity_bytes: u64) -> Self {
        Self { capacity_bytes: Some(capacity_bytes), ..self.clone() }
    }

    /// Whether both name one allocator with settings that mean the same.
    pub fn is_same_allocator(&self, other: &Self) -> bool {
        let meaning = |setup: &Self| {
            let is_expandable = setup.config.expandable_segments.unwrap_or(setup.policy == Policy::Cudapool);
            (setup.policy, Config { expandable_segments: Some(is_expandable), ..setup.config.clone() })
        };
        meaning(self) == meaning(other)
    }

    fn new_device(&self) -> SimDevice {
        SimDevice::with_options(SimOptions {
            capacity_bytes: self.capacity_bytes.unwrap_or(ROOMY_BYTES),
            lag_ticks: self.lag_ticks,
            // A GPU's addresses would not run out, and these stand for 9/8 of the device per stream.
            address_space_bytes: Some(1 << 62),
            ..SimOptions::default()
        })
    }
}

/// What a replay showed.
#[derive(Clone, Debug)]
pub struct Outcome {
    /// The request that did not fit, at which the replay stopped.
    pub failure: Option<Failure>,
    /// The peak of the whole trace's requested bytes, with the failed request if the setup retries it.
    pub peak_live_bytes: u64,
    /// The peak of the allocator's own statistic. Unlike the device's, it leaves out pages that are created
    /// for a request and given back because the rest did not fit.
    pub allocator_peak_reserved_bytes: u64,
    /// What the device saw.
    pub counters: SimCounters,
    /// How closely it matched the recording, if it followed one.
    pub agreement: Option<Agreement>,
}

impl Outcome {
    /// Whether every request was served.
    pub fn fits(&self) -> bool {
        self.failure.is_none()
    }

    /// The most physical memory that was held.
    pub fn peak_reserved_bytes(&self) -> u64 {
        self.counters.peak_held_bytes
    }

    /// The driver's memory calls, a ranged one counted once for each mapping.
    pub fn driver_calls(&self) -> u64 {
        self.counters.memory_calls
    }

    /// The share by which `bytes` exceeds peak live memory.
    pub fn excess(&self, bytes: u64) -> f64 {
        bytes.saturating_sub(self.peak_live_bytes) as f64 / self.peak_live_bytes.max(1) as f64
    }
}

/// A request that did not fit.
#[derive(Clone, Debug)]
pub struct Failure {
    /// How many operations came before it: allocations, those older than the history included, frees, stream
    /// records and `empty_cache` calls.
    pub operation: u64,
    /// Its index among the events; `None` for a buffer that is older than the history.
    pub event: Option<usize>,
    /// The allocator's figures.
    pub figures: OutOfMemory,
}

/// The state just after one allocation or free.
pub struct Step<'a> {
    /// The number of events replayed so far; 0 while older buffers are allocated.
    pub moment: usize,
    /// The buffer, or `NO_BUFFER` for the retry of a failed request.
    pub buffer: BufferId,
    /// Where the allocator put it.
    pub address: u64,
    /// Its requested size.
    pub bytes: u64,
    /// Whether it was allocated, and not freed.
    pub is_allocation: bool,
    /// The requested sizes of all live buffers.
    pub live_bytes: u64,
    /// The physical memory held.
    pub held_bytes: u64,
    /// The allocator, for a snapshot of its layout.
    pub allocator: &'a dyn Allocator,
}

/// Replays one device's history, which must belong to `trace`.
pub fn replay(trace: &Trace, history: &DeviceTrace, setup: &Setup) -> Result<Outcome> {
    replay_with(trace, history, setup, None)
}

/// Like [`replay`], and shows `watch` every allocation and free.
pub fn replay_watched(
    trace: &Trace,
    history: &DeviceTrace,
    setup: &Setup,
    watch: &mut dyn FnMut(Step),
) -> Result<Outcome> {
    replay_with(trace, history, setup, Some(watch))
}

type Watcher<'a> = Option<&'a mut (dyn FnMut(Step) + 'a)>;

fn replay_with(trace: &Trace, history: &DeviceTrace, setup: &Setup, watch: Watcher) -> Result<Outcome> {
    let follows = setup.start == Start::Recorded
        && setup.policy == Policy::Pytorch
        && history.has_layout()
        && Setup::as_recorded(trace).is_ok_and(|recorded| recorded.is_same_allocator(setup));
    let mut tie_break = setup.tie_break;
    if follows {
        if tie_break.is_none()
            && let Some((best, outcome)) = following::best_match(history, setup)
        {
            if setup.capacity_bytes.is_none() && watch.is_none() {
                return Ok(outcome);
            }
            tie_break = Some(best);
        }
        // The watcher must not see a start that turns out not to fit.
        let tie_break = tie_break.unwrap_or_default();
        if let Ok(outcome) = following::follow(history, setup, tie_break, None) {
            return if watch.is_some() {
                following::follow(history, setup, tie_break, watch)
            } else {
                Ok(outcome)
            };
        }
    }
    let (device, config) = (setup.new_device(), setup.config.clone());
    match setup.policy {
        Policy::Cudapool => {
            Player::new(&Pool::simulated(&device, config)?, &device, history, setup, watch).play()
        }
        Policy::Pytorch => {
            let model = PytorchModel::new(&device, config, tie_break.unwrap_or_default())?;
            Player::new(&model, &device, history, setup, watch).play()
        }
    }
}

/// The smallest device, to 0.1%, that the trace completes on; `None` if it is larger than [`ROOMY_BYTES`].
/// Fitting is not strictly monotonic in the device's size, so this is one boundary, at which it does fit.
pub fn smallest_device_bytes(trace: &Trace, history: &DeviceTrace, setup: &Setup) -> Result<Option<u64>> {
    let roomy = replay(trace, history, &setup.on(ROOMY_BYTES))?;
    if !roomy.fits() {
        return Ok(None);
    }
    let tie_break = roomy.agreement.map(|agreement| agreement.tie_break).or(setup.tie_break);
    let fits = |bytes: u64| {
        replay(trace, history, &Setup { tie_break, ..setup.on(bytes) }).map(|outcome| outcome.fits())
    };
    let (mut low, mut high) = (roomy.peak_live_bytes, roomy.peak_reserved_bytes().max(2 * MIB));
    // A memory fraction keeps part of the device out of reach.
    while !fits(high)? {
        (low, high) = (high, ROOMY_BYTES.min(high + high / 4));
    }
    while high.saturating_sub(low) > (2 * MIB).max(roomy.peak_live_bytes / 1000) {
        let middle = low.midpoint(high);
        (low, high) = if fits(middle)? { (low, middle) } else { (middle, high) };
    }
    Ok(Some(high))
}

//! Explains a trace at the moment of its failure. By the time of the dump the stack has unwound, and the final
//! state misleads.

use std::collections::BTreeMap;

use super::advice::{cure, how_to_record, use_less};
use super::explanation::{Explanation, History};
use super::holes::{self, block_bytes};
use super::judgement::{Judgement, Verdict};
use super::libraries;
use super::sites::{Site, blamed_lines, top_sites};
use super::trend::{TrendKind, trend};
use super::trials::{recorded_setup, try_rivals};
use super::verdict::{fragmented, idle_matters, judge};
use crate::allocators::error::Result;
use crate::allocators::interface::{PoolId, SegmentSnapshot};
use crate::diagnosis::environment::Environment;
use crate::diagnosis::message::{Figures, Library, Source};
use crate::diagnosis::spill::{least_spill_mb, with_spill};
use crate::simulator::replay::{CAPACITY_BYTES_MAX, Failure, Policy, Setup, replay, replay_watched};
use crate::simulator::trace::{Action, Buffer, DeviceTrace, Event, Segment, Trace};
use crate::support::units::Bytes;

/// Explains one device of the trace in the file called `name`.
///
/// `capacity_bytes` is the device's size, which snapshots do not record. If the trace has no failure, it is
/// replayed on a device of that size to find one.
pub fn explain_trace(
    name: &str,
    trace: &Trace,
    device: &DeviceTrace,
    capacity_bytes: Option<u64>,
) -> Result<Explanation> {
    let environment = Environment::of(trace);
    let mut case =
        Case { trace, device, environment, figures: Figures::default(), history: History::default() };
    let recorded = recorded_setup(trace);
    let failure = device.failures().next_back();
    let mut judgement = match (failure, capacity_bytes) {
        (Some((moment, event)), _) => case.recorded_failure(moment, event, capacity_bytes, &recorded)?,
        (_, Some(capacity_bytes)) => case.replayed_failure(&recorded.on(capacity_bytes))?,
        _ => case.no_failure(),
    };
    case.add_trend(&mut judgement);
    if let Some(step) = case.contradiction() {
        judgement = match judgement.verdict {
            Verdict::NoFailure => Judgement::new(
                Verdict::Inconsistent,
                format!("{MISFIT}, so its figures cannot be trusted."),
            )
            .because(step)
            .advise(format!(
                "Record it again in one go, with no action skipped, and do not join or edit snapshots. {}",
                how_to_record(&environment)
            )),
            _ => judgement.doubt(format!("{MISFIT}: {step}.")),
        };
    }
    if let Err(error) = Setup::as_recorded(trace) {
        judgement
            .unknown
            .push(format!("The recorded settings cannot be read, so the defaults are assumed: {error}"));
    }
    if trace.stacks.is_empty() && !device.buffers.is_empty() {
        judgement.unknown.push("Which lines allocated the memory: the trace has no call stacks.".to_owned());
    }
    let figures = Figures { device: u32::try_from(device.ordinal).ok(), ..case.figures };
    Ok(Explanation {
        history: Some(case.history),
        failure_time_us: failure.map(|(_, event)| event.time_us).filter(|&time_us| time_us > 0),
        ..Explanation::new(judgement, name, &format!(", device {}", device.ordinal), trace.rank, figures)
    })
}

const MISFIT: &str = "The snapshot's history does not fit its segments";

/// The evidence gathered so far.
struct Case<'a> {
    trace: &'a Trace,
    device: &'a DeviceTrace,
    environment: Environment,
    figures: Figures,
    history: History,
}

impl Case<'_> {
    fn recorded_failure(
        &mut self,
        moment: usize,
        event: &Event,
        total_bytes: Option<u64>,
        recorded: &Setup,
    ) -> Result<Judgement> {
        self.look_at(moment, Some(event));
        let mut judgement = if self.trace.is_from_rmm {
            self.figures = Figures { request_bytes: Some(event.bytes), total_bytes, ..self.figures.clone() };
            libraries::refused(Library::Rmm, &self.figures)
        } else if let Some(profiled) = &self.device.profiled {
            let live_bytes = self.figures.live_bytes.unwrap_or(0);
            self.figures.request_bytes = Some(event.bytes);
            self.figures.total_bytes =
                total_bytes.or(profiled.total_bytes).map(|bytes| bytes.min(CAPACITY_BYTES_MAX));
            self.figures.idle_bytes =
                profiled.held_at_failure_bytes.map(|held| held.saturating_sub(live_bytes));
            // What the process once held is the most that it is known to have been able to reach.
            let reach_bytes = profiled.peak_held_bytes.min(CAPACITY_BYTES_MAX);
            self.judge_and_try(&Setup { retries_failure: true, ..recorded.on(reach_bytes) })?
        } else {
            self.failure_in_snapshot(event, total_bytes, recorded)?
        };
        let (failures, later) = (self.device.failures().count(), allocations(&self.device.events[moment..]));
        if failures > 1 || later > 0 {
            judgement.unknown.push(format!(
                "Whether this failure ended the job. It is the last of {failures} in the trace, and {later} \
                 allocations follow it."
            ));
        }
        Ok(judgement)
    }

    fn failure_in_snapshot(
        &mut self,
        event: &Event,
        total_bytes: Option<u64>,
        recorded: &Setup,
    ) -> Result<Judgement> {
        self.look_at_layout(event.stream);
        let fraction = recorded.config.memory_fraction;
        let limit_bytes =
            total_bytes.filter(|_| fraction < 1.0).map(|bytes| (bytes as f64 * fraction) as u64);
        self.figures = Figures {
            request_bytes: Some(event.bytes),
            free_bytes: Some(event.address.min(CAPACITY_BYTES_MAX)),
            limit_bytes: recorded.config.memory_limit_bytes.or(limit_bytes),
            total_bytes,
            ..self.figures.clone()
        };
        let reach_bytes =
            self.device.capacity_at_failure_bytes().unwrap_or(event.address).min(CAPACITY_BYTES_MAX);
        let mut judgement =
            self.judge_and_try(&Setup { retries_failure: true, ..recorded.on(reach_bytes) })?;
        if matches!(judgement.verdict, Verdict::Fragmented | Verdict::Full)
            && self.recorded_free_was_pending(event, recorded)
        {
            blame_pending_free(&mut judgement);
        }
        if total_bytes.is_none() && judgement.verdict != Verdict::Capped {
            judgement.unknown.push(format!(
                "A snapshot does not record the device's size. This process could reach {}; if the device is much \
                 larger, something else held the rest. Give --capacity to check.",
                Bytes(reach_bytes)
            ));
        }
        Ok(judgement)
    }

    fn replayed_failure(&mut self, setup: &Setup) -> Result<Judgement> {
        let capacity = Bytes(setup.capacity_bytes.unwrap_or(0));
        let Some(failure) = replay(self.trace, self.device, setup)?.failure else {
            let mut judgement = self.no_failure();
            judgement.arithmetic.push(format!("replayed on {capacity}, every request fits"));
            judgement.advice.clear();
            return Ok(judgement);
        };
        self.look_at(failure.event.unwrap_or(0), failure.event.map(|index| &self.device.events[index]));
        let figures = &failure.figures;
        self.figures = Figures {
            request_bytes: Some(figures.request_bytes),
            total_bytes: Some(figures.device_total_bytes),
            free_bytes: Some(figures.device_free_bytes),
            live_bytes: Some(figures.live_bytes),
            idle_bytes: Some(figures.held_bytes.saturating_sub(figures.live_bytes)),
            limit_bytes: Some(figures.limit_bytes).filter(|&bytes| bytes < figures.device_total_bytes),
            source: Source::Snapshot,
            ..Figures::default()
        };
        let mut judgement = self.judge_and_try(setup)?;
        if matches!(judgement.verdict, Verdict::Fragmented | Verdict::Full)
            && self.replayed_free_was_pending(&failure, setup)?
        {
            blame_pending_free(&mut judgement);
        } else if judgement.verdict == Verdict::Fragmented {
            judgement
                .arithmetic
                .push(format!("but the largest hole was {}", Bytes(figures.largest_free_block_bytes)));
            self.history.pinning_sites = self.pins_at_replayed_failure(setup)?;
        }
        let step = format!("replayed on {capacity}, the trace fails at operation {}", failure.operation);
        judgement.arithmetic.insert(0, step);
        Ok(judgement)
    }

    /// PyTorch waits for pending frees before it gives up, but does not search its cache again. So a block that
    /// fits was pending if the request passes when no work is ever late.
    fn replayed_free_was_pending(&self, failure: &Failure, setup: &Setup) -> Result<bool> {
        let uses_other_streams = self.device.events.iter().any(|event| event.action == Action::RecordStream);
        if !uses_other_streams || failure.figures.largest_free_block_bytes < failure.figures.request_bytes {
            return Ok(false);
        }
        let without_lag = replay(self.trace, self.device, &Setup { lag_ticks: 0, ..setup.clone() })?;
        Ok(without_lag.failure.is_none_or(|later| later.operation > failure.operation))
    }

    /// In a snapshot, that wait shows as frees that complete just before the failure and leave a hole that fits.
    fn recorded_free_was_pending(&self, failed: &Event, recorded: &Setup) -> bool {
        let before = self.device.events[..self.history.moment].iter().rev();
        let mut waited_for = before
            .take_while(|event| event.action == Action::FreeCompleted || event.reserved_change_bytes() < 0);
        recorded.policy == Policy::Pytorch
            && recorded.config.max_split_size_bytes.is_none()
            && self.history.holes.as_ref().is_some_and(|holes| holes.largest_own_bytes >= failed.bytes)
            && waited_for.any(|event| event.action == Action::FreeCompleted && event.stream == failed.stream)
    }

    /// A moment at which more was live than held, which no allocator can bring about.
    fn contradiction(&self) -> Option<String> {
        // cudapool can put live memory to sleep, or on the host.
        if self.trace.is_from_cudapool || !self.device.has_layout() {
            return None;
        }
        let states = self.device.live_bytes().zip(self.device.reserved_bytes());
        let (live, held) =
            states.filter(|(live, held)| live > held).max_by_key(|(live, held)| live - held)?;
        Some(format!("{} live > {} held, at the same moment", Bytes(live), Bytes(held)))
    }

    /// A replay shows its layout only between steps, so it runs once to count them and once to stop at the last.
    fn pins_at_replayed_failure(&self, setup: &Setup) -> Result<Vec<Site>> {
        let mut steps_left = 0usize;
        replay_watched(self.trace, self.device, setup, &mut |_| steps_left += 1)?;
        let (mut live, mut segments) = (BTreeMap::new(), Vec::new());
        replay_watched(self.trace, self.device, setup, &mut |step| {
            match self.device.buffers.get(step.buffer as usize).filter(|_| step.is_allocation) {
                Some(&buffer) => {
                    live.insert(step.address, Buffer { address: step.address, block_bytes: None, ..buffer })
                }
                None => live.remove(&step.address),
            };
            steps_left = steps_left.saturating_sub(1);
            if steps_left == 0 {
                segments = step.allocator.snapshot().segments;
            }
        })?;
        let as_traced = |&SegmentSnapshot { address, bytes, pool, is_small, is_expandable, .. }| Segment {
            address,
            bytes,
            stream: 0,
            pool: u16::from(pool != PoolId::GENERAL),
            is_small,
            is_expandable,
        };
        let segments: Vec<Segment> = segments.iter().map(as_traced).collect();
        Ok(top_sites(&self.trace.stacks, holes::survey(&segments, &Vec::from_iter(live.values()), 0).1))
    }

    fn no_failure(&mut self) -> Judgement {
        let device = self.device;
        // The last of equal peaks is the one with the most cache around it.
        let peak = device.live_bytes().enumerate().max_by_key(|&(_, bytes)| bytes);
        self.look_at(peak.map_or(0, |(moment, _)| moment), None);
        let mut judgement = Judgement::new(Verdict::NoFailure, "The trace records no failed request.");
        let (live, held) = (device.peak_live_bytes, device.peak_reserved_bytes());
        if device.buffers.is_empty() && held == 0 {
            judgement.summary = "The trace is empty: the process held no GPU memory.".to_owned();
            return judgement;
        }
        if device.has_layout() {
            self.look_at_layout(0);
            let excess = held.saturating_sub(live);
            let (waste, excess, held, live) =
                (100.0 * excess as f64 / live.max(1) as f64, Bytes(excess), Bytes(held), Bytes(live));
            judgement.arithmetic.push(if device.has_history() {
                format!("{held} peak held - {live} peak live = {excess} never needed ({waste:.1}% waste)")
            } else {
                format!("{held} held - {live} live = {excess} idle at the time of the dump")
            });
        } else if let Some(profiled) =
            device.profiled.as_ref().filter(|profiled| profiled.peak_held_bytes > 0)
        {
            let (held, excess) = (profiled.peak_held_bytes, profiled.peak_held_bytes.saturating_sub(live));
            (self.figures.idle_bytes, self.figures.total_bytes) = (Some(excess), profiled.total_bytes);
            let step = format!(
                "{} peak held - {} peak live = {} not needed while the profiler ran",
                Bytes(held),
                Bytes(live),
                Bytes(excess)
            );
            judgement.arithmetic.push(step);
            judgement.unknown.push(format!(
                "A profile does not show streams, or where the idle memory lies. {}",
                how_to_record(&self.environment)
            ));
        } else {
            judgement.arithmetic.push(format!("{} peak live", Bytes(live)));
        }
        if !device.has_history() {
            judgement.summary = "The snapshot has no history, so a failure would not show in it.".to_owned();
            judgement = judgement
                .advise(how_to_record(&self.environment))
                .doubt("Whether a request failed, and what was live at that moment.");
            if idle_matters(self.figures.idle_bytes.unwrap_or(0), held) {
                judgement = judgement.advise(
                    "Much is idle. That points to fragmentation only if the dump was made at the failure: once the \
                     stack has unwound, the failed step's tensors count as idle.",
                );
            }
        } else {
            judgement
                .advice
                .push("Give --capacity to see whether and why it would fail on a smaller device.".to_owned());
        }
        judgement
    }

    /// Notes what was live at a moment, and who asked for more.
    fn look_at(&mut self, moment: usize, failed: Option<&Event>) {
        let stacks = &self.trace.stacks;
        self.history.moment = moment;
        self.history.moment_name = match self.device.has_history() {
            _ if failed.is_some() => "failure",
            true => "peak",
            false => "dump",
        };
        self.history.live_sites =
            top_sites(stacks, self.device.live_at(moment).map(|buffer| (buffer, buffer.bytes)));
        self.history.failed_at = failed
            .and_then(|event| blamed_lines(stacks, event.stack))
            .map(|(site, via)| site + &via.map_or(String::new(), |via| format!(" via {via}")));
        self.figures.live_bytes = Some(self.device.live_at(moment).map(|buffer| buffer.bytes).sum());
        self.figures.source = Source::Snapshot;
    }

    /// Notes where the recorded allocator's idle memory lay at that moment.
    fn look_at_layout(&mut self, asking_stream: u16) {
        let segments = self.device.segments_at(self.history.moment);
        let mut live: Vec<&Buffer> = self.device.live_at(self.history.moment).collect();
        live.sort_by_key(|buffer| buffer.address);
        let (holes, pins) = holes::survey(&segments, &live, asking_stream);
        let held_bytes =
            segments.iter().fold(0u64, |sum, segment| sum.saturating_add(segment.bytes)).min(1 << 60);
        let live_bytes =
            live.iter().copied().map(block_bytes).fold(holes.private_bytes, u64::saturating_add).min(1 << 60);
        self.figures.live_bytes = Some(live_bytes);
        self.figures.idle_bytes = Some(held_bytes.saturating_sub(live_bytes));
        self.figures.private_idle_bytes = Some(holes.private_bytes).filter(|&bytes| bytes > 0);
        self.history.pinning_sites = top_sites(&self.trace.stacks, pins);
        self.history.holes = Some(holes);
    }

    /// Judges the figures. Where idle memory might have served, replays decide what to advise.
    fn judge_and_try(&mut self, failed: &Setup) -> Result<Judgement> {
        let mut judgement = self.judge_and_try_rivals(failed)?;
        let is_short = matches!(judgement.verdict, Verdict::Fragmented | Verdict::Full | Verdict::Capped);
        if is_short
            && self.environment.takes(Policy::Cudapool)
            && !self.history.replays.iter().any(|trial| trial.fits)
        {
            self.history.spill_mb =
                least_spill_mb(self.trace, self.device, failed)?.filter(|&spill_mb| spill_mb > 0);
        }
        judgement.advice.extend(self.history.spill_mb.map(|spill_mb| {
            let line = self.environment.line(Policy::Cudapool, &with_spill(failed, spill_mb).to_string());
            format!(
                "If this peak is rare, let it spill to host memory, which is slow while it lasts. The replay fits with \
                 `{line}`; allow more for the rest of the step."
            )
        }));
        Ok(judgement)
    }

    fn judge_and_try_rivals(&mut self, failed: &Setup) -> Result<Judgement> {
        let mut judgement = judge(&self.figures, &self.environment);
        let [request, free, idle] =
            [self.figures.request_bytes, self.figures.free_bytes, self.figures.idle_bytes]
                .map(|bytes| bytes.unwrap_or(0));
        if !matches!(judgement.verdict, Verdict::Fragmented | Verdict::Full) || request > free + idle {
            return Ok(judgement);
        }
        self.history.replays = try_rivals(self.trace, self.device, failed, &self.environment)?;
        let cures = self.history.replays.iter().filter(|trial| trial.fits);
        let cures: Vec<String> = cures
            .map(|trial| {
                format!(
                    "The replay fits with `{}`",
                    trial.instruction(&self.trace.settings, &self.environment)
                )
            })
            .collect();
        if !cures.is_empty() {
            if judgement.verdict == Verdict::Full && failed.retries_failure {
                // The job stopped here, so this request was hardly its last.
                judgement = Judgement { summary: "Live tensors fill the device.".to_owned(), ..judgement };
                judgement.advice =
                    vec![use_less(&self.environment), format!("{}, but with little to spare.", cures[0])];
            } else {
                // A whole trace that fits proves that even a thin margin of idle memory was enough.
                judgement = Judgement { advice: cures, ..fragmented(&self.figures, &self.environment) };
            }
            judgement.unknown.push("Steps after the end of the trace may need more.".to_owned());
            if !self.device.older_buffers.is_empty() {
                let unknown = "The replays start with the tensors from before the history packed tightly, which flatters \
                    them. Record from the start of the program to be sure.";
                judgement.unknown.push(unknown.to_owned());
            }
        } else if judgement.verdict == Verdict::Fragmented {
            judgement.advice = vec![match self.device.peak_live_bytes {
                peak if Some(peak) > failed.capacity_bytes => {
                    format!(
                        "Live memory reaches {} elsewhere in the trace, so no setting will help. Hold less at once.",
                        Bytes(peak)
                    )
                }
                _ if self.history.replays.is_empty() => cure(Source::Snapshot, &self.environment),
                _ => "No other allocator fits it in a replay. `cudapool tune` searches further; \
                      failing that, hold less at once."
                    .to_owned(),
            }];
        }
        if let Some(holes) = self.history.holes.as_ref().filter(|_| judgement.verdict == Verdict::Fragmented)
        {
            judgement.arithmetic.push(format!(
                "but it lay in {} holes, the largest of {}",
                holes.count,
                Bytes(holes.largest_bytes)
            ));
            if holes.other_stream_bytes > idle / 10 {
                judgement
                    .arithmetic
                    .push(format!("{} of it was cached for other streams", Bytes(holes.other_stream_bytes)));
            }
        }
        Ok(judgement)
    }

    fn add_trend(&mut self, judgement: &mut Judgement) {
        let end = if !judgement.is_failure() { self.device.events.len() } else { self.history.moment };
        self.history.trend = trend(self.trace, self.device, end, &self.environment);
        let is_steady = self.history.trend.as_ref().map(|trend| trend.kind == TrendKind::Steady);
        let is_too_short = is_steady.is_none_or(|is_steady| is_steady && self.trace.step_ends_us.len() == 1);
        if is_too_short && self.device.has_history() && self.device.has_layout() {
            let unknown =
                "Whether memory grows from step to step: the history is too short. Record two steps or more.";
            judgement.unknown.push(unknown.to_owned());
        }
        let live_bytes = self.figures.live_bytes.unwrap_or(0);
        if let Some(trend) = &self.history.trend
            && trend.kind == TrendKind::Leak
            && trend.growth_bytes > live_bytes / 50
        {
            let place = trend.sites.first().filter(|_| !self.trace.stacks.is_empty());
            let place =
                place.map_or(String::new(), |site| format!(", most of it allocated at {}", site.site));
            judgement
                .advice
                .insert(0, format!("First fix the leak of {}{place}.", Bytes(trend.growth_bytes)));
        }
    }
}

fn blame_pending_free(judgement: &mut Judgement) {
    judgement.verdict = Verdict::Fragmented;
    judgement.summary =
        "A freed block would have fitted, but it was waiting for another stream (record_stream).".to_owned();
    judgement.arithmetic.retain(|step| !step.starts_with("but it lay"));
    let advice = "A retry of the request would pass: PyTorch waits for that stream before it gives up, but does not look \
        at its cache again. Synchronise with the stream before the request, or keep the tensor until the other stream \
        is done with it and leave out record_stream.";
    judgement.advice.insert(0, advice.to_owned());
}

fn allocations(events: &[Event]) -> usize {
    events.iter().filter(|event| event.action == Action::Alloc).count()
}

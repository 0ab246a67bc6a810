//! Splits what is live at one moment into weights, gradients, optimizer state, activations and the rest.
//!
//! A dry run names the first three in a tensor's outermost frame. Elsewhere the stack and the lifetime have to tell.

use cudapool::simulator::trace::{Buffer, DeviceTrace, Frame, StackId, Trace};
use rustc_hash::FxHashMap;
use serde::Serialize;

use super::explain::{Site, is_backward, top_sites};
use super::phases::{Phase, Phases};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Part {
    Weights,
    Gradients,
    Optimizer,
    Activations,
    Other,
}

impl Part {
    pub const ALL: [Self; 5] =
        [Self::Weights, Self::Gradients, Self::Optimizer, Self::Activations, Self::Other];

    pub fn name(self) -> &'static str {
        ["weights", "gradients", "optimizer state", "activations", "other"][self as usize]
    }
}

/// One part, with the lines that made most of it.
#[derive(Clone, Debug)]
pub struct Share {
    pub part: Part,
    pub bytes: u64,
    pub sites: Vec<Site>,
}

/// What a stack says of its allocations.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Origin {
    Named(Part),
    Loading,
    Forward,
    Backward,
    OptimizerStep,
    Elsewhere,
}

fn origin(trace: &Trace, stack: StackId) -> Origin {
    let frames = || trace.stacks.frames(stack);
    let named = |frame: &Frame| match &*frame.function {
        "<weights>" => Some(Part::Weights),
        "<gradients>" => Some(Part::Gradients),
        "<optimizer>" => Some(Part::Optimizer),
        "<workspace>" => Some(Part::Other),
        _ => None,
    };
    if let Some(part) = frames().next_back().and_then(named) {
        return Origin::Named(part);
    }
    // The innermost sign counts: an optimizer may run a whole step as its closure.
    let sign = |frame: &Frame| match &*frame.function {
        "_init_group" => Some(Origin::Named(Part::Optimizer)),
        // Sharded training gathers a layer's weights, and scatters its gradients, in buffers of their own.
        name if name.contains("all_gather") && frame.file.contains("fsdp") => {
            Some(Origin::Named(Part::Weights))
        }
        "_alloc_padded_unsharded_flat_param" => Some(Origin::Named(Part::Weights)),
        "foreach_reduce" | "_reduce_grad" => Some(Origin::Named(Part::Gradients)),
        "forward" | "_call_impl" | "generate" | "closure" => Some(Origin::Forward),
        _ if is_backward(frame) => Some(Origin::Backward),
        _ if frame.file.contains("/optim/") => Some(Origin::OptimizerStep),
        _ => None,
    };
    let is_loading = |frame: &Frame| {
        matches!(&*frame.function, "_apply" | "__init__" | "from_pretrained")
            || frame.file.contains("model_loading")
    };
    let is_compiled =
        || frames().any(|frame| frame.file.contains("/_inductor/") || frame.file.contains("/_dynamo/"));
    frames().find_map(sign).unwrap_or_else(|| {
        // An engine makes its key-value cache as it loads.
        if frames().any(|frame| frame.function.contains("kv_cache")) {
            Origin::Named(Part::Activations)
        } else if frames().any(is_loading) && !is_compiled() {
            Origin::Loading
        } else {
            Origin::Elsewhere
        }
    })
}

/// Whether a batch, or what a forward pass makes of it, may be allocated there.
pub fn may_hold_batch(trace: &Trace, stack: StackId) -> bool {
    matches!(origin(trace, stack), Origin::Forward | Origin::Elsewhere)
}

/// The last moment at which most is live.
pub fn peak_moment(history: &DeviceTrace) -> usize {
    history.live_bytes().enumerate().max_by_key(|&(_, bytes)| bytes).map_or(0, |(moment, _)| moment)
}

/// Tells which part each buffer of one history belongs to.
pub struct Sorter<'a> {
    trace: &'a Trace,
    history: &'a DeviceTrace,
    pub phases: Phases,
    origins: FxHashMap<StackId, Origin>,
    has_names: bool,
    /// How many weights there are of each size.
    pub weight_sizes: FxHashMap<u64, usize>,
}

impl<'a> Sorter<'a> {
    pub fn new(trace: &'a Trace, history: &'a DeviceTrace) -> Self {
        let mut origins: FxHashMap<StackId, Origin> = FxHashMap::default();
        let failed = history.failures().map(|(_, event)| event.stack);
        for stack in history.buffers.iter().map(|buffer| buffer.stack).chain(failed) {
            origins.entry(stack).or_insert_with(|| origin(trace, stack));
        }
        let has_names = trace.stacks.all_frames().iter().any(|frame| &*frame.function == "<weights>");
        let (phases, weight_sizes) = (Phases::of(trace, history), FxHashMap::default());
        let mut sorter = Self { trace, history, phases, origins, has_names, weight_sizes };
        let mut sizes = FxHashMap::default();
        let moment =
            history.failures().next_back().map_or_else(|| peak_moment(history), |(moment, _)| moment);
        for weight in history.live_at(moment).filter(|buffer| sorter.part(buffer) == Part::Weights) {
            *sizes.entry(weight.bytes).or_default() += 1;
        }
        sorter.weight_sizes = sizes;
        sorter
    }

    pub fn part(&self, buffer: &Buffer) -> Part {
        let steps_before = |event: Option<u32>, otherwise: u64| {
            let time_us = event.map_or(otherwise, |index| self.history.events[index as usize].time_us);
            self.trace.step_ends_us.partition_point(|&end_us| end_us < time_us)
        };
        let steps_outlived =
            steps_before(buffer.freed_at, u64::MAX).saturating_sub(steps_before(buffer.allocated_at, 0));
        let origin = self.origins.get(&buffer.stack).copied().unwrap_or(Origin::Elsewhere);
        match (origin, self.by_lifetime(buffer, origin).filter(|_| !self.has_names)) {
            (Origin::Named(part), _) | (_, Some(part)) => part,
            // Where weights have names, one without is a copy that was replaced, as by a cast.
            (Origin::Loading, _) if !self.has_names || buffer.freed_at.is_some() => Part::Weights,
            // A step's outputs last into the next. What lasts longer is a workspace, a bucket or data.
            _ if steps_outlived >= 2 => Part::Other,
            (Origin::Forward | Origin::Backward, _) => Part::Activations,
            (Origin::Elsewhere, _) if !self.trace.step_ends_us.is_empty() => Part::Activations,
            (Origin::Elsewhere, _) if !self.has_names && self.is_in_step(buffer) => Part::Activations,
            _ => Part::Other,
        }
    }

    /// What outlasts the pass that made it is a gradient or the optimizer's state.
    fn by_lifetime(&self, buffer: &Buffer, origin: Origin) -> Option<Part> {
        let Some(allocated_at) = buffer.allocated_at else {
            return (buffer.stack == StackId::NONE
                && buffer.freed_at.is_none()
                && self.history.has_history())
            .then_some(Part::Weights);
        };
        let pass = self.phases.pass_at(allocated_at)?;
        let outlasts = |event: u32| buffer.freed_at.is_none_or(|freed_at| freed_at > event);
        match self.phases.of_buffer(buffer)? {
            Phase::Backward if origin != Origin::Forward && self.weight_sizes.contains_key(&buffer.bytes) => {
                outlasts(pass.last).then_some(Part::Gradients)
            }
            Phase::Optimizer => {
                let passes = self.phases.passes();
                let next = passes.get(passes.partition_point(|other| other.first <= pass.first))?;
                outlasts(next.first).then_some(Part::Optimizer)
            }
            _ => None,
        }
    }

    fn is_in_step(&self, buffer: &Buffer) -> bool {
        let pass = buffer.allocated_at.and_then(|event| self.phases.pass_at(event));
        pass.is_some_and(|pass| pass.phase != Phase::Loading)
    }

    /// One share for each of [`Part::ALL`]. They add up to what is live and awake.
    pub fn split(&self, moment: usize) -> Vec<Share> {
        let live: Vec<(&Buffer, Part)> =
            self.history.awake_at(moment).map(|buffer| (buffer, self.part(buffer))).collect();
        let share = |part: Part| {
            let sizes = live.iter().filter(|pair| pair.1 == part).map(|&(buffer, _)| (buffer, buffer.bytes));
            Share {
                part,
                bytes: sizes.clone().map(|(_, bytes)| bytes).sum(),
                sites: top_sites(&self.trace.stacks, sizes),
            }
        };
        Part::ALL.map(share).into()
    }
}

/// [`Sorter::split`], for one moment.
pub fn split(trace: &Trace, history: &DeviceTrace, moment: usize) -> Vec<Share> {
    Sorter::new(trace, history).split(moment)
}

/// The moment at which most is live in a forward pass, if the stacks show one.
pub fn forward_peak_moment(trace: &Trace, history: &DeviceTrace) -> Option<usize> {
    let mut origins: FxHashMap<StackId, Origin> = FxHashMap::default();
    let after_events = history.live_bytes().enumerate().skip(1).zip(&history.events);
    let in_forward = after_events.filter(|(_, event)| {
        *origins.entry(event.stack).or_insert_with(|| origin(trace, event.stack)) == Origin::Forward
    });
    in_forward.max_by_key(|&((_, bytes), _)| bytes).map(|((moment, _), _)| moment)
}

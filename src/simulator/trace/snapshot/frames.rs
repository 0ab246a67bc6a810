//! Turning a snapshot's lists of frames into stacks, doing the work for a shared object only once.

use std::collections::HashMap;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::record::{Key, Records};
use crate::simulator::trace::document::Value;
use crate::simulator::trace::error::ReadResult;
use crate::simulator::trace::stacks::{FRAMES_MAX, Frame, FrameId, StackId, Stacks, cut_name};

/// The caches start again at this size, since old snapshots share nothing and would only fill them.
const CACHED_MAX: usize = 1 << 16;

pub struct StackReader<'a> {
    records: &'a Records<'a>,
    pub stacks: Stacks,
    stack_ids: FxHashMap<&'a [Value], StackId>,
    frame_ids: FxHashMap<Value, FrameId>,
    names: HashMap<&'a str, Arc<str>>,
}

impl<'a> StackReader<'a> {
    pub fn new(records: &'a Records<'a>) -> Self {
        let (stacks, stack_ids, frame_ids, names) = Default::default();
        Self { records, stacks, stack_ids, frame_ids, names }
    }

    pub fn stack(&mut self, frames: &'a [Value]) -> ReadResult<StackId> {
        let frames = &frames[..frames.len().min(FRAMES_MAX)];
        if frames.is_empty() {
            return Ok(StackId::NONE);
        }
        if let Some(&id) = self.stack_ids.get(frames) {
            return Ok(id);
        }
        if self.stack_ids.len().max(self.frame_ids.len()) > CACHED_MAX {
            self.stack_ids.clear();
            self.frame_ids.clear();
        }
        let ids: Vec<FrameId> = frames.iter().map(|&frame| self.frame(frame)).collect::<ReadResult<_>>()?;
        let id = self.stacks.intern(&ids);
        self.stack_ids.insert(frames, id);
        Ok(id)
    }

    /// One shared copy of a text.
    fn name(&mut self, text: Option<&'a str>) -> Arc<str> {
        let text = cut_name(text.unwrap_or_default());
        self.names.entry(text).or_insert_with(|| text.into()).clone()
    }

    fn frame(&mut self, value: Value) -> ReadResult<FrameId> {
        if let Some(&id) = self.frame_ids.get(&value) {
            return Ok(id);
        }
        let record = self.records.get(value).map_err(|error| error.at("a frame"))?;
        let line = record.number(Key::Line).and_then(|line| line.try_into().ok()).unwrap_or(0);
        let (function, file) = (self.name(record.text(Key::Name)), self.name(record.text(Key::Filename)));
        let id = self.stacks.intern_frame(Frame { function, file, line });
        self.frame_ids.insert(value, id);
        Ok(id)
    }
}

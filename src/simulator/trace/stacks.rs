//! Call stacks, each stored once.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use crate::support::rust_frames::{self, Author};

/// Outer frames beyond this many are dropped.
pub(super) const FRAMES_MAX: usize = 512;
const NAME_BYTES_MAX: usize = 1024;

/// Cuts the long names that C++ templates produce.
pub(super) fn cut_name(name: &str) -> &str {
    &name[..(0..=name.len().min(NAME_BYTES_MAX)).rfind(|&end| name.is_char_boundary(end)).unwrap_or(0)]
}

/// One line of a call stack.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Frame {
    /// The function.
    pub function: Arc<str>,
    /// Its source file, as the recording machine spelled it. It may be empty.
    pub file: Arc<str>,
    /// The line in that file; 0 if unknown.
    pub line: u32,
}

impl Frame {
    /// Whether this is Python code, rather than the C++ that a snapshot may mix in.
    pub fn is_python(&self) -> bool {
        self.file.ends_with(".py") || self.file.ends_with(".ipynb") || self.file.starts_with("<ipython")
    }

    /// Whether a compiler wrote this code. Its file is gone after the run, and its lines mean nothing to the user.
    pub fn is_generated(&self) -> bool {
        let mut parts = self.file.rsplit(['/', '\\']);
        // Inductor names a file by its hash, wherever TORCHINDUCTOR_CACHE_DIR puts it.
        let is_hash = |stem: &str| stem.len() >= 40 && stem.bytes().all(|byte| byte.is_ascii_alphanumeric());
        parts.next().and_then(|name| name.strip_suffix(".py")).is_some_and(is_hash)
            || parts.any(|folder| folder.starts_with("torchinductor_") || folder == "torch_compile_cache")
            || self.file.starts_with("<eval_with_key>")
    }

    /// Whether this is Python or Rust that the user or a library other than PyTorch wrote.
    pub fn is_outside_pytorch(&self) -> bool {
        self.obscurity() <= 1
    }

    fn is_in_folder(&self, names: &[&str]) -> bool {
        self.file.rsplit(['/', '\\']).skip(1).any(|folder| names.contains(&folder))
    }

    fn is_installed(&self) -> bool {
        self.is_in_folder(&["site-packages", "dist-packages"])
            || self.file.contains("/lib/python")
            || self.file.contains("\\Lib\\")
    }

    /// How little this frame tells the program's author: lower is better.
    fn obscurity(&self) -> u8 {
        match rust_frames::author(&self.function, &self.file) {
            Some(Author::Program) => return 0,
            Some(Author::Library) => return 1,
            Some(Author::Plumbing) => return 3,
            None => {}
        }
        match self.is_python() {
            _ if self.is_generated() => 3,
            true if !self.is_installed() && !self.is_in_folder(&["torch"]) => 0,
            true if !self.is_in_folder(&["torch"]) => 1,
            true => 2,
            false if self.line > 0 => 3,
            false => 4,
        }
    }
}

impl fmt::Display for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.file.is_empty() || &*self.file == rust_frames::NO_FILE, self.line) {
            (true, _) => write!(f, "{}", self.function),
            (false, 0) => write!(f, "{} ({})", self.file, self.function),
            (false, line) => write!(f, "{}:{line} ({})", self.file, self.function),
        }
    }
}

/// Names a stack. Equal stacks have equal ids.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct StackId(u32);

impl StackId {
    /// The empty stack, of an event that was recorded without one.
    pub const NONE: Self = Self(0);
}

/// Names a frame. Equal frames have equal ids.
pub(super) type FrameId = u32;

/// The stacks of one trace.
#[derive(Clone, Debug, Default)]
pub struct Stacks {
    frames: Vec<Frame>,
    frame_ids: HashMap<Frame, FrameId>,
    /// Stack `i` is at index `i - 1`.
    stacks: Vec<Arc<[FrameId]>>,
    stack_ids: HashMap<Arc<[FrameId]>, StackId>,
}

impl Stacks {
    /// A stack's frames, innermost first.
    pub fn frames(&self, stack: StackId) -> impl DoubleEndedIterator<Item = &Frame> {
        let ids = stack.0.checked_sub(1).map_or(&[][..], |index| &self.stacks[index as usize]);
        ids.iter().map(|&id| &self.frames[id as usize])
    }

    /// The line to blame: the innermost of the program's own Python or Rust, failing that of a library other than
    /// PyTorch, failing that the innermost that has a source line.
    pub fn call_site(&self, stack: StackId) -> Option<&Frame> {
        self.frames(stack).min_by_key(|frame| frame.obscurity())
    }

    /// The innermost line of Python outside PyTorch, which may be a library's.
    pub fn library_site(&self, stack: StackId) -> Option<&Frame> {
        self.frames(stack).find(|frame| frame.is_outside_pytorch())
    }

    /// Every frame of every stack, once.
    pub fn all_frames(&self) -> &[Frame] {
        &self.frames
    }

    /// Whether no event or buffer has a stack.
    pub fn is_empty(&self) -> bool {
        self.stacks.is_empty()
    }

    /// The stack that consists of one name and no source line.
    pub fn named(&mut self, name: &str) -> StackId {
        let frame = self.intern_frame(Frame { function: name.into(), file: "".into(), line: 0 });
        self.intern(&[frame])
    }

    pub(super) fn intern_frame(&mut self, frame: Frame) -> FrameId {
        *self.frame_ids.entry(frame).or_insert_with_key(|frame| {
            self.frames.push(frame.clone());
            self.frames.len() as FrameId - 1
        })
    }

    pub(super) fn intern(&mut self, frames: &[FrameId]) -> StackId {
        if frames.is_empty() {
            return StackId::NONE;
        }
        if let Some(&id) = self.stack_ids.get(frames) {
            return id;
        }
        let frames: Arc<[FrameId]> = frames.into();
        self.stacks.push(frames.clone());
        let id = StackId(self.stacks.len() as u32);
        self.stack_ids.insert(frames, id);
        id
    }
}

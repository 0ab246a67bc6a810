//! Recording a history on every device, and handing it out with the layout.

use std::ffi::{c_char, c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use cudapool::front_ends::{global, regions};
use cudapool::tools::{Context, Entry, Recording, current_tag};
use cudapool::{BlockState, PoolId, Result};

use super::notes::BlockNotes;
use super::segments::birth_of;
use super::{c_text, cudapool_internal_object, cudapool_internal_text_sink};
use crate::boundary::status;
use crate::public::{cudapool_pool_id, cudapool_status};

/// The bound of each device's history, or 0 when none is wanted. A device that is first used later starts its
/// own then, since starting it now would create a CUDA context on every GPU.
static HISTORY_ENTRIES_MAX: AtomicUsize = AtomicUsize::new(0);

/// Keeps the last `max_entries` events of every device; 0 stops and forgets.
#[unsafe(no_mangle)]
pub extern "C" fn cudapool_internal_record_history(max_entries: usize, clear: bool) -> cudapool_status {
    HISTORY_ENTRIES_MAX.store(max_entries, Ordering::Relaxed);
    status(|| {
        for device in global::devices() {
            let recorder = global::recorder(device)?;
            if clear {
                recorder.clear_history();
            }
            match max_entries {
                0 => recorder.stop(),
                _ => recorder.start(max_entries)?,
            }
        }
        Ok(())
    })
}

/// The context of each live block that was given one. Unlike a recorder's, it outlasts the history.
pub(super) static BLOCK_CONTEXTS: BlockNotes<Context> = BlockNotes::new();

pub(super) fn into_context(object: cudapool_internal_object) -> Option<Context> {
    (!object.data.is_null()).then(|| Arc::new(object) as Context)
}

/// Runs a call of the allocator of `device`, with `context` on its events.
pub(super) fn watch<T>(
    device: usize,
    context: Option<Context>,
    call: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let recorder = global::recorder(device)?;
    let max_entries = HISTORY_ENTRIES_MAX.load(Ordering::Relaxed);
    if max_entries > 0 && !recorder.is_recording() {
        recorder.start(max_entries)?;
    }
    match context {
        Some(context) => recorder.with_context(context, call),
        None => call(),
    }
}

/// Sends this thread's tag to `sink`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cudapool_internal_get_tag(sink: cudapool_internal_text_sink, target: *mut c_void) {
    // SAFETY: the sink came with this target.
    unsafe { sink(target, c_text(current_tag().as_deref().unwrap_or_default()).as_ptr()) };
}

#[repr(C)]
pub struct cudapool_internal_segment {
    pub device: c_int,
    pub address: u64,
    pub size: u64,
    pub stream: u64,
    pub pool: cudapool_pool_id,
    pub is_small: bool,
    pub is_expandable: bool,
    /// Whether it is a region's, or that of a graph which sleeps with one.
    pub may_sleep: bool,
    /// Rises in the order in which segments came to be.
    pub serial: u64,
    /// The `data` of the context of the call that it came from, or NULL.
    pub context: *mut c_void,
}

#[repr(C)]
pub struct cudapool_internal_block {
    pub size: u64,
    pub requested_size: u64,
    pub is_allocated: bool,
    pub is_active: bool,
    /// The `data` of its allocation's context, or NULL.
    pub context: *mut c_void,
}

#[repr(C)]
pub struct cudapool_internal_event {
    pub device: c_int,
    /// Its name in PyTorch's snapshots.
    pub action: *const c_char,
    pub address: u64,
    pub size: u64,
    pub stream: u64,
    pub pool: cudapool_pool_id,
    pub time_us: u64,
    pub context: *mut c_void,
    pub tag: *const c_char,
}

/// Receives a snapshot. Each segment is followed by its blocks. Nothing it is given outlives the call.
#[repr(C)]
pub struct cudapool_internal_visitor {
    pub target: *mut c_void,
    pub segment: unsafe extern "C" fn(target: *mut c_void, segment: &cudapool_internal_segment),
    pub block: unsafe extern "C" fn(target: *mut c_void, block: &cudapool_internal_block),
    /// NULL to leave the history out.
    pub event: Option<unsafe extern "C" fn(target: *mut c_void, event: &cudapool_internal_event)>,
}

/// Shows `visitor` the layout and the history of every device, with no lock held.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cudapool_internal_snapshot(visitor: &cudapool_internal_visitor) -> cudapool_status {
    status(|| {
        for device in global::devices() {
            let recording = global::recorder(device)?.recording_with(visitor.event.is_some());
            visit_layout(visitor, &recording);
            visit_history(visitor, &recording);
        }
        Ok(())
    })
}

fn visit_layout(visitor: &cudapool_internal_visitor, recording: &Recording) {
    for segment in &recording.snapshot.segments {
        let birth = birth_of(segment.address);
        let may_sleep = regions::holds(recording.snapshot.device, segment.address);
        let pool = if segment.pool.is_region() { PoolId::GENERAL } else { segment.pool };
        let described = cudapool_internal_segment {
            device: recording.snapshot.device as c_int,
            address: segment.address,
            size: segment.bytes,
            stream: segment.stream,
            pool: cudapool_pool_id { high: pool.0, low: pool.1 },
            is_small: segment.is_small,
            is_expandable: segment.is_expandable || may_sleep,
            may_sleep,
            serial: birth.as_ref().map_or(0, |birth| birth.serial),
            context: context_data(birth.as_ref().and_then(|birth| birth.context.as_ref())),
        };
        // SAFETY: the function came with this target.
        unsafe { (visitor.segment)(visitor.target, &described) };
        for block in &segment.blocks {
            let context = match block.state {
                BlockState::Allocated => BLOCK_CONTEXTS.get(block.address),
                _ => recording.origins.get(&block.address).and_then(|origin| origin.context.clone()),
            };
            let described = cudapool_internal_block {
                size: block.bytes,
                requested_size: block.requested_bytes,
                is_allocated: block.state == BlockState::Allocated,
                is_active: block.state != BlockState::Free,
                context: context_data(context.as_ref()),
            };
            // SAFETY: as above.
            unsafe { (visitor.block)(visitor.target, &described) };
        }
    }
}

fn visit_history(visitor: &cudapool_internal_visitor, recording: &Recording) {
    let Some(visit) = visitor.event else { return };
    for entry in &recording.history {
        // SAFETY: the function came with this target.
        describe(recording.snapshot.device, entry, |event| unsafe { visit(visitor.target, event) });
    }
}

/// Lends `reader` an entry as C sees it.
pub(super) fn describe(device: usize, entry: &Entry, reader: impl FnOnce(&cudapool_internal_event)) {
    let Entry { event, time_us, origin, .. } = entry;
    let (action, tag) = (c_text(event.action.name()), c_text(origin.tag.as_deref().unwrap_or_default()));
    reader(&cudapool_internal_event {
        device: device as c_int,
        action: action.as_ptr(),
        address: event.address,
        size: event.bytes,
        stream: event.stream,
        pool: cudapool_pool_id { high: event.pool.0, low: event.pool.1 },
        time_us: *time_us,
        context: context_data(origin.context.as_ref()),
        tag: tag.as_ptr(),
    });
}

fn context_data(context: Option<&Context>) -> *mut c_void {
    let object = context.and_then(|context| context.downcast_ref::<cudapool_internal_object>());
    object.map_or(std::ptr::null_mut(), |object| object.data)
}

//! Queued work, and graphs that capture and replay it.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use crate::machine::{CaptureMode, Status, code};
use crate::process::with;
use crate::streams::{caller, submit};
use crate::{callbacks, give, status};

type Node = Arc<dyn Fn() -> Status + Send + Sync>;

#[derive(Clone, Default)]
pub struct Graph {
    nodes: Vec<Node>,
    /// An instance of the graph gets its own references, and so does each launch until it has finished.
    objects: Vec<Arc<UserObject>>,
}

pub struct UserObject {
    data: usize,
    destroy: unsafe extern "C" fn(usize),
}

impl Drop for UserObject {
    fn drop(&mut self) {
        // SAFETY: the function came with this data, and this was the last reference.
        unsafe { (self.destroy)(self.data) };
    }
}

const MOVE_REFERENCES: u32 = 1;
const MODES: [CaptureMode; 3] = [CaptureMode::Global, CaptureMode::ThreadLocal, CaptureMode::Relaxed];

/// The graph of each capture in progress, by its id.
static CAPTURES: Mutex<BTreeMap<u64, Box<Graph>>> = Mutex::new(BTreeMap::new());

thread_local!(static THREAD_MODE: Cell<usize> = const { Cell::new(0) });

/// Queues one operation. It runs now or, if the stream is capturing, at each launch of the graph.
pub fn enqueue(stream: usize, work: impl Fn() -> Status + Send + Sync + 'static) -> Status {
    submit(stream).and_then(|_| run_or_capture(stream, work))
}

/// The same, for work that takes no time.
pub fn run_or_capture(stream: usize, work: impl Fn() -> Status + Send + Sync + 'static) -> Status {
    let mut captures = CAPTURES.lock().unwrap();
    if !captures.is_empty()
        && let Some(graph) = capture_id(stream)?.and_then(|id| captures.get_mut(&id))
    {
        graph.nodes.push(Arc::new(work));
        return Ok(());
    }
    drop(captures);
    work()
}

/// For the calls that a capture forbids unless the thread is in relaxed mode.
pub fn refuse_in_capture() -> Status {
    with(|machine| machine.refuse_unsafe_call(MODES[THREAD_MODE.get()]))
}

pub fn capture_id(stream: usize) -> Status<Option<u64>> {
    let device = caller(stream)?;
    with(|machine| machine.capture_id(device, stream))
}

unsafe fn capture_info(stream: usize, is_capturing: *mut u32, id: *mut u64) -> Status {
    let capture = capture_id(stream)?;
    give(is_capturing, capture.is_some().into()).and(give(id, capture.unwrap_or(0)))
}

fn mode_index(mode: u32) -> Status<usize> {
    Some(mode as usize).filter(|&index| index < MODES.len()).ok_or(code::INVALID_VALUE)
}

export! {
    fn cuThreadExchangeStreamCaptureMode(mode: *mut u32) { give(mode, THREAD_MODE.replace(mode_index(*mode)?) as u32) }
    fn cuStreamIsCapturing(stream: usize, state: *mut u32) { capture_info(stream, state, std::ptr::null_mut()) }
    // The further arguments of these two are outputs that are left alone.
    fn cuStreamGetCaptureInfo_v2(stream: usize, state: *mut u32, id: *mut u64, graph: *mut *mut Graph) {
        if !graph.is_null() && let Some(id) = capture_id(stream)? {
            give(graph, &raw mut **CAPTURES.lock().unwrap().get_mut(&id).ok_or(code::ILLEGAL_STATE)?)?;
        }
        capture_info(stream, state, id)
    }
    fn cuStreamGetCaptureInfo_v3(stream: usize, state: *mut u32, id: *mut u64) { capture_info(stream, state, id) }
    fn cuStreamBeginCapture_v2(stream: usize, mode: u32) {
        let (device, mode) = (caller(stream)?, MODES[mode_index(mode)?]);
        let mut captures = CAPTURES.lock().unwrap();
        captures.insert(with(|machine| machine.begin_capture(device, stream, mode))?, Box::default());
        Ok(())
    }
    // The capture ends with a new graph all the same.
    fn cuStreamBeginCaptureToGraph(stream: usize, _graph: usize, _: usize, _: usize, _: usize, mode: u32) {
        status(cuStreamBeginCapture_v2(stream, mode))
    }
    fn cuStreamEndCapture(stream: usize, graph: *mut Box<Graph>) {
        let (device, id) = (caller(stream)?, capture_id(stream)?);
        with(|machine| machine.end_capture(device, stream))?;
        give(graph, id.and_then(|id| CAPTURES.lock().unwrap().remove(&id)).unwrap_or_default())
    }
    // PyTorch warns of an empty graph, and library calls add no node here.
    fn cuGraphGetNodes(graph: *const Graph, _nodes: usize, count: *mut usize) { give(count, (*graph).nodes.len().max(1)) }
    fn cuGraphInstantiateWithFlags(runnable: *mut Box<Graph>, graph: *const Graph, _flags: u64) {
        give(runnable, Box::new((*graph).clone()))
    }
    fn cuGraphUpload(_runnable: usize, _stream: usize) { Ok(()) }
    fn cuGraphLaunch(runnable: *const Graph, stream: usize) {
        let Graph { nodes, objects } = (*runnable).clone();
        enqueue(stream, move || nodes.iter().try_for_each(|node| node()))?;
        if objects.is_empty() { Ok(()) } else { callbacks::queue(stream, move || drop(objects)) }
    }
    fn cuUserObjectCreate(object: *mut *const UserObject, data: usize, destroy: unsafe extern "C" fn(usize), count: u32) {
        let created = Arc::into_raw(Arc::new(UserObject { data, destroy }));
        (1..count).for_each(|_| Arc::increment_strong_count(created));
        give(object, created)
    }
    fn cuUserObjectRelease(object: *const UserObject, count: u32) {
        (0..count).for_each(|_| Arc::decrement_strong_count(object));
        Ok(())
    }
    fn cuGraphRetainUserObject(graph: *mut Graph, object: *const UserObject, count: u32, flags: u32) {
        let _captures = CAPTURES.lock().unwrap();
        for _ in 0..count {
            if flags != MOVE_REFERENCES {
                Arc::increment_strong_count(object);
            }
            (*graph).objects.push(Arc::from_raw(object));
        }
        Ok(())
    }
    fn cuGraphDestroy(graph: *mut Graph) {
        drop(Box::from_raw(graph));
        Ok(())
    }
    fn cuGraphExecDestroy(runnable: *mut Graph) { status(cuGraphDestroy(runnable)) }
}

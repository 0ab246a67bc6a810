//! Graph captures: which pool serves them, and whether one forbids calls that concern the whole context.

use super::{Named, Order, StreamId, StreamKey};
use crate::allocators::error::Result;
use crate::allocators::interface::{PoolId, PoolScope};
use crate::allocators::scopes::Scope;
use crate::device::{CaptureWatch, DeviceResult, Stream};

/// A capture that nobody announced, and then its graph.
pub(super) struct Graph {
    capture_id: u64,
    device: usize,
    watch: Box<dyn CaptureWatch>,
    is_open: bool,
    /// Those that it has taken memory from.
    pools: Vec<PoolId>,
}

/// Where an allocation goes.
#[derive(Clone, Copy, Debug)]
pub struct Route {
    pub stream: Named,
    pub pool: PoolId,
    /// Whether it is part of a capture, so that replays use it even after its free.
    pub is_captured: bool,
}

impl Order {
    pub fn begin_scope(&mut self, pool: PoolId, covers: PoolScope) {
        self.scopes.begin(pool, covers);
    }

    pub fn end_scope(&mut self, pool: PoolId) -> Result<Scope> {
        self.scopes.end(pool)
    }

    #[must_use]
    pub fn end_all_scopes(&mut self, pool: PoolId) -> Vec<Scope> {
        self.scopes.end_all(pool)
    }

    #[inline]
    pub fn has_scopes(&self) -> bool {
        !self.scopes.is_empty()
    }

    /// The stream and the pool of an allocation. Memory that is taken during a capture never comes from the general one.
    #[inline]
    pub fn route(&mut self, handle: Stream) -> DeviceResult<Route> {
        let named = self.name(self.key(handle))?;
        if !self.has_scopes() && named.capture.is_none() {
            return Ok(Route { stream: named, pool: PoolId::GENERAL, is_captured: false });
        }
        self.route_by_scopes(handle, named)
    }

    fn route_by_scopes(&mut self, handle: Stream, mut named: Named) -> DeviceResult<Route> {
        let device = self.device(self.own_device);
        let ask = |handle| (handle != Stream::LEGACY).then(|| device.capture_id(handle).ok().flatten())?;
        // A thread's scope does not say whether a trusted stream is capturing.
        let is_threads = |scope: &Scope| !scope.covers.may_be_capture() && scope.is_this_threads();
        named.capture = named.capture.or_else(|| self.scopes.any(is_threads).then(|| ask(handle))?);
        let capture_of =
            |other| if other == handle { named.capture.or_else(|| ask(handle)) } else { ask(other) };
        let scope = self.scopes.covering(handle, named.capture.is_some(), capture_of);
        let (pool, is_announced) = match (scope, named.capture) {
            (Some(scope), _) => (scope.pool, scope.covers.may_be_capture()),
            (None, capture) => (capture.map_or(PoolId::GENERAL, PoolId::for_capture), false),
        };
        // An announcement tells of a graph's end too, and a thread's scope inside one belongs to it.
        let is_inside_announced = scope.is_some() && self.scopes.may_be_capturing();
        if !is_announced && !is_inside_announced {
            self.watch(self.key(handle), named.capture, Some(pool))?;
        }
        Ok(Route { stream: named, pool, is_captured: is_announced || named.capture.is_some() })
    }

    /// [`Self::name`], for a call that allocates nothing. A capture that it finds is followed, if the driver allows.
    pub fn meet(&mut self, key: StreamKey) -> Option<Named> {
        let named = self.name(key).ok()?;
        if named.capture.is_some() && !self.scopes.may_be_capturing() {
            _ = self.watch(key, named.capture, None);
        }
        Some(named)
    }

    /// Follows a stream's capture to its end, which may come after that of every scope.
    pub fn follow(&mut self, handle: Stream) {
        let key = self.key(handle);
        _ = self.name(key).and_then(|named| self.watch(key, named.capture, None));
    }

    /// Follows the capture that a named stream is part of, and notes a pool that it takes from.
    fn watch(&mut self, key: StreamKey, capture: Option<u64>, pool: Option<PoolId>) -> DeviceResult<()> {
        // A capture with id 0 is spoilt, and gives no graph.
        let Some(capture_id @ 1..) = capture else { return Ok(()) };
        let index = self.graphs.iter().rposition(|graph| graph.capture_id == capture_id);
        if index.is_none() {
            let watch = self.device(key.device).watch_capture(key.handle)?;
            self.graphs.push(Graph {
                capture_id,
                device: key.device,
                watch,
                is_open: true,
                pools: Vec::new(),
            });
        }
        let last = self.graphs.len() - 1;
        let pools = &mut self.graphs[index.unwrap_or(last)].pools;
        pools.extend(pool.filter(|pool| !pools.contains(pool)));
        Ok(())
    }

    /// The pool that stands for the capture which a named stream is part of, until [`Self::take_destroyed_graphs`] has it.
    pub fn graph_of(&mut self, key: StreamKey) -> DeviceResult<Option<PoolId>> {
        let capture = if key.handle == Stream::LEGACY {
            None
        } else {
            self.device(key.device).capture_id(key.handle)?
        };
        let Some(pool) = capture.filter(|&id| id != 0).map(PoolId::for_capture) else { return Ok(None) };
        self.watch(key, capture, Some(pool)).map(|()| Some(pool))
    }

    /// Whether a graph that nobody announced has taken memory from a pool, and still exists.
    pub fn has_graph_in(&self, pool: PoolId) -> bool {
        self.graphs.iter().any(|graph| graph.pools.contains(&pool))
    }

    /// Whether the capture behind [`Self::graph_of`] goes on.
    pub fn is_open(&self, pool: PoolId) -> bool {
        let is_it = |graph: &&Graph| PoolId::for_capture(graph.capture_id) == pool;
        self.graphs.iter().find(is_it).is_some_and(|graph| graph.is_open && graph.watch.is_open())
    }

    /// The pools that were opened for graphs which have since been destroyed.
    pub fn take_destroyed_graphs(&mut self) -> Vec<PoolId> {
        let destroyed = self.graphs.extract_if(.., |graph| !graph.watch.graph_exists());
        destroyed.map(|graph| PoolId::for_capture(graph.capture_id)).collect()
    }

    /// Whether a wait for the whole device, or an event for it, could spoil a capture.
    pub fn may_be_capturing(&mut self) -> bool {
        self.may_capture_on(self.own_device)
    }

    /// The same for every device whose streams were named.
    pub fn may_capture_anywhere(&mut self) -> bool {
        self.gpus.keys().copied().collect::<Vec<_>>().into_iter().any(|ordinal| self.may_capture_on(ordinal))
    }

    pub(super) fn may_capture_on(&mut self, ordinal: usize) -> bool {
        self.graphs.iter_mut().for_each(|graph| graph.is_open = graph.is_open && graph.watch.is_open());
        self.graphs.retain(|graph| graph.is_open || !graph.pools.is_empty());
        let mut at_hand =
            self.ids.iter().filter(|(key, id)| key.device == ordinal && self.streams[id].is_at_hand());
        (ordinal == self.own_device && self.scopes.may_be_capturing())
            || self.graphs.iter().any(|graph| graph.is_open && graph.device == ordinal)
            // The legacy stream answers for every blocking stream, known or not.
            || self.device(ordinal).capture_id(Stream::LEGACY) != Ok(None)
            || at_hand.any(|(key, &id)| key.handle != Stream::LEGACY && self.is_capturing(id))
    }

    /// For a stream that is at hand. One whose status cannot be read counts as capturing.
    pub(super) fn is_capturing(&self, id: StreamId) -> bool {
        let key = self.streams[&id].key;
        self.device(key.device).capture_id(key.handle) != Ok(None)
    }
}

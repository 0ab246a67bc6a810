//! Private pools, and the scopes that route allocations to them.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::moment::{Moment, NEVER_USED};
use super::order::{Order, StreamId};
use crate::allocators::error::{Error, Result};
use crate::allocators::interface::{PoolId, PoolMemory, PoolRules, PoolScope, SegmentSource};
use crate::allocators::scopes::{Scope, Scopes};
use crate::device::{Device, Stream};

/// Its source is foreign code, so it is dropped outside the locks. So is a [`Scope`], for its filter.
pub struct PrivatePool {
    users: usize,
    memory: PoolMemory,
    rules: PoolRules,
    /// Whether a graph may have been captured into it. A replay uses blocks that look idle.
    may_be_graph: bool,
    /// When its last user left.
    released: Moment,
}

#[derive(Default)]
pub struct PrivatePools {
    pools: BTreeMap<PoolId, PrivatePool>,
    scopes: Scopes,
    /// Streams seen in a capture that no scope announces, and not yet seen out of it.
    unannounced_captures: Vec<StreamId>,
}

// Pools.
impl PrivatePools {
    pub fn users(&self, id: PoolId) -> usize {
        self.pools.get(&id).map_or(0, |pool| pool.users)
    }

    pub fn source(&self, id: PoolId) -> Option<Arc<dyn SegmentSource>> {
        match &self.pools.get(&id)?.memory {
            PoolMemory::Custom(source) => Some(source.clone()),
            _ => None,
        }
    }

    pub fn has_source(&self, id: PoolId) -> bool {
        self.pools.get(&id).is_some_and(|pool| matches!(pool.memory, PoolMemory::Custom(_)))
    }

    pub fn sources(&self) -> Vec<Arc<dyn SegmentSource>> {
        self.pools.keys().filter_map(|&id| self.source(id)).collect()
    }

    pub fn rules(&self, id: PoolId) -> PoolRules {
        self.pools.get(&id).map_or(PoolRules::default(), |pool| pool.rules)
    }

    pub fn set_rules(&mut self, id: PoolId, rules: PoolRules) -> Result<()> {
        self.used_mut(id).map(|pool| pool.rules = rules)
    }

    /// Whether a pool's new blocks are in pages, given that the device has them and the setting.
    #[inline]
    pub fn is_expandable(&self, id: PoolId, setting: Option<bool>) -> bool {
        match self.pools.get(&id).map(|pool| (&pool.memory, pool.rules.no_split)) {
            None | Some((PoolMemory::Default, false)) => setting != Some(false),
            Some((PoolMemory::SegmentsUnlessExpandable, false)) => setting == Some(true),
            _ => false,
        }
    }

    /// The pools whose idle blocks may serve the general pool.
    pub fn lenders(&self) -> impl Iterator<Item = PoolId> {
        let lends = |pool: &PrivatePool| pool.users > 0 && pool.rules.use_on_oom && !pool.may_be_graph;
        self.pools.iter().filter(move |(_, pool)| lends(pool)).map(|(&id, _)| id)
    }

    /// Whether its last user had left by a moment.
    pub fn is_abandoned(&self, id: PoolId, moment: Moment) -> bool {
        self.pools.get(&id).is_some_and(|pool| pool.users == 0 && pool.released <= moment)
    }

    /// Whether no graph can be using its idle blocks.
    pub fn holds_no_graph(&self, id: PoolId) -> bool {
        self.pools.get(&id).is_some_and(|pool| !pool.may_be_graph)
    }

    /// Whether it gives up idle memory sooner than fail a request of its own. Any other pool has promised that its
    /// addresses stay valid; a source hears when they go, and so do PyTorch's trackers.
    pub fn yields_to_itself(&self, id: PoolId) -> bool {
        let memory = self.pools.get(&id).map(|pool| &pool.memory);
        matches!(memory, Some(PoolMemory::Custom(_) | PoolMemory::SegmentsUnlessExpandable))
            && self.holds_no_graph(id)
    }

    fn used_mut(&mut self, id: PoolId) -> Result<&mut PrivatePool> {
        self.pools.get_mut(&id).filter(|pool| pool.users > 0).ok_or(Error::UnknownPool(id))
    }

    pub fn retain(&mut self, id: PoolId, memory: &PoolMemory) -> Result<()> {
        if id == PoolId::GENERAL {
            return Err(Error::InvalidArgument("pool (0, 0) is the general pool, not a private one".into()));
        }
        let pool = self.pools.entry(id).or_insert_with(|| PrivatePool {
            users: 0,
            memory: memory.clone(),
            rules: PoolRules::default(),
            may_be_graph: false,
            released: NEVER_USED,
        });
        pool.users += 1;
        Ok(())
    }

    /// Returns the scopes that this ends.
    pub fn release(&mut self, id: PoolId, now: Moment) -> Result<Vec<Scope>> {
        let pool = self.used_mut(id)?;
        (pool.users, pool.released) = (pool.users - 1, now);
        Ok(if pool.users == 0 { self.scopes.end_all(id) } else { Vec::new() })
    }

    /// Removes and returns the pools that have no user and no memory.
    pub fn remove_unused(&mut self, has_memory: impl Fn(PoolId) -> bool) -> Vec<PrivatePool> {
        let unused = self.pools.iter().filter(|&(&id, pool)| pool.users == 0 && !has_memory(id));
        let ids: Vec<PoolId> = unused.map(|(&id, _)| id).collect();
        ids.iter().filter_map(|id| self.pools.remove(id)).collect()
    }
}

// Scopes.
impl PrivatePools {
    /// The pool must have a user.
    pub fn begin(&mut self, id: PoolId, covers: PoolScope) {
        self.note_graph(id, covers.may_be_capture());
        self.scopes.begin(id, covers);
    }

    pub fn end(&mut self, id: PoolId) -> Result<Scope> {
        self.scopes.end(id)
    }

    #[inline]
    pub fn has_scopes(&self) -> bool {
        !self.scopes.is_empty() || !self.unannounced_captures.is_empty()
    }

    /// Whether there may be a capture that the streams at hand would not show.
    pub fn expects_capture(&self, order: &Order) -> bool {
        self.scopes.may_be_capturing()
            || self.unannounced_captures.iter().any(|&id| !order.is_at_hand(id) && !order.is_retired(id))
    }

    /// A stream that is not at hand cannot be asked, so its capture goes on until a call names the stream.
    #[inline]
    pub fn forget_ended_captures(&mut self, named: StreamId, order: &Order) {
        self.unannounced_captures.retain(|&id| {
            let may_ask = id == named || order.is_at_hand(id);
            !order.is_retired(id) && (!may_ask || order.is_capturing(id))
        });
    }

    /// The pool that serves an allocation. With `ask_driver`, a capture is noticed even without a scope.
    pub fn route(
        &mut self,
        stream: StreamId,
        handle: Stream,
        ask_driver: bool,
        device: &dyn Device,
    ) -> PoolId {
        let capture_of =
            |handle| (handle != Stream::LEGACY).then(|| device.capture_id(handle).ok().flatten())?;
        let is_own_region = |scope: &Scope| scope.pool.is_region() && scope.is_this_threads();
        let skips_regions = self.scopes.any(is_own_region) && capture_of(handle).is_some();
        let (scoped, is_suspected) = match self.scopes.covering(handle, skips_regions, capture_of) {
            Some(Scope { pool, covers: PoolScope::CurrentThread, .. }) => (Some(*pool), !pool.is_region()),
            Some(scope) => return scope.pool,
            None => (None, ask_driver || skips_regions || !self.unannounced_captures.is_empty()),
        };
        let Some(capture_id) = is_suspected.then(|| capture_of(handle)).flatten() else {
            return scoped.unwrap_or(PoolId::GENERAL);
        };
        if !self.unannounced_captures.contains(&stream) {
            self.unannounced_captures.push(stream);
        }
        let id = scoped.unwrap_or(PoolId::for_capture(capture_id));
        if self.users(id) == 0 {
            _ = self.retain(id, &PoolMemory::Default);
        }
        self.note_graph(id, true);
        id
    }

    fn note_graph(&mut self, id: PoolId, may_be_graph: bool) {
        self.pools.entry(id).and_modify(|pool| pool.may_be_graph |= may_be_graph);
    }
}

//! Private pools without a cache: who uses each, and which allocations it serves.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread::{self, ThreadId};

use crate::allocators::error::{Error, Result};
use crate::allocators::interface::{PoolId, PoolMemory, PoolScope, SegmentSource};
use crate::device::{Device, Stream};

pub type Source = Option<Arc<dyn SegmentSource>>;

/// Methods return the scope or source that they let go of: its destructor must not run under the lock.
#[derive(Default)]
pub struct Pools {
    /// Those that have a user.
    open: BTreeMap<PoolId, Pool>,
    /// Oldest first.
    scopes: Vec<(PoolId, PoolScope, ThreadId)>,
}

struct Pool {
    users: usize,
    source: Source,
    /// A graph may write to its blocks even after they are freed.
    serves_graphs: bool,
}

impl Pools {
    pub fn retain(&mut self, id: PoolId, memory: &PoolMemory) -> Result<()> {
        if id == PoolId::GENERAL {
            return Err(Error::InvalidArgument("(0, 0) is the general pool, not a private one".into()));
        }
        let source = || if let PoolMemory::Custom(source) = memory { Some(Arc::clone(source)) } else { None };
        let pool =
            self.open.entry(id).or_insert_with(|| Pool { users: 0, source: source(), serves_graphs: false });
        pool.users += 1;
        Ok(())
    }

    pub fn release(&mut self, id: PoolId) -> Result<Source> {
        let pool = self.open.get_mut(&id).ok_or(Error::UnknownPool(id))?;
        pool.users -= 1;
        Ok(if pool.users == 0 { self.open.remove(&id).and_then(|pool| pool.source) } else { None })
    }

    /// The pool must have been retained for it.
    pub fn begin(&mut self, id: PoolId, scope: PoolScope) {
        self.open.entry(id).and_modify(|pool| pool.serves_graphs |= scope.may_be_capture());
        self.scopes.push((id, scope, thread::current().id()));
    }

    pub fn end(&mut self, id: PoolId) -> Result<PoolScope> {
        let newest = self.scopes.iter().rposition(|&(pool, ..)| pool == id).ok_or(Error::UnknownPool(id))?;
        Ok(self.scopes.remove(newest).1)
    }

    pub fn users(&self, id: PoolId) -> usize {
        self.open.get(&id).map_or(0, |pool| pool.users)
    }

    pub fn keeps_freed_blocks(&self, id: PoolId) -> bool {
        self.open.get(&id).is_some_and(|pool| pool.serves_graphs)
    }

    pub fn may_be_capturing(&self) -> bool {
        self.scopes.iter().any(|(_, scope, _)| scope.may_be_capture())
    }

    /// The pool for an allocation on `stream`, which is part of `capture`.
    pub fn route(
        &mut self,
        device: &dyn Device,
        stream: Stream,
        capture: Option<u64>,
    ) -> Result<(PoolId, Source)> {
        for (id, scope, opener) in self.scopes.iter().rev() {
            let applies = match scope {
                PoolScope::Capture(origin) => {
                    *origin == stream || (capture.is_some() && device.capture_id(*origin)? == capture)
                }
                PoolScope::CurrentThread => *opener == thread::current().id(),
                PoolScope::Filter(accepts) => accepts(stream),
            };
            if let Some(pool) = self.open.get_mut(id).filter(|_| applies) {
                pool.serves_graphs |= capture.is_some();
                return Ok((*id, pool.source.clone()));
            }
        }
        match capture {
            None => Ok((PoolId::GENERAL, None)),
            Some(_) => {
                Err(Error::Unsupported("a graph capture with no private pool, because caching is turned off"))
            }
        }
    }
}

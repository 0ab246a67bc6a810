//! Private pools without a cache: who uses each, and which allocations it serves.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::allocators::error::{Error, Result};
use crate::allocators::interface::{PoolId, PoolMemory, PoolScope, SegmentSource};
use crate::allocators::scopes::{Scope, Scopes};
use crate::device::{Device, Stream};

pub type Source = Option<Arc<dyn SegmentSource>>;

/// Methods return the scope or source that they let go of: its destructor must not run under the lock.
#[derive(Default)]
pub struct Pools {
    /// Those that have a user.
    open: BTreeMap<PoolId, Pool>,
    scopes: Scopes,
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

    pub fn release(&mut self, id: PoolId) -> Result<(Source, Vec<Scope>)> {
        let pool = self.open.get_mut(&id).ok_or(Error::UnknownPool(id))?;
        pool.users -= 1;
        if pool.users > 0 {
            return Ok((None, Vec::new()));
        }
        Ok((self.open.remove(&id).and_then(|pool| pool.source), self.scopes.end_all(id)))
    }

    /// The pool must have been retained for it.
    pub fn begin(&mut self, id: PoolId, scope: PoolScope) {
        self.open.entry(id).and_modify(|pool| pool.serves_graphs |= scope.may_be_capture());
        self.scopes.begin(id, scope);
    }

    pub fn end(&mut self, id: PoolId) -> Result<Scope> {
        self.scopes.end(id)
    }

    pub fn users(&self, id: PoolId) -> usize {
        self.open.get(&id).map_or(0, |pool| pool.users)
    }

    pub fn keeps_freed_blocks(&self, id: PoolId) -> bool {
        self.open.get(&id).is_some_and(|pool| pool.serves_graphs)
    }

    pub fn may_be_capturing(&self) -> bool {
        self.scopes.may_be_capturing()
    }

    /// The pool for an allocation on `stream`, which is part of `capture`.
    pub fn route(
        &mut self,
        device: &dyn Device,
        stream: Stream,
        capture: Option<u64>,
    ) -> Result<(PoolId, Source)> {
        let capture_of =
            |other| if other == stream { capture } else { device.capture_id(other).ok().flatten() };
        if let Some(scope) = self.scopes.covering(stream, capture.is_some(), capture_of) {
            let pool = self.open.get_mut(&scope.pool).expect("a pool's scopes end with its last user");
            pool.serves_graphs |= capture.is_some();
            return Ok((scope.pool, pool.source.clone()));
        }
        match capture {
            None => Ok((PoolId::GENERAL, None)),
            Some(_) => {
                Err(Error::Unsupported("a graph capture with no private pool, because caching is turned off"))
            }
        }
    }
}

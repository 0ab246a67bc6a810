//! Memory whose stream, thread, graph or private pool has gone. It is used again behind a last fence.

use super::{Books, Request};
use crate::allocators::interface::PoolId;
use crate::allocators::order::{IDLE_STREAMS_MAX, LastUse, Moment, NEVER_USED, Order};
use crate::allocators::pool::heap::{Arena, ArenaId};
use crate::device::{DeviceResult, Stream};

/// One owner that went without notice may be chance. A second shows that the program has one for each request.
const GONE_OWNERS_MAX: usize = 2;

/// Whose an idle arena is.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Owner {
    Gone,
    /// Another thread's, for a thread that asks. A server's requests wander from one to the next.
    Thread,
    /// A stream's, which may be alive or have gone without notice.
    Unknown,
}

struct Donor {
    owner: Owner,
    last_free: Moment,
    arena: ArenaId,
}

impl Books {
    /// The work that may still use what was freed in an arena at `moment`.
    pub fn last_use(&self, arena: &Arena, moment: Moment) -> LastUse {
        let pool = arena.key.pool;
        if pool != PoolId::GENERAL {
            // A graph can be replayed on any stream, until its pool is released.
            let released = self.private.released(pool).filter(|_| !self.order.has_graph_in(pool));
            let until = |released: Moment| LastUse { moment: moment.max(released), stream: None };
            return released.map_or(self.order.use_until_now(), until);
        }
        let moment = if moment <= arena.inherited { NEVER_USED } else { moment };
        self.order.last_use(arena.key.stream, moment, arena.last_unordered_free)
    }

    /// Gives a stream that has no memory yet the arena of one that has gone, or of a thread that has finished its
    /// work. Its addresses keep their pages. The request is then out of date.
    pub fn inherit(&mut self, request: &Request) -> DeviceResult<()> {
        let key = request.key;
        if key.pool != PoolId::GENERAL || !self.heap.arena(request.arena).segments.is_empty() {
            return Ok(());
        }
        self.forget_empty_arenas(|order, arena| order.has_gone(arena.key.stream));
        let donors = self.donors(request);
        self.order.poll_context();
        let mut finished = donors.iter().find(|donor| {
            self.order.poll(self.heap.arena(donor.arena).key.stream);
            self.order.is_over(self.last_use_of(donor))
        });
        let fenced = |books: &Self| donors.iter().find(|it| books.order.has_fence(books.last_use_of(it)));
        let count = |owner: Owner| donors.iter().filter(|donor| donor.owner == owner).count();
        let is_pile = count(Owner::Gone) >= GONE_OWNERS_MAX || donors.len() >= IDLE_STREAMS_MAX;
        let is_stuck = |it: LastUse| !self.order.is_over(it) && !self.order.has_fence(it);
        let stuck = || donors.iter().filter(|it| is_stuck(self.last_use_of(it))).map(|it| it.last_free);
        // A donor that will do for this request must not keep a pile of others from ever getting their fence.
        let stuck_max = if is_pile && finished.is_none() { donors.len() } else { usize::MAX };
        if stuck().count() >= stuck_max.min(IDLE_STREAMS_MAX) {
            let oldest = stuck().min().unwrap_or(NEVER_USED);
            self.order.fence_own_context(oldest);
            finished = donors.iter().find(|donor| self.order.is_over(self.last_use_of(donor)));
        }
        let (donor, awaited) = match (finished, fenced(self)) {
            (Some(donor), _) => (donor, None),
            // A host that runs far ahead of the device must not fill the card.
            (None, Some(donor))
                if count(Owner::Gone) >= IDLE_STREAMS_MAX && self.config.cross_stream_waits =>
            {
                self.order.make_wait(request.stream, self.last_use_of(donor))?;
                self.stats.stream_waits += 1;
                (donor, Some(self.order.advance()))
            }
            _ => return Ok(()),
        };
        self.order.let_go(self.heap.arena(donor.arena).key.stream);
        self.heap.replace_arena(request.arena, donor.arena, awaited);
        Ok(())
    }

    /// The idle arenas that could take the place of a request's, in the order in which they are tried.
    fn donors(&self, request: &Request) -> Vec<Donor> {
        let (key, handle) = (request.key, self.heap.arena(request.arena).handle);
        let is_idle_twin = |(_, it): &(ArenaId, &Arena)| {
            it.active_blocks == 0
                && (it.key.pool, it.key.class, it.key.is_expandable)
                    == (key.pool, key.class, key.is_expandable)
                && !it.segments.is_empty()
                && !self.order.is_trusted(it.key.stream)
        };
        let donor = |(arena, it): (ArenaId, &Arena)| {
            let owner = match (it.handle, handle) {
                _ if self.order.has_gone(it.key.stream) => Owner::Gone,
                (Stream::PER_THREAD, Stream::PER_THREAD) => Owner::Thread,
                _ => Owner::Unknown,
            };
            Donor { owner, last_free: it.last_free(), arena }
        };
        let mut donors: Vec<_> = self.heap.arenas().filter(is_idle_twin).map(donor).collect();
        if donors.len() < IDLE_STREAMS_MAX {
            donors.retain(|donor| donor.owner != Owner::Unknown);
        }
        // The longest idle is the likeliest to have finished, but a thread's that served last is the likeliest to be warm.
        donors.sort_unstable_by_key(|it| {
            (it.owner, if it.owner == Owner::Thread { !it.last_free } else { it.last_free })
        });
        donors
    }

    fn last_use_of(&self, donor: &Donor) -> LastUse {
        self.last_use(self.heap.arena(donor.arena), donor.last_free)
    }

    pub fn forget_empty_arenas(&mut self, is_meant: impl Fn(&Order, &Arena) -> bool) {
        self.clear_shortcuts();
        let streams = self.heap.remove_empty_arenas(|arena| is_meant(&self.order, arena));
        streams.into_iter().for_each(|stream| self.order.let_go(stream));
    }

    /// The arenas of the private pools that have neither a user, a graph nor a busy block.
    fn abandoned_arenas(&self) -> impl Iterator<Item = &Arena> {
        let pools = self.private.unused().filter(|&pool| !self.order.has_graph_in(pool));
        let arenas = pools.flat_map(|pool| self.heap.arenas_in(pool)).map(|(_, arena)| arena);
        arenas.filter(|arena| arena.active_blocks == 0 && arena.key.is_expandable)
    }

    /// Whether the pages of such an arena can go back with no wait.
    pub fn has_finished_orphans(&self) -> bool {
        self.abandoned_arenas().any(|arena| self.order.is_over(self.last_use(arena, arena.last_free())))
    }

    /// Records their last fence, if they pile up. `of_graphs` counts those of graphs that nobody announced.
    pub fn fence_abandoned_pools(&mut self, of_graphs: bool) {
        self.release_destroyed_graphs();
        let counts = |pool: &PoolId| !of_graphs || pool.is_for_capture();
        let mut pools: Vec<_> = self.abandoned_arenas().map(|arena| arena.key.pool).filter(counts).collect();
        pools.dedup();
        if pools.len() >= if of_graphs { GONE_OWNERS_MAX } else { IDLE_STREAMS_MAX }
            && !self.has_finished_orphans()
        {
            let uses = self.abandoned_arenas().map(|arena| self.last_use(arena, arena.last_free()).moment);
            self.order.fence_own_context(uses.min().unwrap_or(NEVER_USED));
        }
        self.order.poll_context();
    }
}

//! The warm free of the interposer and of buffers. They know more of their streams than a pool can, and so ask less.

use crate::device::{EventHandle, Stream};

/// An ordered free that seems to name its block's own stream.
#[derive(Clone, Copy)]
pub struct HomeFree<'a> {
    pub(crate) address: u64,
    pub(crate) stream: Stream,
    /// Runs at most once, with the pool's lock held. `None` leaves the block live.
    pub(crate) confirm: &'a dyn Fn(Home) -> Option<Confirmed>,
}

/// What the front end has to see to.
#[derive(Clone, Copy)]
pub struct Home {
    /// The `cuStreamGetId` of the block's stream, if the pool checks it.
    pub driver_id: Option<u64>,
    /// The event to record on the stream, if this free gets a fence.
    pub fence: Option<EventHandle>,
}

/// The handle does mean the block's stream, and any fence is recorded.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Confirmed {
    Fully,
    /// On a blocking stream, which was not asked whether it is capturing.
    ButForCapture,
}

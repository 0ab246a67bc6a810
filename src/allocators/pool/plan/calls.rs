//! The driver calls that a plan consists of.

use std::ops::Range;

use crate::allocators::pool::pages::PageId;
use crate::device::PageHandle;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PageRef {
    Old(PageId, PageHandle),
    /// The page of the plan's n-th [`Call::Create`].
    New(usize),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Call {
    Create {
        bytes: u64,
        is_small: bool,
    },
    Map(Range<u64>, PageRef),
    /// Opens a gapless run of mappings to the device and its peers.
    Grant(Range<u64>),
    Unmap(Range<u64>),
    Release(PageId, PageHandle),
    Unreserve(Range<u64>),
}

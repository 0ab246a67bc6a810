//! What the `debug` setting finds.

use std::fmt;

/// Bytes that changed where the program had no right to write.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct MemoryFault {
    /// Where they lie.
    pub kind: FaultKind,
    /// The [tag](crate::tag) that the block was allocated under.
    pub tag: Option<String>,
    /// The block's address.
    pub address: u64,
    /// Its requested size.
    pub block_bytes: u64,
    /// The first changed byte, counted from the block's start.
    pub offset_bytes: i64,
    /// How many changed.
    pub changed_bytes: u64,
}

/// The kinds of [`MemoryFault`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum FaultKind {
    /// Before the block's start.
    Underrun,
    /// Past its end.
    Overrun,
    /// Inside it, after its free.
    WriteAfterFree,
}

impl fmt::Display for MemoryFault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.kind {
            FaultKind::Underrun => "underrun",
            FaultKind::Overrun => "overrun",
            FaultKind::WriteAfterFree => "write after free",
        };
        match &self.tag {
            Some(tag) => write!(f, "{kind} of the block tagged {tag:?}"),
            None => write!(f, "{kind} of an untagged block"),
        }?;
        write!(
            f,
            " ({} bytes at {:#x}): {} changed, the first at offset {}",
            self.block_bytes, self.address, self.changed_bytes, self.offset_bytes
        )
    }
}

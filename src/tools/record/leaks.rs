//! Live blocks, grouped by tag.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;

use crate::support::units::Bytes;

/// Blocks that are still alive. `Display` gives one line for each tag.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct LeakReport {
    /// Largest first.
    pub groups: Vec<LeakGroup>,
}

/// The live blocks that share a tag.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct LeakGroup {
    /// `None` for blocks that had no tag, or were allocated while nothing watched.
    pub tag: Option<String>,
    /// How many there are.
    pub blocks: u64,
    /// Their requested sizes, summed.
    pub bytes: u64,
}

impl LeakReport {
    pub(super) fn of<'a>(blocks: impl Iterator<Item = (Option<&'a str>, u64)>) -> Self {
        let mut by_tag = BTreeMap::new();
        for (tag, bytes) in blocks {
            let group = by_tag.entry(tag).or_insert_with(|| LeakGroup {
                tag: tag.map(String::from),
                blocks: 0,
                bytes: 0,
            });
            group.blocks += 1;
            group.bytes += bytes;
        }
        let mut groups: Vec<_> = by_tag.into_values().collect();
        groups.sort_by_key(|group| Reverse(group.bytes));
        Self { groups }
    }

    /// The number of blocks in all groups.
    pub fn blocks(&self) -> u64 {
        self.groups.iter().map(|group| group.blocks).sum()
    }

    /// The bytes in all groups.
    pub fn bytes(&self) -> u64 {
        self.groups.iter().map(|group| group.bytes).sum()
    }
}

impl fmt::Display for LeakReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.groups.is_empty() {
            return f.write_str("nothing left alive");
        }
        let noun = |blocks| if blocks == 1 { "block" } else { "blocks" };
        write!(f, "{} left alive in {} {}", Bytes(self.bytes()), self.blocks(), noun(self.blocks()))?;
        for group in &self.groups {
            let tag = group.tag.as_deref().unwrap_or("(untagged)");
            write!(f, "\n{:>14}{:>7} {:<7} {tag}", Bytes(group.bytes), group.blocks, noun(group.blocks))?;
        }
        Ok(())
    }
}

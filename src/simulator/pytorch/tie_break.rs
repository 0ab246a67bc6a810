//! How PyTorch's releases differ.

use std::str::FromStr;

/// Which of several free blocks of one size is taken. It is all that PyTorch's releases differ in here.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TieBreak {
    /// Up to 2.11.
    #[default]
    LowestAddress,
    /// 2.12: the block that was cut off first.
    OldestBlock,
    /// From 2.13: the oldest segment, and in it the lowest address.
    OldestSegment,
}

impl TieBreak {
    /// The releases that follow this rule.
    pub fn releases(self) -> &'static str {
        match self {
            Self::LowestAddress => "up to 2.11",
            Self::OldestBlock => "2.12",
            Self::OldestSegment => "2.13 and later",
        }
    }
}

/// Reads a release, such as `2.13` or `2.6.0+cu124`.
impl FromStr for TieBreak {
    type Err = String;

    fn from_str(version: &str) -> Result<Self, String> {
        let mut numbers = version.trim().trim_start_matches('v').split(['.', '+']).map(str::parse::<u32>);
        match (numbers.next(), numbers.next()) {
            (Some(Ok(major)), Some(Ok(minor))) if (major, minor) < (2, 12) => Ok(Self::LowestAddress),
            (Some(Ok(2)), Some(Ok(12))) => Ok(Self::OldestBlock),
            (Some(Ok(_)), Some(Ok(_))) => Ok(Self::OldestSegment),
            _ => Err("give a PyTorch release, such as 2.11".to_owned()),
        }
    }
}

//! The page backing: reserved addresses, with physical pages mapped where they are needed.

mod idle;
mod loans;
mod moving;
mod plan;
mod ranges;
mod sites;
mod table;

pub use table::{PageId, PageTable};

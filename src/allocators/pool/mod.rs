//! The caching allocator. `docs/architecture.md` defines its terms and walks through a miss.
//!
//! Each group of files uses only those below it.
#![forbid(unsafe_code)]

// The calls, and the locks that they take.
mod api;
mod locks;
mod turn;

// The steps of a miss, and what else works on the books as a whole.
mod commit;
mod execute;
mod inspect;
mod invariants;
mod pins;
mod plan;

// The books, and their parts.
mod books;

mod announcer;
mod budget;
mod heap;
mod moment;
mod order;
mod pages;
mod pending;
mod private;
mod ration;
mod tally;
mod windows;

pub use api::Pool;

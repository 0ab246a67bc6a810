//! Decisions. Each is a pure function from the books to a plain value, and none touches the driver.

mod calls;
mod pages;
mod release;
mod step;
#[cfg(test)]
mod tests;

pub use calls::{Call, PageRef};
pub use pages::{PagePlan, SEGMENTS_SEARCHED, Source};
pub use release::{Release, ReleasePlan, plan_release, plan_unreserve};
pub use step::{ADDRESS_BYTES_MAX, Step, Tried, next_step};

//! Makes a plan's driver calls. It has no access to the books, so other threads' warm calls go on meanwhile.

use super::plan::{Call, PageRef};
use crate::device::{Device, DeviceResult, PageHandle};

/// What became of a list of calls.
pub struct Executed {
    /// How many succeeded. Those after a failure are not made.
    pub count: usize,
    pub created: Vec<PageHandle>,
    pub outcome: DeviceResult<()>,
}

pub fn execute(device: &dyn Device, peers: &[usize], calls: &[Call]) -> Executed {
    let (mut count, mut created) = (0, Vec::new());
    let outcome = calls.iter().try_for_each(|call| {
        match call {
            Call::Create { bytes, .. } => created.push(device.create_page(*bytes)?),
            Call::Map(at, PageRef::Old(_, handle)) => device.map(at.start, at.end - at.start, *handle)?,
            Call::Map(at, PageRef::New(index)) => device.map(at.start, at.end - at.start, created[*index])?,
            Call::Grant(at) => {
                let mut accessors = [device.ordinal()].into_iter().chain(peers.iter().copied());
                accessors
                    .try_for_each(|accessor| device.grant_access(at.start, at.end - at.start, accessor))?;
            }
            Call::Unmap(at) => device.unmap(at.start, at.end - at.start)?,
            Call::Release(_, handle) => device.release_page(*handle)?,
            Call::Unreserve(at) => device.unreserve(at.start, at.end - at.start)?,
        }
        count += 1;
        Ok(())
    });
    Executed { count, created, outcome }
}

//! What is sent. The two ends may be of different releases, so a field that is missing has its default.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// What a process of a job can be asked.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// The reply is a [`Status`].
    Status,
    /// The reply is a [`Trimmed`] for each device.
    Trim {
        /// Whether to go ahead where that is not sure to be safe.
        is_forced: bool,
    },
    /// The reply is a size, and a pickled snapshot of that size follows.
    Snapshot,
}

/// What emptying one device's cache did.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Trimmed {
    /// The device's number in that process.
    pub device: usize,
    /// What went back to the driver.
    pub released_bytes: u64,
    /// What is idle still.
    pub idle_bytes: u64,
    /// Why it was not done, if it was not.
    pub declined: Option<String>,
}

/// What a process tells the watcher of its run.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Notice {
    /// It has switched to cudapool, used a device or written a recording. No reply is awaited.
    Update(Status),
    /// It is about to exit. The reply comes when whatever is due has been printed.
    Exit(Status),
    /// It means to record to this path. The reply says whether it is the job's first to do so.
    Claim(String),
    /// The command itself says that the job could not be started.
    NotStarted,
}

/// One process, at one moment.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    /// Where it listens, if it does.
    pub address: Option<String>,
    /// Its rank in a distributed job.
    pub rank: Option<u32>,
    /// Those that it has used.
    pub devices: Vec<DeviceStatus>,
    /// The snapshots that `record` wrote, and whether each shows an out-of-memory error.
    pub recordings: BTreeMap<String, bool>,
}

/// One process's memory on one device.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct DeviceStatus {
    /// The device's number in that process.
    pub device: usize,
    /// Its UUID, which is the same in every process.
    pub card: Option<String>,
    /// What the program has asked for and not freed.
    pub live_bytes: u64,
    /// What the allocator holds.
    pub reserved_bytes: u64,
    /// The part of that which lies in no live block.
    pub idle_bytes: u64,
    /// For the life of the process, however often it reset its peaks.
    pub peak_live_bytes: u64,
    /// Likewise.
    pub peak_reserved_bytes: u64,
    /// The part of the reserved memory that sleeping regions have given back, or that a framework has unmapped.
    pub sleeping_bytes: u64,
    /// The most that it ever was.
    pub peak_sleeping_bytes: u64,
    /// The most that was reserved and not asleep.
    pub peak_awake_bytes: u64,
    /// Live blocks in host pages, which the other figures leave out.
    pub spilled_bytes: u64,
    /// How many requests have failed.
    pub out_of_memory_errors: u64,
    /// Whether one of them found the spill full too.
    pub spill_was_full: bool,
    /// The time that cudapool's own driver calls have taken.
    pub time_in_driver_s: f64,
}

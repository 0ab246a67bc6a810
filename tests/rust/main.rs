//! What a Rust program gets: buffers, the interposer, the recorder, and the settings that find memory bugs.

#[path = "../support/standin.rs"]
mod standin;

mod buffer;
mod conventions;
mod diagnostics;
mod graphs;
mod interposer;
mod kernels;
mod pinned;
mod recorder;
mod regions;
mod spill;
mod streamless;

use std::path::Path;
use std::process::Command;

/// What CPython prints for `expression`, with the pickle at `path` loaded as `s`.
fn in_cpython(path: &Path, expression: &str) -> String {
    let script = format!(
        "import pickle, pickletools, sys\ndata = open(sys.argv[1], 'rb').read()\ns = pickle.loads(data)\nprint({expression})"
    );
    let output = Command::new("python3").args(["-c", &script]).arg(path).output().expect("python3 is needed");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim_end().into()
}

fn live_bytes(device: usize) -> u64 {
    cudapool::global(device).unwrap().stats().requested_bytes.all.current
}

/// Tells the stand-in of a block's life, so that it can check the order of the work on it.
mod announce {
    use super::standin::function;

    pub fn acquire(address: u64, bytes: u64, stream: usize) {
        // SAFETY: this is its type in `standin.h`.
        unsafe { function::<extern "C" fn(u64, u64, usize)>(c"standin_acquire")(address, bytes, stream) }
    }

    pub fn use_on(address: u64, stream: usize) {
        // SAFETY: as above.
        unsafe { function::<extern "C" fn(u64, usize)>(c"standin_use")(address, stream) }
    }

    pub fn retire(address: u64) {
        // SAFETY: as above.
        unsafe { function::<extern "C" fn(u64)>(c"standin_retire")(address) }
    }
}

/// With this, queued work finishes only when the host waits for it.
const ENDLESS_LAG: (&str, &str) = ("STANDIN_LAG", "1000000000");

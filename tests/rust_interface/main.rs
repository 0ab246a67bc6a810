//! What a Rust program gets: buffers, the interposer, the recorder, and the settings that find memory bugs.

#[path = "../support/standin.rs"]
mod standin;

mod buffer;
mod calls;
mod conventions;
mod diagnostics;
mod graphs;
mod interposer;
mod kernels;
mod pinned;
mod recorder;
mod regions;
mod spill;

use std::path::Path;
use std::process::Command;

use standin::{ENDLESS_LAG, announce, live_bytes};

/// What CPython prints for `expression`, with the pickle at `path` loaded as `s`.
fn in_cpython(path: &Path, expression: &str) -> String {
    let script = format!(
        "import pickle, pickletools, sys\ndata = open(sys.argv[1], 'rb').read()\ns = pickle.loads(data)\nprint({expression})"
    );
    let output = Command::new("python3").args(["-c", &script]).arg(path).output().expect("python3 is needed");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim_end().into()
}

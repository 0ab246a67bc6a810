//! Every other function of the driver, the runtime and the libraries: those in `functions.txt`, which `build.rs` reads.
//!
//! Were one left to NVIDIA's library, that would take our handle for its own and crash.

use std::collections::BTreeSet;
use std::sync::Mutex;

use crate::journal;

/// Names the function once, and gives back the library's code for "not supported".
#[inline(never)]
fn lack(name: &'static str, code: u32) -> u32 {
    static NAMED: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    if NAMED.lock().unwrap().insert(name) {
        if journal::FOLDER.is_none() {
            eprintln!("cudapool's stand-in GPU lacks {name}");
        }
        journal::write(format_args!("lacks {name}"));
    }
    code
}

macro_rules! lacking {
    ($code:literal: $($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $name() -> u32 {
            lack(stringify!($name), $code)
        }
    )*};
}

/// Functions whose only results are on the device.
macro_rules! computing {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $name() -> u32 {
            0
        }
    )*};
}

/// The same in cuBLAS, where they take a handle first.
macro_rules! blas {
    ($name:ident) => {
        #[unsafe(no_mangle)]
        pub extern "C" fn $name(handle: usize) -> u32 {
            const EXECUTION_FAILED: u32 = 13;
            crate::math::use_workspace_of(handle).map_or(EXECUTION_FAILED, |()| 0)
        }
    };
}

/// Questions about a workspace, to cuSOLVER or cuSPARSE, whose names are equally long.
/// The answer is the argument after those that are skipped.
macro_rules! sizing {
    ($name:ident($($skipped:tt)*) $($size:ident: $kind:ty),*) => {
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($skipped: usize,)* $($size: *mut $kind),*) -> u32 {
            journal::unknown(&stringify!($name)[.."cusolver".len()], 0);
            $(*$size = 0;)*
            0
        }
    };
}

include!(concat!(env!("OUT_DIR"), "/absent.rs"));

pub fn is_lacking(name: &[u8]) -> bool {
    LACKING.binary_search_by(|lacking| lacking.as_bytes().cmp(name)).is_ok()
}

//! A warm allocation and free by each route of a Rust program, on a driver that only counts its calls.
//!
//! The crate that includes this must have `cudapool::interpose!(@hooks)`. cudarc loads the driver at run time here, so
//! `sys::` reaches the driver, and the two functions declared below reach the interposer.
#![allow(dead_code)]

use std::ffi::c_void;
use std::process::Command;
use std::sync::Arc;
use std::time::Instant;

use cudapool::Pooled;
use cudarc::driver::{CudaContext, CudaStream, sys};

const CHILD_MARK: &str = "CUDAPOOL_ROUTES_CHILD";

type Route<'a> = &'a dyn Fn(&Arc<CudaStream>);

unsafe extern "C" {
    safe fn cuMemAllocAsync(address: &mut u64, bytes: u64, stream: *mut c_void) -> u32;
    safe fn cuMemFreeAsync(address: u64, stream: *mut c_void) -> u32;
}

/// Starts this program again with `arguments`, on that driver with so many devices, and there runs `body`.
pub fn on_costless_driver(devices: usize, arguments: &[&str], body: impl FnOnce()) {
    if std::env::var_os(CHILD_MARK).is_some() {
        body();
        return std::fs::write(std::env::var_os(CHILD_MARK).unwrap(), "").unwrap();
    }
    let folder = tempfile::tempdir().unwrap();
    let [driver, alias, ran] = ["libcuda.so.1", "libcuda.so", "ran"].map(|name| folder.path().join(name));
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/support/costless_driver.c");
    let flags = ["-O2", "-shared", "-fPIC", &format!("-DDEVICES={devices}"), source, "-o"];
    assert!(Command::new("cc").args(flags).arg(&driver).status().unwrap().success());
    std::os::unix::fs::symlink(driver, alias).unwrap();
    let mut child = Command::new(std::env::current_exe().unwrap());
    child.args(arguments).env(CHILD_MARK, &ran).env("LD_LIBRARY_PATH", folder.path());
    let output = child.output().unwrap();
    print!("{}", String::from_utf8_lossy(&output.stdout));
    assert!(output.status.success() && ran.exists(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Legacy,
    PerThread,
    Created,
}

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub kind: Kind,
    pub bytes: usize,
    /// cudarc's event tracking.
    pub has_events: bool,
    /// Whether another buffer of this size is live.
    pub has_company: bool,
}

/// Of one pair, in the round that had the least of it.
#[derive(Clone, Copy, Debug)]
pub struct Cost {
    pub calls: u64,
    pub nanos: u64,
}

impl Case {
    pub fn all() -> impl Iterator<Item = Self> {
        let of_size = |kind, bytes| {
            [(false, true), (true, true), (false, false), (true, false)]
                .map(|(has_events, has_company)| Self { kind, bytes, has_events, has_company })
        };
        let kinds = [Kind::Legacy, Kind::PerThread, Kind::Created].into_iter();
        kinds.flat_map(move |kind| [4 << 10, 4 << 20].map(|bytes| of_size(kind, bytes))).flatten()
    }

    /// The driver, the interposer, cudarc and `pooled()`. Each round takes all four, with two handles in turn.
    pub fn costs(self, rounds: usize, pairs: u64) -> [Cost; 4] {
        let (context, bytes) = (CudaContext::new(0).unwrap(), self.bytes);
        let streams = [(); 2].map(|()| match self.kind {
            Kind::Legacy => context.default_stream(),
            Kind::PerThread => context.per_thread_stream(),
            Kind::Created => context.new_stream().unwrap(),
        });
        // SAFETY: no memory is used, and each buffer is freed once, on its own stream.
        unsafe {
            if !self.has_events {
                context.disable_event_tracking();
            }
            let company = streams.iter().filter(|_| self.has_company);
            let _company: Vec<_> =
                company.map(|stream| stream.pooled().alloc::<u8>(bytes).unwrap()).collect();
            let routes: [Route; 4] = [
                &|stream| {
                    let mut address = 0;
                    sys::cuMemAllocAsync(&mut address, bytes, stream.cu_stream()).result().unwrap();
                    sys::cuMemFreeAsync(address, stream.cu_stream()).result().unwrap();
                },
                &|stream| {
                    let mut address = 0;
                    assert_eq!(cuMemAllocAsync(&mut address, bytes as u64, stream.cu_stream().cast()), 0);
                    assert_eq!(cuMemFreeAsync(address, stream.cu_stream().cast()), 0);
                },
                &|stream| drop(stream.alloc::<u8>(bytes).unwrap()),
                &|stream| drop(stream.pooled().alloc::<u8>(bytes).unwrap()),
            ];
            let mut least = [Cost { calls: u64::MAX, nanos: u64::MAX }; 4];
            for _ in 0..rounds {
                for (route, least) in routes.iter().zip(&mut least) {
                    let (before, start) = (calls(), Instant::now());
                    (0..pairs as usize).for_each(|pair| route(&streams[pair % 2]));
                    least.nanos = least.nanos.min(start.elapsed().as_nanos() as u64 / pairs);
                    least.calls = least.calls.min((calls() - before).div_ceil(pairs));
                }
            }
            context.check_err().unwrap();
            least
        }
    }
}

fn calls() -> u64 {
    // SAFETY: the names are C strings, and the driver has this counter.
    unsafe { *libc::dlsym(libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW), c"calls".as_ptr()).cast() }
}

//! The `cudapool` command.

use std::process::ExitCode;

use cudapool::internal::{HostAllocator, run_command};

#[global_allocator]
static ALLOCATOR: HostAllocator = HostAllocator;

fn main() -> ExitCode {
    run_command(std::env::args_os()).into()
}

//! Links the functions of `include/cudapool.h` into a shared and a static library.
//!
//! It is a crate of its own so that a Rust program that depends on cudapool builds neither.

use cudapool as _;

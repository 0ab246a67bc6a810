//! `LD_PRELOAD=libcudapool_preload.so` serves an unchanged program's driver allocations from cudapool.
//!
//! It is a library of its own so that merely linking `libcudapool.so` intercepts nothing.
#![cfg(target_os = "linux")]

cudapool::interpose!(@at_load cudapool::internal::hooks::watch_library());
cudapool::interpose!(@hooks);

//! INTERNAL: what the Python package needs beyond the public header. The package ships with the library that it
//! calls, so anything here may change in any release.

// The names are C's.
#![allow(non_camel_case_types, clippy::missing_safety_doc)]

mod captures;
mod history;
mod host;
mod memory;
mod notes;
mod pools;
mod recordings;
mod scopes;
mod segments;
mod settings;
mod sharing;
mod trackers;

use std::ffi::{CString, c_char, c_void};

/// An object of the caller's that the library takes over. Any thread may use it, and will destroy it. A null
/// `data` is no object.
#[repr(C)]
pub struct cudapool_internal_object {
    pub data: *mut c_void,
    pub destroy: unsafe extern "C" fn(data: *mut c_void),
}

// SAFETY: the caller promises that any thread may use and destroy the object.
unsafe impl Send for cudapool_internal_object {}
// SAFETY: as above.
unsafe impl Sync for cudapool_internal_object {}

impl Drop for cudapool_internal_object {
    fn drop(&mut self) {
        if !self.data.is_null() {
            // SAFETY: the object was handed over with this destructor, which runs once.
            unsafe { (self.destroy)(self.data) };
        }
    }
}

/// Receives text that is valid during the call.
pub type cudapool_internal_text_sink = unsafe extern "C" fn(target: *mut c_void, text: *const c_char);

/// The text up to its first NUL.
fn c_text(text: &str) -> CString {
    CString::new(text.split('\0').next().unwrap_or_default()).unwrap_or_default()
}

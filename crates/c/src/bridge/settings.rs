//! Reading and changing the settings, and saying which framework allocates here.

use std::ffi::{CStr, c_char, c_void};
use std::sync::Arc;

use cudapool::device::SegmentCalls;
use cudapool::front_ends::{channel, global};
use cudapool::settings::Settings;

use super::segments::BirthObserver;
use super::{c_text, cudapool_internal_text_sink};
use crate::boundary::status;
use crate::public::cudapool_status;

/// The settings that PyTorch reports.
#[repr(C)]
pub struct cudapool_internal_settings {
    /// SIZE_MAX for none.
    pub max_split_size: usize,
    /// 0 for none.
    pub garbage_collection_threshold: f64,
    /// Whether new blocks of the general pool lie in pages, where the device has them.
    pub expandable_segments: bool,
    /// 0 unless `record` is set.
    pub record_max_entries: u64,
    pub roundup_power2_divisions: [u32; 16],
}

/// Fills `settings`, and sends the settings string to `sink`. Frameworks hand that back to PyTorch, so it has only
/// PyTorch's keys.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cudapool_internal_get_settings(
    settings: &mut cudapool_internal_settings,
    sink: cudapool_internal_text_sink,
    target: *mut c_void,
) -> cudapool_status {
    status(|| {
        let config = global::config()?;
        *settings = cudapool_internal_settings {
            max_split_size: config.max_split_size_bytes().map_or(usize::MAX, |bytes| bytes as usize),
            garbage_collection_threshold: config.garbage_collection_threshold().unwrap_or(0.0),
            expandable_segments: config.expandable_segments().unwrap_or(true),
            record_max_entries: config.recorded_entries_max().unwrap_or(0),
            roundup_power2_divisions: config.roundup_divisions(),
        };
        // SAFETY: the sink came with this target.
        unsafe { sink(target, c_text(&Settings::from(&config).for_pytorch()).as_ptr()) };
        Ok(())
    })
}

/// Applies a settings string to every device, by the rules of PyTorch's _set_allocator_settings.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cudapool_internal_apply_settings(text: *const c_char) -> cudapool_status {
    // SAFETY: the caller gives a C string.
    status(|| global::change_setup(|setup| setup.apply(&unsafe { CStr::from_ptr(text) }.to_string_lossy())))
}

/// The calls by which PyTorch would make a plain segment. They return the runtime's codes.
#[repr(C)]
pub struct cudapool_internal_segment_calls {
    pub allocate: unsafe extern "C" fn(address: *mut u64, size: usize) -> u32,
    pub free: unsafe extern "C" fn(address: u64) -> u32,
    /// Whether a tool has replaced them. It then expects to see all memory, unless the user asks for pages.
    pub are_hooked: bool,
}

/// Says that PyTorch allocates here.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cudapool_internal_serve_pytorch(
    calls: cudapool_internal_segment_calls,
) -> cudapool_status {
    let cudapool_internal_segment_calls { allocate, free, are_hooked } = calls;
    status(|| {
        // SAFETY: the caller gives the runtime's pair, whose library stays loaded, and whose codes are the driver's.
        unsafe { SegmentCalls { names: ["cudaMalloc", "cudaFree"], allocate, free }.choose() };
        if are_hooked {
            global::change_setup(|setup| {
                setup.prefers_plain_segments = true;
                Ok(())
            })?;
        }
        serve_a_framework();
        global::observe_every_device(Box::new(|_| Arc::new(BirthObserver)))
    })
}

/// Says that CuPy allocates here.
#[unsafe(no_mangle)]
pub extern "C" fn cudapool_internal_serve_cupy() -> cudapool_status {
    status(|| {
        serve_a_framework();
        Ok(())
    })
}

fn serve_a_framework() {
    channel::job::note_install();
    #[cfg(target_env = "gnu")]
    cudapool::front_ends::outsiders::make_room_for_outsiders();
}

//! Whether the process-wide allocators may be entered, and how many there can be.

use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};

use crate::allocators::error::Result;
use crate::device::DeviceError;

/// A set of devices fits one word.
pub const DEVICES_MAX: usize = u64::BITS as usize;

/// 0, or the [`Shutdown`] after which no allocator may be entered.
static SHUTDOWN: AtomicU8 = AtomicU8::new(0);

/// Why the allocators are out of service for good.
#[derive(Clone, Copy)]
pub enum Shutdown {
    /// This is a forked child: a lock may be held by a thread that it lacks, and CUDA does not survive a fork.
    Forked = 1,
    /// A call panicked, perhaps with its books half updated. Going on could hand out live memory.
    Panicked,
}

/// Makes every later call fail without entering an allocator.
pub fn shut_down(reason: Shutdown) {
    SHUTDOWN.store(reason as u8, Ordering::Relaxed);
}

#[inline]
pub(super) fn in_service() -> bool {
    SHUTDOWN.load(Ordering::Relaxed) == 0
}

/// Fails once the allocators have been shut down, by a fork or a panic.
#[inline]
pub fn check_in_service() -> Result<()> {
    let cause = match SHUTDOWN.load(Ordering::Relaxed) {
        0 => return Ok(()),
        reason if reason == Shutdown::Forked as u8 => {
            "this process was forked after its parent used CUDA; start it with exec or spawn instead"
        }
        _ => "cudapool stopped after an internal error",
    };
    Err(DeviceError::Unavailable(cause.into()).into())
}

// Not a `Once`: a child that is forked while another thread is inside one would wait for ever.
pub(super) fn watch_for_forks() {
    static WATCHING: AtomicBool = AtomicBool::new(false);
    extern "C" fn in_child() {
        shut_down(Shutdown::Forked);
    }
    if !WATCHING.load(Ordering::Acquire) {
        // SAFETY: the handler only stores to an atomic, which is allowed after a fork, and may run twice.
        #[cfg(unix)]
        unsafe {
            libc::pthread_atfork(None, None, Some(in_child))
        };
        WATCHING.store(true, Ordering::Release);
    }
}

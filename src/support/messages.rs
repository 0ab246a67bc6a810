//! The library's messages: to the program's logger if it has one, and otherwise to standard error.

use std::fmt::Display;
use std::sync::atomic::{AtomicBool, Ordering};

pub use log::Level;

static LOGGER_IS_UNSAFE: AtomicBool = AtomicBool::new(false);

/// Says something that no return value can carry. The target is `cudapool`.
#[cold]
pub fn say(level: Level, message: impl Display) {
    // The level is off until a logger is installed, which a C program never does.
    if log::max_level() != log::LevelFilter::Off && !LOGGER_IS_UNSAFE.load(Ordering::Relaxed) {
        return log::log!(target: "cudapool", level, "{message}");
    }
    let line = format!("cudapool: {message}\n");
    // Not through Rust's lock on standard error, which a fork may have left held.
    // SAFETY: the pointer and the length describe `line`.
    unsafe { libc::write(2, line.as_ptr().cast(), line.len() as _) };
}

/// Sends later messages to standard error. At exit a logger's threads and thread-locals may be gone, and after a
/// fork its locks may be held for ever.
pub fn stop_using_the_logger() {
    LOGGER_IS_UNSAFE.store(true, Ordering::Relaxed);
}

/// Warns of a mistake in the program the first time that this line is reached.
macro_rules! warn_once {
    ($($message:tt)*) => {{
        static SAID: std::sync::atomic::AtomicBool = std::sync::atomic::AtomicBool::new(false);
        if !SAID.swap(true, std::sync::atomic::Ordering::Relaxed) {
            $crate::support::messages::say(log::Level::Warn, format_args!($($message)*));
        }
    }};
}
pub(crate) use warn_once;

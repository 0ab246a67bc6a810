//! Shortened programs that once failed.

use cudapool::device::Call;
use cudapool::units::MIB;

use crate::program::Operation::*;
use crate::program::{Operation, Program};

/// Picks 0 to 3 are the legacy and the per-thread streams, and created ones follow.
fn run(settings: &str, operations: impl IntoIterator<Item = Operation>) {
    let mut program = Program::decode(&[]);
    (program.setup.settings, program.operations) = (settings.into(), operations.into_iter().collect());
    program.run();
}

#[test]
fn an_unannounced_capture_is_not_forgotten_when_another_stream_allocates() {
    let capture = Capture { stream: 4, shared_pool: None, is_announced: false };
    run("", [capture, Allocate { stream: 0, bytes: MIB }, EmptyCache { device: 0 }]);
}

/// The smallest form of what FSDP2 does: the owner never waits, and another stream wants the memory.
#[test]
fn an_unrecorded_reader_is_waited_for_before_its_block_serves_another_stream() {
    for settings in ["memory_limit_mb:100", "memory_limit_mb:100,expandable_segments:False"] {
        let read_and_free = [
            Allocate { stream: 0, bytes: 60 * MIB },
            Allocate { stream: 4, bytes: 512 },
            ReadUnrecorded { buffer: 0, stream: 4, frees: true },
            SynchronizeStream { stream: 0 },
        ];
        run(settings, read_and_free.into_iter().chain([Allocate { stream: 1, bytes: 60 * MIB }]));
    }
}

/// The block may be used on that stream right up to the free.
#[test]
fn a_recorded_stream_of_unknown_id_is_still_waited_for_after_a_wait_for_the_device() {
    let (allocate, record) = (Allocate { stream: 0, bytes: MIB }, UseElsewhere { buffer: 0, stream: 4 });
    let fault = Fault { device: 0, call: Call::StreamId, calls_to_spare: 0, is_starvation: false };
    let [trust, check] = [true, false].map(|is_trusted| TrustStream { stream: 4, is_trusted });
    let wait = [Allocate { stream: 4, bytes: 1 }, Free { buffer: 1 }, EmptyCache { device: 0 }];
    // The driver fails to say as it is recorded, or as its promise is withdrawn.
    for start in [vec![allocate, fault, record], vec![allocate, trust, record, fault, check]] {
        run("", start.into_iter().chain(wait).chain([Free { buffer: 0 }, allocate]));
    }
}

/// An event that is dropped and not recycled costs two driver calls, and leaks if the driver will not destroy it.
#[test]
fn a_fence_that_is_replaced_or_withdrawn_keeps_its_event() {
    let keep_events = Fault { device: 0, call: Call::DestroyEvent, calls_to_spare: 0, is_starvation: false };
    // Streams that go without notice get one fence for their context after another.
    let requests = [Request { bytes: MIB, gives_notice: false, frees: 0 }; 40];
    run("", [keep_events, SetLag { ticks: u64::MAX }].into_iter().chain(requests));
    // The driver cannot say whether a capture began as the fence was recorded.
    for calls_to_spare in 0..4 {
        let trust = TrustStream { stream: 4, is_trusted: true };
        let start = [keep_events, trust, Allocate { stream: 0, bytes: MIB }];
        let fault = Fault { device: 0, call: Call::CaptureId, calls_to_spare, is_starvation: false };
        run("", start.into_iter().chain([UseElsewhere { buffer: 0, stream: 4 }, fault, Free { buffer: 0 }]));
    }
}

#[test]
fn debug_checks_no_free_from_a_callback_as_an_unannounced_capture_first_allocates() {
    let mut program = Program::decode(&[]);
    program.setup.is_debug = true;
    program.operations = vec![
        Allocate { stream: 0, bytes: MIB },
        FreeFromCallback { buffer: 0 },
        Capture { stream: 4, shared_pool: None, is_announced: false },
    ];
    program.run();
}

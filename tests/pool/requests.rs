//! Servers with a new stream or thread for each request, and one block live at a time.

use cudapool::{Allocator, Stream};

use crate::rig::*;

const BYTES: u64 = 20 * MIB;

/// Returns the peak, in blocks.
fn serve(lag_ticks: u64, recycle_streams: bool, request: impl Fn(&Rig)) -> (u64, Rig) {
    let rig = Rig::with(SimOptions { lag_ticks, recycle_streams, ..options(80 * GIB, true) }, "");
    (0..200).for_each(|_| request(&rig));
    assert!(rig.device.resources().events < 20, "{:?}", rig.device.resources());
    assert_eq!((rig.device.counters().syncs, rig.stats().page_moves), (0, 0));
    (rig.device.counters().peak_held_bytes / BYTES, rig)
}

#[test]
fn an_exited_threads_memory_serves_the_next_behind_its_last_fence() {
    for (lag_ticks, blocks) in [(0, 1), (NEVER, 8)] {
        let (peak, rig) = serve(lag_ticks, false, |rig| {
            std::thread::scope(|scope| {
                scope.spawn(|| _ = rig.put(rig.get(BYTES, Stream::PER_THREAD))).join().unwrap()
            });
        });
        assert_eq!((peak, rig.context_wide_calls()), (blocks, 0));
    }
}

#[test]
fn so_does_a_retired_streams() {
    for (lag_ticks, blocks) in [(0, 1), (NEVER, 8)] {
        let (peak, rig) = serve(lag_ticks, true, |rig| {
            let stream = rig.trusted_stream();
            rig.put(rig.get(BYTES, stream));
            rig.retire_stream(stream).unwrap();
            rig.device.destroy_stream(stream);
        });
        assert_eq!((peak, rig.context_wide_calls()), (blocks, 0));
    }
}

#[test]
fn streams_that_go_without_notice_get_one_fence_for_the_context_once_they_pile_up() {
    for (lag_ticks, is_recycled, blocks) in [(0, true, 2), (NEVER, true, 8), (0, false, 8)] {
        let (peak, _) = serve(lag_ticks, is_recycled, |rig| {
            let stream = rig.device.create_stream();
            rig.put(rig.get(BYTES, stream));
            rig.device.destroy_stream(stream);
        });
        assert_eq!(peak, blocks, "lag {lag_ticks}, recycled: {is_recycled}");
    }
}

#[test]
fn so_do_those_that_take_turns_with_threads() {
    let rig = Rig::with(SimOptions { lag_ticks: NEVER, ..options(80 * GIB, true) }, "");
    for _ in 0..300 {
        std::thread::scope(|scope| {
            scope.spawn(|| _ = rig.put(rig.get(BYTES, Stream::PER_THREAD))).join().unwrap()
        });
        let stream = rig.device.create_stream();
        rig.put(rig.get(BYTES, stream));
        rig.device.destroy_stream(stream);
        rig.finish_work();
    }
    assert!(rig.held_mib() * MIB <= 10 * BYTES, "{} MiB", rig.held_mib());
}

#[test]
fn a_few_idle_streams_and_one_that_has_gone_bring_no_such_fence() {
    let rig = Rig::with(SimOptions { recycle_streams: true, ..options(80 * GIB, true) }, "");
    let gone = rig.device.create_stream();
    rig.put(rig.get(BYTES, gone));
    rig.device.destroy_stream(gone);
    (0..6).for_each(|_| _ = rig.put(rig.get(BYTES, rig.device.create_stream())));
    (0..40).for_each(|_| _ = rig.put(rig.get(BYTES, rig.trusted_stream())));
    assert_eq!(rig.context_wide_calls(), 0);
}

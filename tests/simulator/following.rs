//! The model against snapshots that real PyTorch wrote: every address, not only the peak.

use cudapool::simulator::pytorch::TieBreak;
use cudapool::simulator::replay::{Policy, Setup, Start, replay_watched};
use cudapool::simulator::trace::Trace;
use cudapool::units::{GIB, MIB};

use crate::pickling::{entry, segment, snapshot};
use crate::{project_file, read, run, setup, small_snapshot};

fn as_recorded(trace: &Trace) -> Setup {
    Setup::as_recorded(trace).unwrap()
}

#[test]
fn every_allocation_lands_at_its_recorded_address() {
    for (name, peak_reserved_bytes) in [
        ("tight", 1_071_644_672),
        ("tight-bare", 1_071_644_672),
        ("late-start", 1_073_741_824),
        ("expandable-late-start", 937_426_944),
        ("split-and-collect", 1_012_924_416),
    ] {
        let trace = small_snapshot(name);
        let outcome = run(&trace, &as_recorded(&trace));
        let agreement = outcome.agreement.unwrap();
        assert!(agreement.allocations > 200);
        assert_eq!(agreement.allocations_matched, agreement.allocations, "{name}");
        assert_eq!(
            [outcome.peak_reserved_bytes(), agreement.recorded_peak_reserved_bytes],
            [peak_reserved_bytes; 2]
        );
    }
}

/// One of its older blocks has an unsplit tail that no later address reveals.
#[test]
fn a_recording_that_cannot_be_matched_is_reported_as_such() {
    let trace = small_snapshot("hidden-tail");
    let agreement = run(&trace, &as_recorded(&trace)).agreement.unwrap();
    assert!((1..agreement.allocations).contains(&agreement.allocations_matched));
}

#[test]
fn the_recorded_failure_recurs_on_the_recorded_device() {
    for (name, capacity_mib) in
        [("tight", 1024), ("late-start", 1024), ("expandable-late-start", 900), ("split-and-collect", 1024)]
    {
        let trace = small_snapshot(name);
        let setup = Setup { retries_failure: true, ..as_recorded(&trace) };
        let (index, event) = trace.devices[0].failures().next_back().unwrap();
        let failure = run(&trace, &setup.on(capacity_mib * MIB)).failure.expect(name);
        assert_eq!((failure.event, failure.figures.request_bytes), (Some(index), event.bytes), "{name}");
        assert!(run(&trace, &setup.on(2048 * MIB)).fits());
    }
}

#[test]
fn other_settings_and_devices_too_small_for_the_layout_start_fresh() {
    let trace = small_snapshot("late-start");
    assert!(run(&trace, &setup(Policy::Pytorch, "expandable_segments:False")).agreement.is_some());
    assert!(run(&trace, &setup(Policy::Pytorch, "max_split_size_mb:64")).agreement.is_none());
    let failure = run(&trace, &as_recorded(&trace).on(100 * MIB)).failure.unwrap();
    assert_eq!(failure.event, None);
}

#[test]
fn a_watcher_sees_every_allocation_and_free_once() {
    let trace = small_snapshot("late-start");
    let history = &trace.devices[0];
    for setup in [as_recorded(&trace), Setup { start: Start::Cold, ..setup(Policy::Cudapool, "") }] {
        let (mut allocations, mut peak_live_bytes, mut peak_held_bytes) = (0, 0, 0);
        let outcome = replay_watched(&trace, history, &setup, &mut |step| {
            allocations += usize::from(step.is_allocation);
            (peak_live_bytes, peak_held_bytes) =
                (step.live_bytes.max(peak_live_bytes), step.held_bytes.max(peak_held_bytes));
        })
        .unwrap();
        assert_eq!((allocations, peak_live_bytes), (history.buffers.len(), history.peak_live_bytes));
        assert_eq!(peak_held_bytes, outcome.peak_reserved_bytes());
    }
}

#[test]
fn the_release_is_told_from_the_addresses() {
    // The second segment lies below the first, as on most GPUs. Both are idle when the last request comes.
    let (first, second, bytes) = (2 * GIB, GIB, 20 * MIB);
    for (chosen, tie_break) in [(second, TieBreak::LowestAddress), (first, TieBreak::OldestSegment)] {
        let steps =
            [("segment_alloc", first), ("alloc", first), ("segment_alloc", second), ("alloc", second)];
        let steps = steps.into_iter().chain([
            ("free_completed", first),
            ("free_completed", second),
            ("alloc", chosen),
        ]);
        let entries: Vec<_> = steps.map(|(action, address)| entry(action, address, bytes)).collect();
        let segments =
            [second, first].map(|address| segment(address, &[(bytes, (address == chosen).then_some(bytes))]));
        let trace = read(snapshot(&entries, &segments));
        for setup in [as_recorded(&trace), as_recorded(&trace).on(GIB)] {
            let agreement = run(&trace, &setup).agreement.unwrap();
            assert_eq!((agreement.tie_break, agreement.allocations_matched), (tie_break, 3));
        }
    }
}

/// The run held 3,762 MiB, by the driver's count: a cache for each of two requests at once. Its 2,087 MiB of live
/// memory would fit in one, and a cache for each of its 16 threads would take several times as much.
#[test]
fn a_replay_of_a_server_holds_what_its_threads_did() {
    let trace = Trace::open(&project_file("traces/rust/candle_threads.pickle.gz")).unwrap();
    let held_mib = run(&trace, &setup(Policy::Cudapool, "")).peak_reserved_bytes() / MIB;
    assert!(held_mib.abs_diff(3762) < 3762 / 100, "{held_mib} MiB");
}

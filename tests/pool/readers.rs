//! The stream rule: a block is read on a second stream, with no `record_stream`, and its own stream waits for the
//! reader only before it next allocates. The device reports any reuse or unmap that overtakes the reader.

use cudapool::{Allocator, Config, Pool, PoolId, PoolScope, SimDevice, Stream};

use crate::rig::*;

const BYTES: u64 = 240 * MIB;

/// Frees a block whose own stream has finished, while `reader` has not.
fn free_under_a_reader(rig: &Rig, reader: Stream) {
    let buffer = rig.get(BYTES, MAIN);
    rig.device.use_buffer(buffer.address, reader);
    rig.put(buffer);
    rig.device.synchronize_stream(MAIN);
}

fn known_stream(rig: &Rig) -> Stream {
    let stream = rig.device.create_stream();
    rig.put(rig.get(KIB, stream));
    stream
}

fn as_under_pytorch(options: SimOptions, settings: &str) -> Rig {
    let (device, config) = (SimDevice::with_options(options), settings.parse::<Config>().unwrap());
    Rig {
        pool: Pool::simulated(&device, config.with_announced_captures(true)).unwrap(),
        device,
        has_pages: true,
    }
}

#[test]
fn memory_does_not_reach_a_third_stream_ahead_of_a_known_reader() {
    for settings in
        ["", BUDGET, "max_waste:0.03,cross_stream_waits:False", "garbage_collection_threshold:0.1"]
    {
        for rig in [300 * MIB, GIB].into_iter().flat_map(|bytes| Rig::both(bytes, settings)) {
            free_under_a_reader(&rig, known_stream(&rig));
            rig.get(BYTES, rig.device.create_stream());
        }
    }
}

#[test]
fn a_retired_reader_is_still_waited_for() {
    let rig = Rig::pages(GIB, "max_waste:0.03,cross_stream_waits:False");
    let reader = known_stream(&rig);
    free_under_a_reader(&rig, reader);
    rig.retire_stream(reader).unwrap();
    rig.device.destroy_stream(reader);
    rig.get(BYTES, rig.device.create_stream());
    assert_eq!(rig.stats().page_moves, 0);
}

#[test]
fn a_new_stream_does_not_inherit_a_retired_ones_blocks_ahead_of_a_reader() {
    for rig in Rig::both(GIB, "") {
        let (owner, reader) = (rig.device.create_stream(), known_stream(&rig));
        let buffer = rig.get(BYTES, owner);
        rig.device.use_buffer(buffer.address, reader);
        let address = rig.put(buffer);
        rig.retire_stream(owner).unwrap();
        rig.device.synchronize_stream(owner);
        assert_ne!(rig.get(BYTES, rig.device.create_stream()).address, address);
    }
}

#[test]
fn silent_readers_are_covered_without_sharing_and_under_pytorch() {
    for (bytes, settings) in [(300 * MIB, ""), (GIB, BUDGET)] {
        let old_driver = SimOptions { context_events: false, ..options(bytes, true) };
        for rig in [
            Rig::pages(bytes, &format!("share_streams:False,{settings}")),
            as_under_pytorch(options(bytes, true), settings),
            as_under_pytorch(old_driver, settings),
        ] {
            free_under_a_reader(&rig, rig.device.create_stream());
            rig.get(BYTES, rig.device.create_stream());
        }
    }
}

#[test]
fn under_pytorch_pages_are_shared_but_no_capture_is_spoilt() {
    let rig = as_under_pytorch(options(GIB, true), BUDGET);
    rig.put(rig.get(BYTES, MAIN));
    rig.finish_work();
    let shared = rig.get(BYTES, rig.device.create_stream());
    assert!(rig.held_mib() < 300);

    // The pool has never heard of this stream, so only the scope tells it of the capture.
    let captured = rig.device.create_stream();
    rig.begin_pool(PoolId(1, 0), PoolScope::Capture(captured)).unwrap();
    rig.device.begin_capture(captured);
    rig.put(shared);
    rig.get(2 * BYTES, MAIN);
    rig.device.end_capture(captured);
}

//! The stream rule: a block is read on a second stream, with no `record_stream`, and its own stream waits for the
//! reader only before it next allocates. The device reports any reuse or unmap that overtakes the reader.

use cudapool::{Allocator, FrameworkAllocator, Stream};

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

#[test]
fn memory_reaches_no_other_stream_ahead_of_a_reader_known_or_silent() {
    for settings in ["", BUDGET, "garbage_collection_threshold:0.1"] {
        for is_known in [true, false] {
            for rig in [300 * MIB, GIB].into_iter().flat_map(|bytes| Rig::both(bytes, settings)) {
                free_under_a_reader(
                    &rig,
                    if is_known { known_stream(&rig) } else { rig.device.create_stream() },
                );
                rig.get(BYTES, rig.device.create_stream());
            }
        }
    }
}

#[test]
fn an_ordered_free_does_not_vouch_for_an_earlier_one_beside_it() {
    let rig = Rig::pages(300 * MIB, "");
    let neighbour = rig.get(20 * MIB, MAIN);
    free_under_a_reader(&rig, rig.device.create_stream());
    rig.put_ordered(neighbour);
    rig.get(BYTES, rig.device.create_stream());
    assert_eq!(rig.device.counters().calls(Call::Synchronize), 1);
}

#[test]
fn a_last_fence_does_not_cover_a_block_that_outlives_its_stream() {
    for rig in Rig::both(GIB, "") {
        let (owner, reader) = (rig.device.create_stream(), rig.device.create_stream());
        let buffer = rig.get(BYTES, owner);
        rig.retire_stream(owner).unwrap();
        rig.device.synchronize_stream(owner);
        rig.device.use_buffer(buffer.address, reader);
        rig.device.retire(buffer.address);
        rig.free(buffer.allocation).unwrap();
        assert_ne!(rig.get(BYTES, rig.device.create_stream()).address, buffer.address);
    }
}

#[test]
fn without_sharing_a_stream_may_end_ahead_of_its_reader() {
    for rig in Rig::both(GIB, "share_streams:False") {
        let (owner, reader) = (rig.device.create_stream(), rig.device.create_stream());
        let buffer = rig.get(BYTES, owner);
        rig.device.use_buffer(buffer.address, reader);
        let address = rig.put(buffer);
        rig.retire_stream(owner).unwrap();
        rig.device.synchronize_stream(owner);
        assert_ne!(rig.get(BYTES, rig.device.create_stream()).address, address);
    }
}

#[test]
fn an_idle_release_gives_all_back_and_waits_for_the_device_only_where_no_fence_will_do() {
    for rig in Rig::both(GIB, "") {
        let (stream, reader) = (rig.device.create_stream(), rig.device.create_stream());
        rig.put_ordered(rig.get(60 * MIB, stream));
        rig.shrink_aside(0).unwrap();
        assert_eq!((rig.held_mib(), rig.context_wide_calls() == 0), (0, rig.has_pages));

        let [fenced, unfenced, read] = [stream, MAIN, MAIN].map(|stream| rig.get(60 * MIB, stream));
        rig.device.wait_stream(reader, MAIN);
        rig.device.use_buffer(read.address, reader);
        rig.record_stream(read.address, reader).unwrap();
        rig.put_ordered(fenced);
        rig.put_all([unfenced, read]);
        rig.shrink_aside(0).unwrap();
        assert_eq!(rig.held_mib(), 0);
    }
}

//! Random programs against a shadow model: no overlap, bytes conserved, and everything merges back.

use std::collections::BTreeMap;

use cudapool::{Allocator, BlockState, Error};
use proptest::prelude::*;

use crate::rig::*;

#[derive(Clone, Debug)]
enum Operation {
    Allocate { bytes: u64, stream: usize },
    Free(prop::sample::Index),
    Record(prop::sample::Index, usize),
    EmptyCache,
}

fn operation() -> impl Strategy<Value = Operation> {
    let bytes = (0..28u32).prop_flat_map(|log2| prop_oneof![Just(1 << log2), (1u64 << log2)..(2 << log2)]);
    prop_oneof![
        20 => (bytes, 0..3usize).prop_map(|(bytes, stream)| Operation::Allocate { bytes, stream }),
        16 => any::<prop::sample::Index>().prop_map(Operation::Free),
        3 => (any::<prop::sample::Index>(), 0..3usize).prop_map(|(index, stream)| Operation::Record(index, stream)),
        1 => Just(Operation::EmptyCache),
    ]
}

fn run(rig: &Rig, stream_count: usize, program: Vec<Operation>) {
    let streams = [MAIN, rig.device.create_stream(), rig.device.create_stream()];
    let mut shadow: BTreeMap<u64, (u64, Buffer)> = BTreeMap::new();
    for operation in program {
        let pick = |index: prop::sample::Index| shadow.keys().nth(index.index(shadow.len().max(1))).copied();
        match operation {
            Operation::Allocate { bytes, stream } => match rig.try_get(bytes, streams[stream % stream_count])
            {
                Ok(buffer) => {
                    let below = shadow.range(..buffer.address + bytes).next_back();
                    assert!(below.is_none_or(|(address, (bytes, _))| address + bytes <= buffer.address));
                    shadow.insert(buffer.address, (bytes, buffer));
                }
                Err(Error::OutOfMemory(figures)) => {
                    // Rounding at most doubles a request, and adds a page.
                    assert!(figures.held_bytes + 2 * bytes + 2 * MIB > figures.limit_bytes, "{figures}");
                }
                Err(error) => panic!("{error}"),
            },
            Operation::Free(index) => {
                rig.put_all(pick(index).and_then(|address| shadow.remove(&address)).map(|(_, buffer)| buffer))
            }
            Operation::Record(index, stream) => {
                if let Some(address) = pick(index) {
                    rig.record_stream(address, streams[stream % stream_count]).unwrap();
                    rig.device.use_buffer(address, streams[stream % stream_count]);
                }
            }
            Operation::EmptyCache => rig.empty_cache().unwrap(),
        }
        let segments = rig.snapshot().segments;
        let blocks = || segments.iter().flat_map(|segment| &segment.blocks);
        assert_eq!(blocks().map(|block| block.bytes).sum::<u64>(), rig.device.counters().held_bytes);
        let live = blocks().filter(|block| block.state == BlockState::Allocated);
        assert!(
            live.map(|block| (block.address, block.requested_bytes))
                .eq(shadow.iter().map(|(&address, (bytes, _))| (address, *bytes)))
        );
    }
    rig.check_invariants().unwrap();
    rig.put_all(shadow.into_values().map(|(_, buffer)| buffer));
    if stream_count == 1 {
        assert!(rig.snapshot().segments.iter().all(|segment| segment.blocks.len() == 1));
    }
    rig.empty_cache().unwrap();
    assert_eq!((rig.held_mib(), rig.stats().address_space_bytes), (0, 0));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 96, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn the_pool_agrees_with_its_shadow(
        program in prop::collection::vec(operation(), 1..200),
        virtual_memory: bool,
        capacity_bytes in prop::sample::select(vec![400 * MIB, 80 * GIB]),
        lag_ticks in prop::sample::select(vec![0, 16, NEVER]),
        stream_count in 1..=3usize,
        settings in prop::sample::select(vec![
            "", "max_waste:off", "max_waste:0", BUDGET, "max_split_size_mb:32", "garbage_collection_threshold:0.3", "move_pages:False",
            "cross_stream_waits:False", "roundup_power2_divisions:2",
        ]),
    ) {
        let rig = Rig::with(options(capacity_bytes, virtual_memory), settings);
        rig.device.set_lag(lag_ticks);
        run(&rig, stream_count, program);
    }
}

use super::*;
use crate::allocators::pool::Pool;
use crate::device::SimDevice;
use crate::tools::record::tag;

const STREAM: Stream = Stream::LEGACY;

fn with_debug(settings: &str, test: impl FnOnce(&DebugAllocator, &SimDevice)) {
    let (device, config) = (SimDevice::new(256 * MIB), settings.parse::<Config>().unwrap());
    let pool = Box::new(Pool::simulated(&device, config.clone()).unwrap());
    test(&DebugAllocator::new(pool, Kernels::simulated(&device), &config).unwrap(), &device);
    assert_eq!(device.violations(), [""; 0]);
    assert_eq!(device.resources(), Default::default());
}

fn found(debug: &DebugAllocator) -> Vec<(FaultKind, Option<String>, i64, u64)> {
    let faults = debug.check().unwrap().into_iter();
    faults.map(|fault| (fault.kind, fault.tag, fault.offset_bytes, fault.changed_bytes)).collect()
}

#[test]
fn fresh_and_freed_blocks_read_as_nan() {
    with_debug("", |debug, device| {
        let (block, mut fresh, mut freed) = (debug.allocate(4, STREAM).unwrap(), [0; 4], [0; 4]);
        let address = block.address();
        device.read(address, &mut fresh).unwrap();
        device.write(address, &1f32.to_le_bytes()).unwrap();
        debug.free(block).unwrap();
        device.read(address, &mut freed).unwrap();
        assert!(f32::from_le_bytes(fresh).is_nan() && f32::from_le_bytes(freed).is_nan());
        assert_eq!(address % 512, 0);
        assert_eq!(found(debug), []);
    });
}

#[test]
fn one_byte_past_either_end_is_reported_once_with_the_tag() {
    with_debug("", |debug, device| {
        for bytes in [1, 511, 512, 513, MIB] {
            let block = {
                let _tag = tag("logits");
                debug.allocate(bytes, STREAM).unwrap()
            };
            device.fill(block.address() - 1, bytes + 2, 7).unwrap();
            let logits = Some("logits".to_owned());
            let expected =
                [(FaultKind::Underrun, logits.clone(), -1, 1), (FaultKind::Overrun, logits, bytes as i64, 1)];
            assert_eq!(found(debug), expected);
            debug.free(block).unwrap();
            assert_eq!(found(debug), []);
        }
    });
}

#[test]
fn a_write_after_free_is_found_when_the_block_leaves_quarantine() {
    with_debug("", |debug, device| {
        let _tag = tag("stale");
        let block = debug.allocate(1000, STREAM).unwrap();
        let address = block.address();
        debug.free(block).unwrap();
        device.fill(address + 40, 8, 0).unwrap();
        for _ in 0..QUARANTINE_BLOCKS_MAX {
            let other = debug.allocate(1000, STREAM).unwrap();
            assert_ne!(other.address(), address);
            debug.free(other).unwrap();
        }
        let faults = mem::take(&mut debug.quarantine.lock().inspector.faults);
        let expected = format!(
            "write after free of the block tagged \"stale\" (1000 bytes at {address:#x}): 8 changed, the first at offset 40"
        );
        assert_eq!(faults.iter().map(MemoryFault::to_string).collect::<Vec<_>>(), [expected]);
    });
}

#[test]
fn quarantine_is_neither_a_leak_nor_a_cause_of_failure() {
    with_debug("memory_limit_mb:2", |debug, _| {
        for _ in 0..5 {
            debug.free(debug.allocate(MIB - 4096, STREAM).unwrap()).unwrap();
        }
        assert_eq!(debug.stats().allocated_blocks.all.current, 0);
        assert!(matches!(debug.allocate(u64::MAX, STREAM), Err(Error::OutOfMemory(_))));
    });
}

#[test]
fn a_double_free_and_a_foreign_address_are_refused() {
    with_debug("", |debug, _| {
        let address = debug.allocate(100, STREAM).unwrap().address();
        debug.free(Allocation::at(address)).unwrap();
        for address in [address, 0x1000] {
            assert_eq!(debug.free(Allocation::at(address)), Err(Error::UnknownAddress(address)));
            assert_eq!(debug.record_stream(address, STREAM), Err(Error::UnknownAddress(address)));
        }
    });
}

#[test]
fn destroyed_streams_are_never_touched() {
    for settings in ["check_streams:True", "check_streams:False"] {
        with_debug(settings, |debug, device| {
            let stream = device.create_stream();
            let block = debug.allocate(100, stream).unwrap();
            if settings.ends_with("False") {
                debug.retire_stream(stream).unwrap();
            }
            device.destroy_stream(stream);
            device.fill(block.address(), 101, 0).unwrap();
            debug.free(block).unwrap();
            assert_eq!(found(debug), [(FaultKind::Overrun, None, 100, 1)]);
        });
    }
}

#[test]
fn a_graph_capture_is_not_spoiled() {
    with_debug("", |debug, device| {
        let (stream, id) = (device.create_stream(), PoolId(1, 1));
        let earlier = debug.allocate(100, stream).unwrap();
        device.begin_capture(stream);
        debug.begin_pool(id, PoolScope::Capture(stream)).unwrap();
        debug.free(debug.allocate(100, stream).unwrap()).unwrap();
        debug.free(earlier).unwrap();
        debug.end_pool(id).unwrap();
        device.end_capture(stream);
        debug.release_pool(id).unwrap();
        assert_eq!(debug.stats().allocated_blocks.all.current, 0);
    });
}

#[test]
fn a_free_from_a_callback_makes_no_driver_call_and_is_checked_later() {
    with_debug("", |debug, device| {
        let block = debug.allocate(100, STREAM).unwrap();
        device.fill(block.address(), 104, 0).unwrap();
        let calls = device.counters().all_calls();
        debug.free_from_callback(block).unwrap();
        assert_eq!(device.counters().all_calls(), calls);
        assert_eq!(found(debug), [(FaultKind::Overrun, None, 100, 4)]);
    });
}

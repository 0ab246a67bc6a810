use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::{fs, thread};

use cudapool::units::{GIB, MIB};
use cudapool::{
    Allocator, BlockState, Config, LeakReport, MemoryAction, Observable, Pool, Recorder, SimDevice, Stream,
    tag,
};

use crate::in_cpython;

const STREAM: Stream = Stream::LEGACY;

fn pool() -> Pool {
    Pool::simulated(&SimDevice::new(GIB), Config::default()).unwrap()
}

fn groups(report: &LeakReport) -> Vec<(Option<&str>, u64, u64)> {
    report.groups.iter().map(|group| (group.tag.as_deref(), group.blocks, group.bytes)).collect()
}

#[test]
fn nested_scopes_each_report_their_own_peak_and_survivors() {
    let pool = pool();
    let recorder = Recorder::new(&pool);
    let earlier = pool.allocate(1000, STREAM).unwrap();
    let outer = recorder.scope("epoch").unwrap();
    pool.free(pool.allocate(50 * MIB, STREAM).unwrap()).unwrap();
    let _untagged = pool.allocate(300, STREAM).unwrap();

    let inner = recorder.scope("eval").unwrap();
    let _tag = tag("cache");
    let _kept = [pool.allocate(2000, STREAM).unwrap(), pool.allocate(3000, STREAM).unwrap()];
    pool.free(earlier).unwrap();
    let (inner, outer) = (inner.finish(), outer.finish());

    assert_eq!((inner.start_bytes, inner.peak_bytes, inner.end_bytes), (1300, 6300, 5300));
    assert_eq!(groups(&inner.left_alive), [(Some("cache"), 2, 5000)]);
    assert_eq!((outer.start_bytes, outer.peak_bytes), (1000, 1000 + 50 * MIB));
    assert_eq!(groups(&outer.left_alive), [(Some("cache"), 2, 5000), (None, 1, 300)]);
    assert_eq!(outer.peak_reserved_bytes, pool.stats().reserved_bytes.all.peak);
    assert!(inner.to_string().starts_with("eval: peak 6.15 KiB live (4.88 KiB above its start)"), "{inner}");
}

#[test]
fn leaks_are_grouped_by_the_innermost_tag_of_the_allocating_thread() {
    let pool = pool();
    let recorder = Recorder::new(&pool);
    let _before_recording = pool.allocate(1, STREAM).unwrap();
    recorder.start(0).unwrap();
    let _outer = tag("outer");
    {
        let _inner = tag("inner");
        let _leak = pool.allocate(20, STREAM).unwrap();
        pool.free(pool.allocate(5000, STREAM).unwrap()).unwrap();
    }
    let _leak = pool.allocate(300, STREAM).unwrap();
    thread::scope(|scope| _ = scope.spawn(|| pool.allocate(2, STREAM).unwrap()));
    assert_eq!(groups(&recorder.leaks()), [(Some("outer"), 1, 300), (Some("inner"), 1, 20), (None, 2, 3)]);
    assert!(recorder.recording().history.is_empty());
}

#[test]
fn the_history_keeps_the_newest_events_and_ends_with_recording() {
    let pool = pool();
    let recorder = Recorder::new(&pool);
    let sizes = || recorder.recording().history.iter().map(|entry| entry.event.bytes).collect::<Vec<_>>();
    recorder.start(4).unwrap();
    (1..=100).for_each(|bytes| pool.free(pool.allocate(bytes, STREAM).unwrap()).unwrap());
    assert_eq!(sizes(), [99, 100, 100, 100]);
    recorder.start(2).unwrap();
    assert_eq!(sizes(), [100, 100]);

    let scope = recorder.scope("outlives the recording").unwrap();
    recorder.stop();
    let _block = pool.allocate(7, STREAM).unwrap();
    assert!(sizes().is_empty() && !recorder.is_recording());
    assert_eq!(scope.finish().left_alive.bytes(), 7);
    let _unwatched = pool.allocate(7, STREAM).unwrap();
    assert!(recorder.recording().origins.is_empty());
}

#[test]
fn a_context_may_call_the_allocator_and_the_recorder_when_it_is_dropped() {
    static DROPS: AtomicUsize = AtomicUsize::new(0);
    struct Stack(&'static Pool, &'static Recorder<'static>);
    impl Drop for Stack {
        fn drop(&mut self) {
            // Under either lock, this would hang.
            self.0.stats();
            self.1.leaks();
            DROPS.fetch_add(1, Ordering::Relaxed);
        }
    }
    let pool: &Pool = Box::leak(Box::new(pool()));
    let recorder: &Recorder = Box::leak(Box::new(Recorder::new(pool)));
    let allocate =
        || recorder.with_context(Arc::new(Stack(pool, recorder)), || pool.allocate(8, STREAM).unwrap());
    recorder.start(3).unwrap();
    (0..10).for_each(|_| pool.free(allocate()).unwrap());
    let kept = allocate();
    assert_eq!(DROPS.load(Ordering::Relaxed), 9);
    assert!(recorder.recording().origins[&kept.address()].context.as_ref().unwrap().is::<Stack>());
    recorder.stop();
    assert_eq!(DROPS.load(Ordering::Relaxed), 11);
}

#[test]
fn a_recording_is_of_one_moment_while_another_thread_allocates() {
    let (pool, is_done) = (pool(), AtomicBool::new(false));
    let recorder = Recorder::new(&pool);
    recorder.start(1).unwrap();
    let agree = thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                pool.free(pool.allocate(8, STREAM).unwrap()).unwrap();
                // The promise needs a gap as long as a snapshot.
                thread::sleep(std::time::Duration::from_micros(200));
            }
        });
        let agree = (0..2000).map(|_| recorder.recording()).all(|recording| {
            let mut blocks = recording.snapshot.segments.iter().flat_map(|segment| &segment.blocks);
            let last = recording.history.last().map(|entry| entry.event.action);
            blocks.any(|block| block.state == BlockState::Allocated) == (last == Some(MemoryAction::Alloc))
        });
        is_done.store(true, Ordering::Relaxed);
        agree
    });
    assert!(agree);
}

#[test]
fn cpython_loads_a_snapshot_that_uses_only_the_viewers_opcodes() {
    let (pool, folder) = (pool(), tempfile::tempdir().unwrap());
    let (recorder, path) = (Recorder::new(&pool), folder.path().join("snapshot.pickle"));
    recorder.start(10_000).unwrap();
    // More tags than one-byte memo references reach.
    for index in (0..300).chain(0..300) {
        let _tag = tag(format!("layer {index}"));
        pool.free(pool.allocate(100, STREAM).unwrap()).unwrap();
    }
    let _tag = tag("naïve 'tag'\n");
    let address = pool.allocate(3 * MIB + 1, STREAM).unwrap().address();
    pool.allocate(5 * GIB, STREAM).unwrap_err();
    recorder.write_snapshot(&path).unwrap();

    let live = "[(b['address'], b['requested_size'], ascii(b['frames'][0]['name'])) \
                for g in s['segments'] for b in g['blocks'] if b['state'] == 'active_allocated']";
    assert_eq!(in_cpython(&path, live), format!(r#"[({address}, 3145729, '"na\\xefve \'tag\'\\n"')]"#));
    let checks = "all(sum(b['size'] for b in g['blocks']) == g['total_size'] for g in s['segments']), \
                  [e['user_metadata'] for e in s['device_traces'][0] if e['action'] == 'alloc'][599], \
                  [(e['size'], 'device_free' in e) for e in s['device_traces'][0] if e['action'] == 'oom'], \
                  {op.name for op, _, _ in pickletools.genops(data)} - set('PROTO STOP MARK NEWTRUE NEWFALSE BININT \
                  BININT1 LONG1 BINUNICODE EMPTY_LIST APPEND EMPTY_DICT SETITEMS TUPLE2 LONG_BINPUT BINGET LONG_BINGET'.split())";
    assert_eq!(in_cpython(&path, checks), "True layer 299 [(5368709120, True)] set()");
}

#[test]
fn a_snapshot_replaces_the_old_file_whole_or_leaves_nothing() {
    let (pool, folder) = (pool(), tempfile::tempdir().unwrap());
    let [path, old, taken] = ["snapshot", "old", "taken"].map(|name| folder.path().join(name));
    fs::write(&path, "old").unwrap();
    fs::hard_link(&path, &old).unwrap();
    Recorder::new(&pool).write_snapshot(&path).unwrap();
    assert_eq!((fs::read(&path).unwrap()[0], fs::read(&old).unwrap()), (0x80, b"old".to_vec()));

    fs::create_dir(&taken).unwrap();
    let error = Recorder::new(&pool).write_snapshot(&taken).unwrap_err();
    assert!(error.to_string().contains("taken"), "{error}");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 3);
}

#[test]
fn recorders_and_observers_do_not_displace_one_another() {
    struct Counter(AtomicUsize);
    impl cudapool::Observer for Counter {
        fn observe(&self, event: cudapool::MemoryEvent) {
            self.0.fetch_add((event.action == MemoryAction::Alloc).into(), Ordering::Relaxed);
        }
    }
    let (pool, counter) = (pool(), Arc::new(Counter(AtomicUsize::new(0))));
    let recorders = [Recorder::new(&pool), Recorder::new(&pool)];
    let [outer, inner] = recorders.each_ref().map(|recorder| recorder.scope("step").unwrap());
    pool.add_observer(counter.clone()).unwrap();
    let _first = pool.allocate(100, STREAM).unwrap();
    assert_eq!(inner.finish().peak_bytes, 100);
    let _second = pool.allocate(200, STREAM).unwrap();
    pool.remove_observer(&(counter.clone() as _)).unwrap();
    let _third = pool.allocate(400, STREAM).unwrap();
    assert_eq!((outer.finish().peak_bytes, counter.0.load(Ordering::Relaxed)), (700, 2));
}

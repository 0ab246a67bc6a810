//! A program that uses regions, spill and the pinned pool together, and its own view of what it holds.

use std::sync::Arc;

use cudapool::device::{Call, Resources, SimOptions};
use cudapool::tools::{HostPool, Regions};
use cudapool::{Allocation, Config, Error, FrameworkAllocator, Pool, SimCounters, SimDevice, Spill, Stream};

/// The second has no backup.
const REGIONS: [(&str, bool); 3] = [("weights", true), ("cache", false), ("optimiser", true)];
const STREAMS: usize = 3;

/// Numbers pick one of the things that exist, modulo their count.
#[derive(Clone, Copy, Debug)]
pub enum Step {
    Allocate {
        stream: usize,
        bytes: u64,
        region: Option<usize>,
    },
    UseElsewhere {
        block: usize,
        stream: usize,
    },
    Free {
        block: usize,
    },
    TogglePin {
        block: usize,
    },
    /// One bit for each region; none means all.
    Sleep {
        regions: usize,
    },
    Wake {
        regions: usize,
    },
    EmptyCache,
    AllocatePinned {
        bytes: u64,
    },
    CopyPinned {
        block: usize,
        stream: usize,
    },
    FreePinned {
        block: usize,
    },
    EmptyPinnedCache,
    OtherProcess {
        bytes: u64,
    },
    HostLimit {
        bytes: u64,
    },
    PassTime {
        ticks: u64,
    },
    Fault {
        call: Call,
        calls_to_spare: u64,
        is_starvation: bool,
    },
}

#[derive(Clone, Debug)]
pub struct Program {
    pub machine: SimOptions,
    pub settings: String,
    pub steps: Vec<Step>,
}

/// What a run reached, so that a test can tell that it tried something.
#[derive(Debug, Default)]
pub struct Tally {
    pub spills: u64,
    pub restored_blocks: u64,
    pub refused_wakes: u64,
    pub counters: SimCounters,
}

struct Block {
    allocation: Allocation,
    bytes: u64,
    stream: Stream,
    /// Spilled blocks never sleep, so they have none.
    region: Option<usize>,
    is_spilled: bool,
    is_pinned: bool,
    mark: u64,
}

struct World<'a> {
    device: &'a SimDevice,
    allocator: &'a dyn FrameworkAllocator,
    regions: &'a Regions<'a>,
    pinned_pool: &'a HostPool,
    streams: [Stream; STREAMS],
    /// Stands for the host: nothing orders it, so what it gets must be idle.
    host_stream: Stream,
    blocks: Vec<Block>,
    pinned: Vec<u64>,
    is_asleep: [bool; REGIONS.len()],
    has_faults: bool,
    marks: u64,
    tally: Tally,
}

impl Program {
    /// Panics if anything goes wrong. `first` is a step to take before the others.
    pub fn run(&self, first: Option<Step>) -> Tally {
        let device = SimDevice::with_options(self.machine.clone());
        let tally = self.run_on(&device, first);
        assert_eq!(device.violations(), [""; 0]);
        assert_eq!(device.resources(), Resources::default(), "something outlived the allocators");
        tally
    }

    fn run_on(&self, device: &SimDevice, first: Option<Step>) -> Tally {
        let config: Config = self.settings.parse().unwrap();
        let allocator =
            Spill::simulated(Pool::simulated(device, config.clone()).unwrap(), device, &config).unwrap();
        let (regions, pinned_pool) = (Regions::default(), HostPool::new(Arc::new(device.clone())));
        regions.serve(0, &allocator, || Ok(Arc::new(device.clone()))).unwrap();
        REGIONS.iter().for_each(|&(name, backup)| drop(regions.enter(name, backup).unwrap()));
        let mut world = World {
            device,
            allocator: &allocator,
            regions: &regions,
            pinned_pool: &pinned_pool,
            streams: [Stream::LEGACY, device.create_stream(), device.create_stream()],
            host_stream: device.create_stream(),
            blocks: Vec::new(),
            pinned: Vec::new(),
            is_asleep: [false; REGIONS.len()],
            has_faults: false,
            marks: 0,
            tally: Tally::default(),
        };
        for (index, &step) in first.iter().chain(&self.steps).enumerate() {
            world.take(step);
            world.audit();
            assert!(
                device.counters().violations == 0,
                "at step {index}, {step:?}: {:?}",
                device.violations()
            );
        }
        world.finish()
    }
}

impl World<'_> {
    fn take(&mut self, step: Step) {
        let device = self.device;
        match step {
            Step::Allocate { stream, bytes, region } => {
                self.allocate(self.streams[stream % STREAMS], bytes, region)
            }
            Step::UseElsewhere { block, stream } => {
                if let Some(block) = pick(&self.blocks, block).filter(|block| self.is_awake(block)) {
                    let (address, stream) = (block.allocation.address(), self.streams[stream % STREAMS]);
                    device.wait_stream(stream, block.stream);
                    self.allocator.record_stream(address, stream).unwrap();
                    device.use_buffer(address, stream);
                }
            }
            Step::Free { block } => self.free(block),
            Step::TogglePin { block } => self.toggle_pin(block),
            Step::Sleep { regions } => self.sleep(regions),
            Step::Wake { regions } => self.wake(regions),
            Step::EmptyCache => _ = self.allow(self.allocator.empty_cache()),
            Step::AllocatePinned { bytes } => {
                if let Some(address) = self.allow(self.pinned_pool.allocate(bytes)) {
                    device.acquire(address, bytes, self.host_stream);
                    device.synchronize_stream(self.host_stream);
                    self.pinned.push(address);
                }
            }
            Step::CopyPinned { block, stream } => {
                let stream = self.streams[stream % STREAMS];
                if let Some(&address) = pick(&self.pinned, block)
                    && self.allow(self.pinned_pool.record_stream(address, 0, stream, None)).is_some()
                {
                    device.use_buffer(address, stream);
                }
            }
            Step::FreePinned { block } => {
                if !self.pinned.is_empty() {
                    let address = self.pinned.swap_remove(block % self.pinned.len());
                    device.retire(address);
                    self.pinned_pool.free(address).unwrap();
                }
            }
            Step::EmptyPinnedCache => _ = self.allow(self.pinned_pool.empty_cache()),
            Step::OtherProcess { bytes } => device.set_other_process_bytes(bytes),
            Step::HostLimit { bytes } => device.set_host_limit(bytes),
            Step::PassTime { ticks } => device.pass_time(ticks),
            Step::Fault { call, calls_to_spare, is_starvation } => {
                let inject = if is_starvation { SimDevice::starve_call } else { SimDevice::fail_call };
                inject(device, call, calls_to_spare);
                self.has_faults = true;
            }
        }
    }

    fn allocate(&mut self, stream: Stream, bytes: u64, region: Option<usize>) {
        let region = region.map(|region| region % REGIONS.len());
        let guard = region.map(|region| self.regions.enter(REGIONS[region].0, false)).transpose();
        assert_eq!(guard.is_err(), region.is_some_and(|region| self.is_asleep[region]));
        let spilled_bytes = self.allocator.stats().spilled_bytes;
        let Some(allocation) =
            guard.ok().and_then(|_inside| self.allow(self.allocator.allocate(bytes, stream)))
        else {
            return;
        };
        let is_spilled = self.allocator.stats().spilled_bytes > spilled_bytes;
        self.tally.spills += u64::from(is_spilled);
        self.marks += 1;
        let region = region.filter(|_| !is_spilled);
        let block =
            Block { allocation, bytes, stream, region, is_spilled, is_pinned: false, mark: self.marks };
        self.device.acquire(block.allocation.address(), bytes, stream);
        block.write_mark(self.device);
        self.blocks.push(block);
    }

    fn free(&mut self, index: usize) {
        let Some(index) = index.checked_rem(self.blocks.len()) else { return };
        if self.blocks[index].is_pinned {
            self.toggle_pin(index);
        }
        let block = self.blocks.swap_remove(index);
        if self.is_awake(&block) {
            block.check_mark(self.device);
            self.device.retire(block.allocation.address());
        }
        self.allocator.free(block.allocation).unwrap();
    }

    fn toggle_pin(&mut self, index: usize) {
        let Some(block) = pick(&self.blocks, index).filter(|block| self.is_awake(block)) else { return };
        let range = block.allocation.address()..block.allocation.address() + block.bytes;
        if block.is_pinned { self.allocator.unpin(range) } else { self.allocator.pin(range) }.unwrap();
        let index = index % self.blocks.len();
        self.blocks[index].is_pinned ^= true;
    }

    fn sleep(&mut self, mask: usize) {
        let (names, is_chosen) = choose(mask);
        let leaving: Vec<_> = self
            .blocks
            .iter()
            .filter(|block| block.region.is_some_and(is_chosen) && self.is_awake(block))
            .collect();
        if leaving.iter().any(|block| block.is_pinned) {
            return assert!(matches!(self.regions.sleep(&names), Err(Error::InvalidArgument(_))));
        }
        // With their work still queued, which the sleep must wait for.
        leaving.iter().for_each(|block| self.device.retire(block.allocation.address()));
        let held_bytes = self.device.counters().held_bytes;
        if self.allow(self.regions.sleep(&names)).is_some() {
            let returned_bytes = held_bytes - self.device.counters().held_bytes;
            assert!(returned_bytes >= leaving.iter().map(|block| block.bytes).sum());
            assert!(
                (0..REGIONS.len())
                    .filter(|&region| is_chosen(region))
                    .all(|region| self.finds_asleep(region))
            );
        }
        for region in (0..REGIONS.len()).filter(|&region| is_chosen(region)) {
            if self.finds_asleep(region) {
                self.is_asleep[region] = true;
            } else {
                assert!(!self.is_asleep[region]);
                self.resume(region, true);
            }
        }
    }

    fn wake(&mut self, mask: usize) {
        let (names, is_chosen) = choose(mask);
        let has_woken = self.allow(self.regions.wake(&names)).is_some();
        self.tally.refused_wakes += u64::from(!has_woken);
        for region in (0..REGIONS.len()).filter(|&region| is_chosen(region)) {
            if has_woken && std::mem::take(&mut self.is_asleep[region]) {
                self.resume(region, REGIONS[region].1);
            }
            assert_eq!(self.finds_asleep(region), self.is_asleep[region]);
        }
    }

    /// Takes a region's blocks into use again.
    fn resume(&mut self, region: usize, has_contents: bool) {
        self.streams.iter().for_each(|&stream| self.device.synchronize_stream(stream));
        for block in self.blocks.iter().filter(|block| block.region == Some(region)) {
            self.device.acquire(block.allocation.address(), block.bytes, block.stream);
            if has_contents {
                block.check_mark(self.device)
            } else {
                block.write_mark(self.device)
            }
            self.tally.restored_blocks += u64::from(has_contents);
        }
    }

    fn finds_asleep(&self, region: usize) -> bool {
        self.regions.enter(REGIONS[region].0, false).is_err()
    }

    fn is_awake(&self, block: &Block) -> bool {
        block.region.is_none_or(|region| !self.is_asleep[region])
    }

    fn audit(&self) {
        let sum = |counts: &dyn Fn(&Block) -> bool| -> u64 {
            self.blocks.iter().filter(|block| counts(block)).map(|block| block.bytes).sum()
        };
        assert_eq!(self.allocator.stats().spilled_bytes, sum(&|block| block.is_spilled));
        let (sleeping_bytes, least_bytes) =
            (self.regions.sleeping_bytes(0), sum(&|block| !self.is_awake(block)));
        assert!(sleeping_bytes >= least_bytes || self.has_faults);
        assert!(sleeping_bytes == 0 || self.is_asleep.contains(&true));
    }

    /// Running out is always in order, and a driver error once a fault has been injected.
    fn allow<T>(&self, result: Result<T, Error>) -> Option<T> {
        match result {
            Ok(value) => Some(value),
            Err(Error::OutOfMemory(_) | Error::HostOutOfMemory(_)) => None,
            Err(Error::Device(_)) if self.has_faults => None,
            // A stream whose status cannot be read counts as capturing.
            Err(Error::InvalidArgument(cause)) if self.has_faults && cause.contains("being captured") => None,
            Err(error) => panic!("unexpected error: {error}"),
        }
    }

    /// Checks that whatever sleeps can still wake, and that all memory can be given back.
    fn finish(mut self) -> Tally {
        self.tally.counters = self.device.counters();
        self.device.clear_faults();
        self.device.set_other_process_bytes(0);
        for region in 0..REGIONS.len() {
            while let Some(index) = self.blocks.iter().position(|block| self.is_awake(block)) {
                self.free(index);
            }
            self.wake(1 << region);
            assert!(!self.is_asleep[region] || self.has_faults, "an empty device has room to wake");
        }
        (0..self.blocks.len()).for_each(|_| self.free(0));
        (0..self.pinned.len()).for_each(|_| self.take(Step::FreePinned { block: 0 }));
        self.allocator.empty_cache().unwrap();
        self.pinned_pool.empty_cache().unwrap();
        assert!(self.regions.drop_spare_backups().is_ok() || self.has_faults);
        // What the driver refused to take back goes with the region.
        let counters = self.device.counters();
        assert!([counters.held_bytes, counters.host_bytes] == [0; 2] || self.has_faults, "{counters:?}");
        self.tally
    }
}

impl Block {
    fn marked_addresses(&self) -> [u64; 3] {
        [0, self.bytes / 16 * 8, self.bytes - 8].map(|offset| self.allocation.address() + offset)
    }

    fn write_mark(&self, device: &SimDevice) {
        self.marked_addresses()
            .into_iter()
            .for_each(|at| device.write(at, &self.mark.to_le_bytes()).unwrap());
    }

    fn check_mark(&self, device: &SimDevice) {
        for address in self.marked_addresses() {
            let mut found = [0; 8];
            device.read(address, &mut found).unwrap();
            assert_eq!(u64::from_le_bytes(found), self.mark, "the contents at {address:#x} have changed");
        }
    }
}

fn pick<T>(items: &[T], index: usize) -> Option<&T> {
    items.get(index.checked_rem(items.len())?)
}

/// The names that a mask stands for, and whether a call with them concerns a region.
fn choose(mask: usize) -> (Vec<&'static str>, impl Fn(usize) -> bool + Copy) {
    let mask = mask % (1 << REGIONS.len());
    let names = (0..REGIONS.len()).filter(|region| mask >> region & 1 == 1).map(|region| REGIONS[region].0);
    (names.collect(), move |region| mask == 0 || mask >> region & 1 == 1)
}

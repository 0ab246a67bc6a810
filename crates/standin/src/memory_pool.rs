//! `cuMemAllocAsync` and the default pool. The real placement policy is closed, so this one only reuses
//! whole blocks of the same size: it gives the calls their meaning, and no figure worth quoting.

use std::sync::Mutex;

use crate::contexts::ordinal;
use crate::machine::{DEVICES_MAX, Status, code};
use crate::process::{memory_call, with};
use crate::streams::{device_of, submit};
use crate::{TOKEN, give, journal, status};

const REUSE_POLICIES: [u32; 3] = [1, 2, 3];
const RELEASE_THRESHOLD: u32 = 4;
const RESERVED_NOW: u32 = 5;
const RESERVED_HIGH: u32 = 6;
const USED_NOW: u32 = 7;
const USED_HIGH: u32 = 8;

struct IdleBlock {
    address: u64,
    bytes: u64,
    /// The stream and tick of its free.
    freed: (usize, u64),
}

struct Pool {
    idle: Vec<IdleBlock>,
    release_threshold_bytes: u64,
    used_bytes: u64,
    peak_used_bytes: u64,
    peak_reserved_bytes: u64,
    /// The handle from `cuDeviceSetMemPool`.
    chosen: Option<usize>,
    /// By device, the flags from `cuMemPoolSetAccess`.
    access: [u32; DEVICES_MAX],
}

impl Pool {
    fn reserved_bytes(&self) -> u64 {
        self.used_bytes + self.idle.iter().map(|block| block.bytes).sum::<u64>()
    }
}

static POOLS: [Mutex<Pool>; DEVICES_MAX] = [const {
    Mutex::new(Pool {
        idle: Vec::new(),
        release_threshold_bytes: 0,
        used_bytes: 0,
        peak_used_bytes: 0,
        peak_reserved_bytes: 0,
        chosen: None,
        access: [0; DEVICES_MAX],
    })
}; DEVICES_MAX];

/// A pool that the program creates has a handle of its own, but shares everything else with the default one.
const CREATED: usize = 1 << 16;

fn device_of_pool(handle: usize) -> Status<usize> {
    ordinal((handle & !CREATED).wrapping_sub(TOKEN) as i32).or(Err(code::INVALID_VALUE))
}

/// Gives back the finished blocks beyond `kept_bytes`.
fn trim(device: usize, kept_bytes: u64) -> Status {
    let idle = &mut POOLS[device].lock().unwrap().idle;
    let mut idle_bytes: u64 = idle.iter().map(|block| block.bytes).sum();
    while idle_bytes > kept_bytes
        && let Some(found) = with(|machine| idle.iter().position(|block| machine.has_finished(block.freed)))
    {
        let block = idle.swap_remove(found);
        idle_bytes -= block.bytes;
        memory_call(|machine| machine.free_without_wait(block.address))?;
    }
    Ok(())
}

/// What the driver does at each synchronisation.
pub fn trim_to_threshold(device: usize) -> Status {
    let kept_bytes = POOLS[device].lock().unwrap().release_threshold_bytes;
    trim(device, kept_bytes)
}

fn allocate(device: usize, bytes: u64, stream: usize) -> Status<u64> {
    let (stream, _) = submit(stream)?;
    let mut pool = POOLS[device].lock().unwrap();
    let reusable = with(|machine| {
        let is_safe = |block: &IdleBlock| block.freed.0 == stream || machine.has_finished(block.freed);
        pool.idle.iter().rposition(|block| block.bytes == bytes && is_safe(block))
    });
    if let Some(found) = reusable {
        return Ok(pool.idle.swap_remove(found).address);
    }
    drop(pool);
    let attempt = || memory_call(|machine| machine.allocate(device, bytes));
    if bytes == 0 { Ok(0) } else { attempt().or_else(|_| trim(device, 0).and_then(|()| attempt())) }
}

export! {
    fn cuMemAllocAsync(address: *mut u64, bytes: u64, stream: usize) {
        status(cuMemAllocFromPoolAsync(address, bytes, TOKEN + device_of(stream)?, stream))
    }
    fn cuMemAllocFromPoolAsync(address: *mut u64, bytes: u64, pool: usize, stream: usize) {
        let device = device_of_pool(pool)?;
        *address = allocate(device, bytes, stream)?;
        let mut pool = POOLS[device].lock().unwrap();
        pool.used_bytes += bytes;
        pool.peak_used_bytes = pool.peak_used_bytes.max(pool.used_bytes);
        pool.peak_reserved_bytes = pool.peak_reserved_bytes.max(pool.reserved_bytes());
        drop(pool);
        journal::allocated(device, *address, bytes, Some(stream));
        Ok(())
    }
    fn cuMemFreeAsync(address: u64, stream: usize) {
        if address == 0 {
            return Ok(());
        }
        let unknown = || with(|machine| machine.violation(code::INVALID_VALUE, "free of an unknown address", address));
        let (bytes, device) = with(|machine| machine.plain_allocation(address)).ok_or_else(unknown)?;
        let Pool { idle, used_bytes, .. } = &mut *POOLS[device].lock().unwrap();
        if idle.iter().any(|block| block.address == address) {
            return Err(unknown());
        }
        idle.push(IdleBlock { address, bytes, freed: submit(stream)? });
        *used_bytes = used_bytes.saturating_sub(bytes);
        journal::freed(address, 1);
        Ok(())
    }
    fn cuDeviceGetDefaultMemPool(pool: *mut usize, device: i32) { give(pool, TOKEN + ordinal(device)?) }
    fn cuDeviceGetMemPool(pool: *mut usize, device: i32) {
        let device = ordinal(device)?;
        give(pool, POOLS[device].lock().unwrap().chosen.unwrap_or(TOKEN + device))
    }
    fn cuDeviceSetMemPool(device: i32, pool: usize) {
        let device = ordinal(device).ok().filter(|&device| device_of_pool(pool) == Ok(device));
        POOLS[device.ok_or(code::INVALID_VALUE)?].lock().unwrap().chosen = Some(pool);
        Ok(())
    }
    // `CUmemPoolProps` starts with a type, handle types, and the location's type and id.
    fn cuMemPoolCreate(pool: *mut usize, properties: &[i32; 4]) {
        give(pool, CREATED | (TOKEN + ordinal(properties[3])?))
    }
    // A grant is a location's type and id, and flags.
    fn cuMemPoolSetAccess(pool: usize, grants: *const [i32; 3], count: usize) {
        let access = &mut POOLS[device_of_pool(pool)?].lock().unwrap().access;
        let grants = std::slice::from_raw_parts(grants, count);
        grants.iter().try_for_each(|&[_, peer, flags]| ordinal(peer).map(|peer| access[peer] = flags as u32))
    }
    fn cuMemPoolGetAccess(flags: *mut u32, pool: usize, location: &[i32; 2]) {
        let (owner, user) = (device_of_pool(pool)?, ordinal(location[1])?);
        give(flags, if user == owner { 3 } else { POOLS[owner].lock().unwrap().access[user] })
    }
    fn cuMemPoolTrimTo(pool: usize, kept_bytes: u64) { trim(device_of_pool(pool)?, kept_bytes) }
    fn cuMemPoolSetAttribute(pool: usize, attribute: u32, value: *const u64) {
        let mut pool = POOLS[device_of_pool(pool)?].lock().unwrap();
        match attribute {
            RELEASE_THRESHOLD => pool.release_threshold_bytes = *value,
            RESERVED_HIGH | USED_HIGH if *value != 0 => return Err(code::INVALID_VALUE),
            RESERVED_HIGH => pool.peak_reserved_bytes = pool.reserved_bytes(),
            USED_HIGH => pool.peak_used_bytes = pool.used_bytes,
            _ if REUSE_POLICIES.contains(&attribute) => {}
            _ => return Err(code::NOT_SUPPORTED),
        }
        Ok(())
    }
    fn cuMemPoolGetAttribute(pool: usize, attribute: u32, value: *mut u64) {
        let pool = POOLS[device_of_pool(pool)?].lock().unwrap();
        give(value, match attribute {
            RELEASE_THRESHOLD => pool.release_threshold_bytes,
            RESERVED_NOW => pool.reserved_bytes(),
            RESERVED_HIGH => pool.peak_reserved_bytes,
            USED_HIGH => pool.peak_used_bytes,
            USED_NOW => pool.used_bytes,
            _ => return Err(code::NOT_SUPPORTED),
        })
    }
}

//! Address space, and its bounds.

use super::table::Mapping;
use crate::allocators::interface::PoolId;
use crate::allocators::pool::engine::Engine;
use crate::allocators::pool::heap::{ArenaId, Class};
use crate::device::{DeviceError, DeviceResult};
use crate::support::units::GIB;

/// A range for the general pool's large blocks is this many times the device, up to `RANGE_BYTES_MAX`.
const RANGE_DEVICES: u64 = 4;
const RANGE_BYTES_MAX: u64 = 1024 * GIB;
/// The least for any other range: there may be hundreds of graphs, each with a private pool.
const RANGE_BYTES_MIN: u64 = 4 * GIB;
/// All ranges together never exceed this, a sixteenth of a 47-bit address space.
const ADDRESS_SPACE_BYTES_MAX: u64 = 8192 * GIB;
/// There may be this many aliases, and one more for each page.
const SPARE_ALIASES: usize = 256;
/// And this many more while work may still use them: the host can be a whole step ahead of the device.
const BUSY_ALIASES_MAX: usize = 32_768;

impl Engine {
    /// Reserves a new range with room for `bytes`, as a vacant block of the arena.
    pub(super) fn reserve_range(&mut self, arena: ArenaId, bytes: u64) -> DeviceResult<()> {
        let target = &self.heap.arenas[arena];
        let roomy_bytes = if target.pool == PoolId::GENERAL && target.class != Class::Small {
            self.budget.device_total_bytes.saturating_mul(RANGE_DEVICES)
        } else {
            RANGE_BYTES_MIN.max(4 * self.private_pools.held_bytes_of(target.pool).max(bytes))
        };
        let allowed_bytes = ADDRESS_SPACE_BYTES_MAX - self.stats.address_space_bytes;
        // Some platforms grant less address space than others, so ask for less and less.
        let mut wanted_bytes = roomy_bytes.min(RANGE_BYTES_MAX).min(allowed_bytes / 4);
        loop {
            let range_bytes = wanted_bytes.max(bytes).next_multiple_of(self.pages.granularity_bytes);
            if range_bytes > allowed_bytes {
                return Err(DeviceError::OutOfMemory);
            }
            match self.device.reserve(range_bytes) {
                Ok(address) => {
                    self.pages.ranges.insert(address, range_bytes);
                    self.stats.address_space_bytes += range_bytes;
                    let id = self.heap.add_whole(address..address + range_bytes);
                    self.heap.make_vacant(id, arena);
                    return Ok(());
                }
                Err(DeviceError::OutOfMemory) if wanted_bytes > bytes => wanted_bytes /= 2,
                Err(error) => return Err(error),
            }
        }
    }

    /// Gives back the arena's ranges that have nothing mapped.
    pub fn unreserve_empty_ranges(&mut self, arena: ArenaId) -> DeviceResult<()> {
        for id in self.heap.arenas[arena].vacant.values().copied().collect::<Vec<_>>() {
            let block = self.heap.blocks[id];
            if block.is_whole() && self.pages.overlapping(block.range()).next().is_none() {
                self.device.unreserve(block.address, block.bytes)?;
                self.heap.carve(id, arena, block.range());
                self.heap.blocks.remove(id);
                self.pages.ranges.remove(&block.address);
                self.stats.address_space_bytes -= block.bytes;
            }
        }
        Ok(())
    }

    /// Whether no queued work can still use an alias.
    pub(super) fn may_unmap(&mut self, alias: &Mapping) -> bool {
        alias.last_use.is_none_or(|(stream, tick)| self.streams.has_finished(stream, tick))
    }

    /// Whether there is room for more aliases, after unmapping the oldest if there are too many.
    pub(super) fn make_room_for_aliases(&mut self) -> DeviceResult<bool> {
        let aliases_max = self.pages.pages.len() + SPARE_ALIASES;
        let aliases = |engine: &Self| engine.pages.mappings.len().saturating_sub(engine.pages.pages.len());
        if aliases(self) > aliases_max {
            self.unmap_aliases(aliases(self) - aliases_max * 7 / 8)?;
        }
        Ok(aliases(self) <= aliases_max + BUSY_ALIASES_MAX)
    }

    /// Unmaps up to `count` aliases whose work has finished, oldest first.
    pub fn unmap_aliases(&mut self, count: usize) -> DeviceResult<()> {
        let mappings = self.pages.mappings.iter().map(|(&address, &mapping)| (address, mapping));
        let mut aliases: Vec<_> =
            mappings.filter(|(address, mapping)| !self.pages.is_in_use(*address, mapping)).collect();
        aliases.retain(|(_, alias)| self.may_unmap(alias));
        aliases.sort_by_key(|(_, alias)| alias.last_use.map(|(_, tick)| tick));
        aliases.into_iter().take(count).try_for_each(|(address, _)| self.pages.unmap(address))
    }
}

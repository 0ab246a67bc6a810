//! Checks on how an allocator's blocks are used. The program under test announces each block's life.

use super::clock::Clock;
use super::memory_state::Buffer;
use super::{Machine, Span, Status, Store, code};

const ALIGNMENT_BYTES: u64 = 256;

impl<S: Store> Machine<S> {
    /// A buffer starts life with work on the stream. It must be mapped and share no physical byte with a
    /// live buffer, and the stream must be ordered after all earlier work on those bytes.
    pub fn acquire_buffer(&mut self, device: usize, address: u64, bytes: u64, handle: usize) -> Status {
        if bytes == 0 {
            return Ok(());
        }
        let stream = self.usable_stream(device, handle)?;
        let device = self.streams.all[stream].device;
        if !address.is_multiple_of(ALIGNMENT_BYTES) {
            self.violation(code::INVALID_VALUE, "buffer is not 256-byte aligned", address);
        }
        let physical = self.translate(device, address, bytes)?;
        let mut earlier = Clock::default();
        for span in &physical {
            if self.buffers.live_physical.overlaps(span.start, span.bytes) {
                self.violation(code::INVALID_VALUE, "two live buffers share physical memory", address);
            }
            self.buffers.live_physical.insert(span.start, span.bytes, ());
            self.buffers.retired_physical.cut(span.start, span.bytes, |work| earlier.merge(work));
        }
        if !self.streams.is_finished(&earlier, &self.streams.all[stream].ordered_after) {
            self.violation(code::INVALID_VALUE, "reused while another stream may still use it", address);
        }
        let mut work = Clock::default();
        work.advance(stream, self.streams.queue_work(stream));
        self.buffers.live.insert(address, bytes, Buffer { device, physical, work });
        Ok(())
    }

    /// Work that uses the buffer at `address` is queued on the stream.
    pub fn use_buffer(&mut self, device: usize, address: u64, handle: usize) -> Status {
        let stream = self.usable_stream(device, handle)?;
        let Some((bytes, buffer)) = self.buffers.live.get_mut(address) else { return Ok(()) };
        buffer.work.advance(stream, self.streams.queue_work(stream));
        let user = self.streams.all[stream].device;
        if user != buffer.device {
            self.translate(user, address, bytes)?;
        }
        Ok(())
    }

    /// The buffer is about to be freed. Its work may still be running.
    pub fn retire_buffer(&mut self, address: u64) {
        let buffers = &mut self.buffers;
        let Some((bytes, buffer)) = buffers.live.remove(address) else { return };
        for span in buffer.physical {
            buffers.live_physical.remove(span.start);
            buffers.retired_physical.insert(span.start, span.bytes, buffer.work.clone());
        }
        buffers.retired_virtual.cut(address, bytes, |_| {});
        buffers.retired_virtual.insert(address, bytes, buffer.work);
    }

    /// A kernel writes these bytes. The stream must be ordered after the work of the freed buffers among them.
    pub fn overwrite(&mut self, device: usize, address: u64, bytes: u64, handle: usize) -> Status {
        let stream = self.usable_stream(device, handle)?;
        let physical = self.translate(device, address, bytes)?;
        let order = &self.streams.all[stream].ordered_after;
        let retired = &self.buffers.retired_physical;
        let is_done = |span: &Span| {
            retired.overlapping(span.start, span.bytes).all(|work| self.streams.is_finished(work, order))
        };
        if !physical.iter().all(is_done) {
            self.violation(code::INVALID_VALUE, "overwritten while another stream may still use it", address);
        }
        Ok(())
    }

    /// These addresses are about to lose their memory.
    pub(super) fn check_unused(&mut self, address: u64, bytes: u64) {
        if self.buffers.live.overlaps(address, bytes) {
            self.violation(code::INVALID_VALUE, "memory taken from under a live buffer", address);
        }
        let mut last_work = Clock::default();
        self.buffers.retired_virtual.cut(address, bytes, |work| last_work.merge(work));
        if !self.streams.is_finished(&last_work, &Clock::default()) {
            self.violation(
                code::INVALID_VALUE,
                "unmapped while queued work may still use the address",
                address,
            );
        }
    }
}

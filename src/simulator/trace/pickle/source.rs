//! A read buffer that hands out short runs of bytes cheaply.

use std::io::{ErrorKind, Read};

use crate::simulator::trace::error::{ReadErrorKind, ReadResult};

/// The most that one call may take.
pub const RUN_BYTES_MAX: usize = 1 << 20;

pub struct Source<'a> {
    reader: &'a mut dyn Read,
    buffer: Vec<u8>,
    /// The unread bytes are `buffer[next..]`.
    next: usize,
}

impl<'a> Source<'a> {
    pub fn new(reader: &'a mut dyn Read) -> Self {
        Self { reader, buffer: Vec::new(), next: 0 }
    }

    #[inline(always)]
    pub fn take(&mut self, count: usize) -> ReadResult<&[u8]> {
        if self.next + count > self.buffer.len() {
            self.refill(count)?;
        }
        self.next += count;
        Ok(&self.buffer[self.next - count..self.next])
    }

    #[inline(always)]
    pub fn array<const N: usize>(&mut self) -> ReadResult<[u8; N]> {
        let mut array = [0; N];
        array.copy_from_slice(self.take(N)?);
        Ok(array)
    }

    #[inline(always)]
    pub fn byte(&mut self) -> ReadResult<u8> {
        self.array().map(u8::from_le_bytes)
    }

    #[inline(always)]
    pub fn word(&mut self) -> ReadResult<u32> {
        self.array().map(u32::from_le_bytes)
    }

    /// The bytes up to the next line end, cut short if there are many.
    pub fn line(&mut self) -> String {
        let bytes = std::iter::from_fn(|| self.byte().ok()).take_while(|&byte| byte != b'\n').take(200);
        String::from_utf8_lossy(&bytes.collect::<Vec<_>>()).into_owned()
    }

    #[cold]
    fn refill(&mut self, count: usize) -> ReadResult<()> {
        const CHUNK_BYTES: usize = 1 << 17;
        self.buffer.drain(..self.next);
        self.next = 0;
        match (&mut self.reader).take(count.max(CHUNK_BYTES) as u64).read_to_end(&mut self.buffer) {
            Err(error) if error.kind() != ErrorKind::UnexpectedEof => Err(error.into()),
            _ if self.buffer.len() < count => Err(ReadErrorKind::Truncated),
            _ => Ok(()),
        }
    }
}

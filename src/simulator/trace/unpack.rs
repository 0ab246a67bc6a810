//! Undoes gzip and text encodings, within limits.

use std::io::{self, Read, Take};

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;

use crate::support::units::{Bytes, GIB, MIB};

pub const GZIP_MAGIC: &[u8] = b"\x1f\x8b";

const UNPACKED_BYTES_MAX: u64 = 16 * GIB;
/// Snapshots shrink 10 to 100 times; gzip's own ceiling, which bombs reach, is about 1,000.
const EXPANSION_MAX: u64 = 500;
/// Any expansion is harmless below this size.
const EXPANSION_GRACE_BYTES: u64 = 16 * MIB;

pub type Stream<'a> = Box<dyn Read + 'a>;

/// Up to `bytes` from the start of a stream, and the whole stream again.
pub fn peek<'a>(mut source: impl Read + 'a, bytes: u64) -> io::Result<(Vec<u8>, Stream<'a>)> {
    let mut head = Vec::new();
    source.by_ref().take(bytes).read_to_end(&mut head)?;
    Ok((head.clone(), Box::new(io::Cursor::new(head).chain(source))))
}

/// The bytes of a file that may be gzipped.
pub fn unpacked<'a>(source: impl Read + 'a) -> io::Result<Stream<'a>> {
    let (head, whole) = peek(source, GZIP_MAGIC.len() as u64)?;
    Ok(if head == GZIP_MAGIC {
        Box::new(Gunzipped { source: MultiGzDecoder::new(whole.take(u64::MAX)), bytes: 0 })
    } else {
        whole
    })
}

/// Fails once a trace has passed the limit on its size. A log has none.
pub fn limited(source: Stream<'_>) -> impl Read {
    Limited(source.take(UNPACKED_BYTES_MAX + 1))
}

/// A text as UTF-8, without the zero bytes that rotation and concurrent writers leave in logs.
pub fn decoded(source: Stream<'_>) -> impl Read {
    WithoutZeros(DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(source))
}

struct Gunzipped<'a> {
    /// The `Take` counts the packed bytes.
    source: MultiGzDecoder<Take<Stream<'a>>>,
    bytes: u64,
}

impl Read for Gunzipped<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        self.bytes += count as u64;
        let packed_bytes = u64::MAX - self.source.get_ref().limit();
        if self.bytes > EXPANSION_GRACE_BYTES.max(packed_bytes * EXPANSION_MAX) {
            return Err(too_large(format!(
                "the file unpacks to more than {EXPANSION_MAX} times its size, like a compression bomb; if it is \
                 real, unpack it first"
            )));
        }
        Ok(count)
    }
}

struct Limited<'a>(Take<Stream<'a>>);

impl Read for Limited<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        if self.0.limit() == 0 {
            return Err(too_large(format!(
                "the file holds more than the limit of {}",
                Bytes(UNPACKED_BYTES_MAX)
            )));
        }
        Ok(count)
    }
}

fn too_large(cause: String) -> io::Error {
    io::Error::new(io::ErrorKind::FileTooLarge, cause)
}

struct WithoutZeros<R>(R);

impl<R: Read> Read for WithoutZeros<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let count = self.0.read(buffer)?;
            if !buffer[..count].contains(&0) {
                return Ok(count);
            }
            let mut kept = 0;
            for index in 0..count {
                buffer[kept] = buffer[index];
                kept += usize::from(buffer[index] != 0);
            }
            if kept > 0 {
                return Ok(kept);
            }
        }
    }
}

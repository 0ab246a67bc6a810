//! Opening a file and telling its format from its first bytes.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use flate2::read::MultiGzDecoder;

use super::error::{ReadError, ReadErrorKind, ReadResult};
use super::{Trace, pickle, snapshot, table};
use crate::support::units::{Bytes, GIB, MIB};

const UNPACKED_BYTES_MAX: u64 = 16 * GIB;
/// Snapshots shrink 10 to 100 times; gzip's own ceiling, which bombs reach, is about 1,000.
const EXPANSION_MAX: u64 = 500;
/// Any expansion is harmless below this size.
const EXPANSION_GRACE_BYTES: u64 = 16 * MIB;
const HEAD_BYTES: u64 = 512;

const GZIP_MAGIC: &[u8] = b"\x1f\x8b";

/// Files that people mistake for traces: the offset of a signature, the signature, and what to say.
const OTHER_FORMATS: &[(usize, &[u8], &str)] = &[
    (0, b"PK\x03\x04", "it is a zip archive, such as a model checkpoint from torch.save"),
    (2, b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19", "it is a model checkpoint from torch.save"),
    (4, b"\0\0\0\0{", "it is a safetensors model checkpoint"),
    (0, b"GGUF", "it is a GGUF model checkpoint"),
    (0, b"\x93NUMPY", "it is a NumPy array"),
    (0, GZIP_MAGIC, "it is gzipped twice; unpack it once"),
    (0, b"\x28\xb5\x2f\xfd", "it is compressed with zstd; unpack it first"),
    (0, b"\xfd7zXZ", "it is compressed with xz; unpack it first"),
    (4, b"1AY&SY", "it is compressed with bzip2; unpack it first"),
    (257, b"ustar", "it is a tar archive; unpack it first"),
    (0, b"version https://git-lfs", "it is a Git LFS pointer; fetch the real file with `git lfs pull`"),
];

impl Trace {
    /// Reads a snapshot or a CSV, gzipped or not. The format is told from the contents.
    pub fn open(path: &Path) -> Result<Self, ReadError> {
        let trace = File::open(path).map_err(ReadErrorKind::from).and_then(Self::read);
        trace.map_err(|kind| ReadError { path: path.to_owned(), kind })
    }

    /// Like [`open`](Self::open), from any source of bytes.
    pub fn read(mut source: impl Read) -> Result<Self, ReadErrorKind> {
        let head = read_head(&mut source)?;
        let packed_bytes = Cell::new(0);
        let mut packed = Counted { source: head.chain(source), bytes: &packed_bytes };
        let mut gunzipped;
        let unpacked: &mut dyn Read = if head.starts_with(GZIP_MAGIC) {
            gunzipped = MultiGzDecoder::new(packed);
            &mut gunzipped
        } else {
            &mut packed
        };
        read_unpacked(&mut Limited { source: unpacked, bytes: 0, packed_bytes: &packed_bytes })
    }
}

/// Whether a file that starts with these bytes is something other than text, and so for [`Trace::read`] to
/// read or to name. 512 bytes are enough to tell.
pub fn is_binary(head: &[u8]) -> bool {
    is_pickle(head) || other_format(head).is_some()
}

fn is_pickle(head: &[u8]) -> bool {
    head.first() == Some(&pickle::PROTOCOL_OPCODE)
}

fn other_format(head: &[u8]) -> Option<&'static str> {
    let has =
        |offset: usize, signature: &[u8]| head.get(offset..).is_some_and(|at| at.starts_with(signature));
    OTHER_FORMATS.iter().find(|(offset, signature, _)| has(*offset, signature)).map(|format| format.2)
}

fn read_head(source: &mut dyn Read) -> io::Result<Vec<u8>> {
    let mut head = Vec::new();
    source.take(HEAD_BYTES).read_to_end(&mut head)?;
    Ok(head)
}

fn read_unpacked(source: &mut dyn Read) -> ReadResult<Trace> {
    let head = read_head(source)?;
    let mut whole = head.chain(source);
    if head.is_empty() {
        Err(ReadErrorKind::Empty)
    } else if let Some(description) = other_format(&head) {
        Err(ReadErrorKind::NotATrace(description.to_owned()))
    } else if is_pickle(&head) {
        let document = pickle::read(&mut whole)?;
        // gzip's checksum comes last, and is only checked when it is reached.
        io::copy(&mut whole, &mut io::sink())?;
        snapshot::convert(&document)
    } else {
        table::read(&mut whole)
    }
}

struct Counted<'a, R> {
    source: R,
    bytes: &'a Cell<u64>,
}

impl<R: Read> Read for Counted<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        self.bytes.set(self.bytes.get() + count as u64);
        Ok(count)
    }
}

/// Fails once its source has given too much, in all or for the packed bytes consumed.
struct Limited<'a> {
    source: &'a mut dyn Read,
    bytes: u64,
    packed_bytes: &'a Cell<u64>,
}

impl Read for Limited<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        self.bytes += count as u64;
        let cause = if self.bytes > UNPACKED_BYTES_MAX {
            format!("the file holds more than the limit of {}", Bytes(UNPACKED_BYTES_MAX))
        } else if self.bytes > EXPANSION_GRACE_BYTES.max(self.packed_bytes.get() * EXPANSION_MAX) {
            format!(
                "the file unpacks to more than {EXPANSION_MAX} times its size, like a compression bomb; \
                 if it is a real trace, unpack it first"
            )
        } else {
            return Ok(count);
        };
        Err(io::Error::new(io::ErrorKind::FileTooLarge, cause))
    }
}

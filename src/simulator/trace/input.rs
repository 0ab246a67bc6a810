//! Opening a file and telling its format from its first bytes.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use super::error::{ReadError, ReadErrorKind, ReadResult};
use super::history::Trace;
use super::unpack::{GZIP_MAGIC, decoded, limited, peek, unpacked};
use super::{json, pickle, profile, snapshot, table, viewer};

const SIGNATURE_BYTES: u64 = 512;
/// How far into a text its header or its telling keys may be.
const TEXT_HEAD_BYTES: u64 = 1 << 16;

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

const TIMELINE: &str = "it is the profiler's memory timeline, which does not say which free belongs to which \
    allocation. Record a snapshot with torch.cuda.memory._record_memory_history() and _dump_snapshot(), or save the \
    same profile with export_chrome_trace()";

/// Pages that people mistake for traces, by a phrase near their top.
const OTHER_PAGES: [(&str, &str); 3] = [
    ("<title>GPU Memory Timeline", TIMELINE),
    (
        " alloc_data = ",
        "it is a plot from PyTorch 2.0's viewer, without the snapshot; give the pickle it was made from",
    ),
    ("<title>cudapool report", "it is a page from `cudapool report`; give the trace it was made from"),
];

/// What a file turned out to be.
pub enum Contents<'a> {
    /// A trace.
    Trace(Box<Trace>),
    /// Text of no known format, unpacked and as UTF-8, from its start.
    Text(Box<dyn Read + 'a>),
}

impl<'a> Contents<'a> {
    /// Reads a trace, or hands back any other text unread.
    pub fn read(source: impl Read + 'a) -> Result<Self, ReadErrorKind> {
        let (signature, whole) = peek(unpacked(source)?, SIGNATURE_BYTES)?;
        let has = |offset: usize, mark: &[u8]| signature.get(offset..).is_some_and(|at| at.starts_with(mark));
        if let Some((.., description)) = OTHER_FORMATS.iter().find(|(offset, mark, _)| has(*offset, mark)) {
            return Err(not_a_trace(description));
        }
        if has(0, &[pickle::PROTOCOL_OPCODE]) {
            return Self::of(whole, |bytes| snapshot::convert(&pickle::read(bytes)?));
        }

        let (head, text) = peek(decoded(whole), TEXT_HEAD_BYTES)?;
        let start = String::from_utf8_lossy(head.trim_ascii_start());
        let is_all_zeros = head.is_empty() && signature.contains(&0);
        if is_all_zeros || head.iter().filter(|&&byte| byte < b'\x07').count() > head.len() / 50 {
            Err(not_a_trace("it is neither text nor a pickle"))
        } else if start.is_empty() && head.len() < TEXT_HEAD_BYTES as usize {
            Err(ReadErrorKind::Empty)
        } else if let Some(reader) = structured_format(&start)? {
            Self::of(text, reader)
        } else if let Some(header) = table::find_header(&head) {
            Self::of(text, |text| table::read(header, text))
        } else if structured_format(below_comments(&start))?.is_some() {
            Err(not_a_trace("it has a comment or a Markdown fence above its data; remove that"))
        } else if let Some(column) = table::missing_column(&head) {
            let hint = if column == "size" { ", whose cells are bytes or carry their unit" } else { "" };
            Err(not_a_trace(&format!("it is a CSV with no column called `{column}`{hint}")))
        } else {
            Ok(Self::Text(text))
        }
    }

    fn of(
        source: Box<dyn Read + 'a>,
        read: impl FnOnce(&mut dyn Read) -> ReadResult<Trace>,
    ) -> ReadResult<Self> {
        let mut source = limited(source);
        let trace = read(&mut source)?;
        // gzip's checksum comes last, and is only checked when it is reached.
        io::copy(&mut source, &mut io::sink())?;
        Ok(Self::Trace(Box::new(trace)))
    }
}

impl Trace {
    /// Reads a snapshot, a profile or a CSV, gzipped or not. The format is told from the contents.
    pub fn open(path: &Path) -> Result<Self, ReadError> {
        let trace = File::open(path).map_err(ReadErrorKind::from).and_then(Self::read);
        trace.map_err(|kind| ReadError { path: path.to_owned(), kind })
    }

    /// Like [`open`](Self::open), from any source of bytes.
    pub fn read(source: impl Read) -> Result<Self, ReadErrorKind> {
        match Contents::read(source)? {
            Contents::Trace(trace) => Ok(*trace),
            Contents::Text(_) => Err(not_a_trace(
                "it is neither a PyTorch memory snapshot nor a CSV with the header `op,id,size,stream`, RMM's \
                 `Thread,Time,Action,Pointer,Size,Stream` or MiniMalloc's `id,lower,upper,size`, nor the \
                 profiler's Chrome trace",
            )),
        }
    }
}

type Reader = fn(&mut dyn Read) -> ReadResult<Trace>;

/// The reader of the JSON or HTML that a text starts as. Logs and notebooks start alike, so keys decide.
fn structured_format(start: &str) -> ReadResult<Option<Reader>> {
    const SNAPSHOT_KEYS: [&str; 5] =
        ["device_traces", "segment_type", "active_size", "allocator_settings", "external_annotations"];
    let has_key = |quote: char, key: &str| {
        let quoted = format!("{quote}{key}{quote}");
        start.match_indices(&quoted).any(|(at, _)| start[at + quoted.len()..].trim_start().starts_with(':'))
    };
    let has_snapshot_keys = |quote| {
        SNAPSHOT_KEYS.iter().any(|key| has_key(quote, key))
            || (has_key(quote, "total_size") && has_key(quote, "blocks"))
    };
    let opening: String = start.chars().filter(|c| !c.is_whitespace()).take(3).collect();
    let is_data = ["{\"", "[{\"", "{'", "[{'"].iter().any(|mark| opening.starts_with(mark));
    let is_numbers = opening.starts_with("[[")
        && start.chars().all(|c| c.is_whitespace() || "[],.-0123456789".contains(c));

    if start.starts_with('<') {
        if start.contains(viewer::MARK) {
            return Ok(Some(|page| snapshot::convert(&viewer::read(page)?)));
        }
        OTHER_PAGES
            .iter()
            .find(|page| start.contains(page.0))
            .map_or(Ok(None), |page| Err(not_a_trace(page.1)))
    } else if is_numbers {
        Err(not_a_trace(TIMELINE))
    } else if !is_data {
        Ok(None)
    } else if ["traceEvents", "deviceProperties", "ph"].iter().any(|key| has_key('"', key)) {
        Ok(Some(profile::read))
    } else if has_snapshot_keys('"') {
        Ok(Some(|text| snapshot::convert(&json::read(text)?)))
    } else if has_snapshot_keys('\'') {
        Err(not_a_trace("it is a snapshot as Python prints it; save it with pickle.dump() or json.dump()"))
    } else {
        Ok(None)
    }
}

fn below_comments(mut text: &str) -> &str {
    while ["```", "//", "#"].iter().any(|mark| text.starts_with(mark)) {
        text = text.split_once('\n').map_or("", |(_, rest)| rest.trim_start());
    }
    text
}

fn not_a_trace(description: &str) -> ReadErrorKind {
    ReadErrorKind::NotATrace(description.to_owned())
}

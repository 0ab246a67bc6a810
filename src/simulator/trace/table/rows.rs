//! The rows of a CSV, wherever its header is and whatever separates its cells.

use std::borrow::Cow;
use std::io::{self, Read};

use csv::{ByteRecord, ReaderBuilder};

use crate::allocators::interface::REQUEST_BYTES_MAX;
use crate::simulator::trace::error::{ReadErrorKind, ReadResult, quoted};
use crate::support::units::parse_bytes;

/// How far into the file the header may be, and the longest row.
const HEAD_BYTES: u64 = 1 << 16;
const SEPARATORS: &[u8] = b",;\t|";

/// The spellings of one column's name, the usual one first.
pub type Column = &'static [&'static str];

/// Where each of a format's columns is, if the file has it.
pub struct Header {
    pub format: usize,
    names: Vec<String>,
    separator: u8,
    /// Where the header's line starts.
    offset: usize,
}

impl Header {
    /// Finds the first line that has all the columns of one of the formats.
    fn find(head: &[u8], formats: &[&[Column]]) -> Option<Self> {
        let mut offset = 0;
        for line in head.split_inclusive(|byte| b"\r\n".contains(byte)) {
            for &separator in SEPARATORS {
                let names: Vec<String> = line.split(|&byte| byte == separator).map(column_name).collect();
                let has = |column: &Column| names.iter().any(|name| column.contains(&name.as_str()));
                if let Some(format) = formats.iter().position(|columns| columns.iter().all(has)) {
                    return Some(Self { format, names, separator, offset });
                }
            }
            offset += line.len();
        }
        None
    }

    fn is_repeated_in(&self, row: &Row) -> bool {
        !row.0.as_slice().iter().any(u8::is_ascii_digit)
            && row.0.iter().zip(&self.names).all(|(cell, name)| column_name(cell) == *name)
    }

    pub fn position(&self, column: Column) -> Option<usize> {
        self.names.iter().position(|name| column.contains(&name.as_str()))
    }
}

/// Keeps the letters, which drops quotes, spaces and a byte-order mark.
fn column_name(cell: &[u8]) -> String {
    cell.iter()
        .filter(|byte| byte.is_ascii_alphabetic())
        .map(|byte| byte.to_ascii_lowercase() as char)
        .collect()
}

/// A CSV whose header has been found.
pub struct Table<'a> {
    pub header: Header,
    head: Vec<u8>,
    rest: &'a mut dyn Read,
}

impl<'a> Table<'a> {
    /// `None` if no line near the top is the header of one of `formats`.
    pub fn open(rest: &'a mut dyn Read, formats: &[&[Column]]) -> ReadResult<Option<Self>> {
        let mut head = Vec::new();
        rest.take(HEAD_BYTES).read_to_end(&mut head)?;
        if head.starts_with(b"\xff\xfe") || head.starts_with(b"\xfe\xff") {
            return Err(ReadErrorKind::NotATrace("it is UTF-16 text; save it as UTF-8".to_owned()));
        }
        Ok(Header::find(&head, formats).map(|header| Self { header, head, rest }))
    }

    /// Visits the rows below the header, except blank ones, `#` comments and repeats of the header.
    pub fn for_each_row(self, mut visit: impl FnMut(&Row) -> ReadResult<()>) -> ReadResult<()> {
        let (title, body) = self.head.split_at(self.header.offset);
        let title_lines = title.iter().filter(|&&byte| byte == b'\n').count() as u64;
        // An id such as `#1` is no comment.
        let starts_with_id = self.header.position(super::ID) == Some(0);
        let mut reader = (ReaderBuilder::new().delimiter(self.header.separator))
            .has_headers(false)
            .flexible(true)
            .comment((!starts_with_id).then_some(b'#'))
            .from_reader(ShortLines { source: body.chain(self.rest), line_bytes: 0 });
        let (mut row, mut has_rows) = (Row(ByteRecord::new()), false);
        while reader.read_byte_record(&mut row.0).map_err(io_cause)? {
            if row.0.as_slice().trim_ascii().is_empty() || self.header.is_repeated_in(&row) {
                continue;
            }
            has_rows = true;
            let line = title_lines + row.0.position().map_or(0, csv::Position::line);
            (row.check_shape(&self.header).and_then(|()| visit(&row)))
                .map_err(|error| error.at(format_args!("line {line}")))?;
        }
        if has_rows {
            Ok(())
        } else {
            Err(ReadErrorKind::Malformed("the CSV is empty below its header".to_owned()))
        }
    }
}

fn io_cause(error: csv::Error) -> ReadErrorKind {
    match error.into_kind() {
        csv::ErrorKind::Io(error) => error.into(),
        other => ReadErrorKind::Malformed(format!("{other:?}")),
    }
}

/// Fails on a line that would otherwise be gathered in memory without end.
struct ShortLines<R> {
    source: R,
    line_bytes: u64,
}

impl<R: Read> Read for ShortLines<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        let since_line_end = buffer[..count].iter().rev().position(|byte| b"\r\n".contains(byte));
        self.line_bytes = since_line_end.map_or(self.line_bytes + count as u64, |bytes| bytes as u64);
        if self.line_bytes > HEAD_BYTES {
            let cause = format!("a line is longer than the limit of {HEAD_BYTES} bytes");
            return Err(io::Error::new(io::ErrorKind::FileTooLarge, cause));
        }
        Ok(count)
    }
}

pub struct Row(ByteRecord);

impl Row {
    /// Both faults would otherwise change the trace without a word.
    fn check_shape(&self, header: &Header) -> ReadResult<()> {
        let cause = if self.0.iter().skip(header.names.len()).any(|cell| !cell.trim_ascii().is_empty()) {
            "it has more cells than the header"
        } else if self.0.as_slice().contains(&b'\n') {
            "a quote is not closed on this line"
        } else {
            return Ok(());
        };
        Err(ReadErrorKind::Malformed(cause.to_owned()))
    }

    /// Empty if the file or the row lacks the column.
    pub fn text(&self, position: Option<usize>) -> Cow<'_, str> {
        let cell = position.and_then(|position| self.0.get(position)).unwrap_or_default().trim_ascii();
        // A quote after a space is not a quote to the CSV reader.
        String::from_utf8_lossy(
            cell.strip_prefix(b"\"").and_then(|cell| cell.strip_suffix(b"\"")).unwrap_or(cell),
        )
    }

    pub fn size(&self, position: Option<usize>) -> ReadResult<u64> {
        let read = |text: &str| parse_bytes(&ungrouped(text)?, 1).ok();
        match self.parse(position, "a size such as 1048576 or 1.5GiB, or it overflows", read)? {
            bytes @ ..=REQUEST_BYTES_MAX => Ok(bytes),
            bytes => {
                Err(ReadErrorKind::TooLarge(format!("the size {bytes} overflows the limit of 2^60 bytes")))
            }
        }
    }

    pub fn integer(&self, position: Option<usize>) -> ReadResult<i64> {
        self.parse(position, "a whole number", |text| {
            let text = ungrouped(text)?;
            let with_exponent =
                || text.parse().ok().filter(|number: &f64| number.fract() == 0.0 && number.abs() < 1e15);
            text.parse().ok().or_else(|| with_exponent().map(|number| number as i64))
        })
    }

    pub fn parse<T>(
        &self,
        position: Option<usize>,
        what: &str,
        read: impl Fn(&str) -> Option<T>,
    ) -> ReadResult<T> {
        let text = self.text(position);
        read(&text).ok_or_else(|| {
            ReadErrorKind::Malformed(format!(
                "{} is not {what}",
                if text.is_empty() { "an empty cell".to_owned() } else { quoted(&text) }
            ))
        })
    }
}

/// Undoes a spreadsheet's formatting of a whole number: `1,048,576`, `1.048.576` or `512.00`. `None` for a
/// fraction, which counts nothing. Anything with a unit or an exponent is left as it is.
fn ungrouped(text: &str) -> Option<Cow<'_, str>> {
    const MARKS: [char; 6] = [',', '.', ' ', '\'', '\u{a0}', '\u{202f}'];
    if !text.contains(MARKS) || text.contains(char::is_alphabetic) {
        return Some(text.into());
    }
    let whole = match text.rsplit_once([',', '.']) {
        Some((whole, "0" | "00")) => whole,
        _ => text,
    };
    let mut groups = whole.split(MARKS);
    let first = groups.next()?;
    groups.all(|group| first.len() <= 3 && group.len() == 3).then(|| whole.replace(MARKS, "").into())
}

//! The rows of a CSV, wherever its header is and whatever separates its cells.

use std::borrow::Cow;
use std::io::{self, Read};

use csv::{ByteRecord, ReaderBuilder};

use crate::allocators::interface::REQUEST_BYTES_MAX;
use crate::simulator::trace::error::{ReadErrorKind, ReadResult, quoted};
use crate::support::units::{parse_bytes, unit_bytes};

const LINE_BYTES_MAX: u64 = 1 << 16;
const SEPARATORS: &[u8] = b",;\t|";

/// The spellings of one column's name, the usual one first.
pub type Column = &'static [&'static str];

pub const ID: Column = &["id", "buffer", "bufferid"];

/// Where each of a format's columns is, if the file has it.
pub struct Header {
    pub format: usize,
    names: Vec<String>,
    separator: u8,
    /// Where the header's line starts.
    offset: usize,
    title_lines: u64,
}

impl Header {
    /// Finds the first line that has all the columns of one of the formats.
    pub fn find(head: &[u8], formats: &[&[Column]]) -> Option<Self> {
        let mut offset = 0;
        for line in head.split_inclusive(|byte| b"\r\n".contains(byte)) {
            for &separator in SEPARATORS {
                // A traceback quotes lines such as `clip(x, lower, upper, size)`.
                let count = |cell: &[u8], mark: u8| cell.iter().filter(|&&byte| byte == mark).count();
                let is_code = |cell| count(cell, b'(') != count(cell, b')') || cell.contains(&b'=');
                if line.split(|&byte| byte == separator).any(is_code) {
                    continue;
                }
                let names: Vec<String> = line.split(|&byte| byte == separator).map(column_name).collect();
                let has = |column: &Column| names.iter().any(|name| column.contains(&name.as_str()));
                if let Some(format) = formats.iter().position(|columns| columns.iter().all(has)) {
                    let title_lines = head[..offset].iter().filter(|&&byte| byte == b'\n').count() as u64;
                    return Some(Self { format, names, separator, offset, title_lines });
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
    /// All of it, from the first byte.
    pub text: &'a mut dyn Read,
}

impl Table<'_> {
    /// Visits the rows below the header, except blank ones, `#` comments, a Markdown fence and repeats of the header.
    pub fn for_each_row(self, mut visit: impl FnMut(&Row) -> ReadResult<()>) -> ReadResult<()> {
        io::copy(&mut self.text.take(self.header.offset as u64), &mut io::sink())?;
        // An id such as `#1` is no comment.
        let starts_with_id = self.header.position(ID) == Some(0);
        let mut reader = (ReaderBuilder::new().delimiter(self.header.separator))
            .has_headers(false)
            .flexible(true)
            .comment((!starts_with_id).then_some(b'#'))
            .from_reader(ShortLines { source: self.text, line_bytes: 0 });
        let (mut row, mut has_rows) = (Row(ByteRecord::new(), self.header.separator), false);
        while reader.read_byte_record(&mut row.0).map_err(io_cause)? {
            let text = row.0.as_slice().trim_ascii();
            if text.is_empty() || text == b"```" || self.header.is_repeated_in(&row) {
                continue;
            }
            has_rows = true;
            let line = self.header.title_lines + row.0.position().map_or(0, csv::Position::line);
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
        if self.line_bytes > LINE_BYTES_MAX {
            let cause = format!("a line is longer than the limit of {LINE_BYTES_MAX} bytes");
            return Err(io::Error::new(io::ErrorKind::FileTooLarge, cause));
        }
        Ok(count)
    }
}

/// The cells, and what separates them.
pub struct Row(ByteRecord, u8);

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
        self.refuse_ambiguous(position)?;
        let read = |text: &str| parse_bytes(&ungrouped(text)?, 1).ok();
        match self.parse(position, "a size such as 1048576 or 1.5GiB, or it overflows", read)? {
            bytes @ ..=REQUEST_BYTES_MAX => Ok(bytes),
            bytes => {
                Err(ReadErrorKind::TooLarge(format!("the size {bytes} overflows the limit of 2^60 bytes")))
            }
        }
    }

    pub fn integer(&self, position: Option<usize>) -> ReadResult<i64> {
        self.refuse_ambiguous(position)?;
        self.parse(position, "a whole number", |text| {
            let text = ungrouped(text)?;
            let with_exponent =
                || text.parse().ok().filter(|number: &f64| number.fract() == 0.0 && number.abs() < 1e15);
            text.parse().ok().or_else(|| with_exponent().map(|number| number as i64))
        })
    }

    /// One mark before three digits may group thousands or start a fraction. Where commas separate the cells, a
    /// comma is no decimal mark, and a point before a unit is one.
    fn refuse_ambiguous(&self, position: Option<usize>) -> ReadResult<()> {
        let text = self.text(position);
        let (number, unit) = text.split_at(text.trim_end_matches(char::is_alphabetic).len());
        let Some((whole, rest)) = number.trim_end().split_once(['.', ',']) else { return Ok(()) };
        let could_be_either = (1..=3).contains(&whole.len())
            && !whole.starts_with('0')
            && rest.len() == 3
            && whole.bytes().chain(rest.bytes()).all(|byte| byte.is_ascii_digit());
        let counts_bytes = unit.is_empty() || unit_bytes(unit) == Some(1);
        if !could_be_either || (self.1 != b';' && (number.contains(',') || !counts_bytes)) {
            return Ok(());
        }
        Err(ReadErrorKind::Malformed(format!(
            "{} is ambiguous: the mark may group thousands or start a fraction. Write `{whole}{rest}{unit}` for the \
             one; for the other, add a zero and name the unit, as in `{whole}.{rest}0{}`",
            quoted(&text),
            if counts_bytes { "MiB" } else { unit },
        )))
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
    groups
        .all(|group| first.len() <= 3 && !first.starts_with('0') && group.len() == 3)
        .then(|| whole.replace(MARKS, "").into())
}

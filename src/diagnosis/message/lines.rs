//! Cuts a log into lines, and undoes what terminals and loggers did to them.

use std::io::{self, BufRead, Read};

use super::squashed::{Squashed, leading_number};

/// Longer lines are read in pieces.
const LINE_BYTES_MAX: u64 = 1 << 20;
pub(super) const PREFIX_CHARS_MAX: usize = 200;

/// A line that is not blank.
pub(super) struct Line {
    /// Counted from 1.
    pub number: usize,
    /// The log's latest time stamp so far, in microseconds since some day. It only orders lines.
    pub time_us: Option<u64>,
    pub plain: String,
    pub squashed: Squashed,
}

/// Visits each line, and tells whether any held a Windows path.
pub(super) fn for_each_line(mut log: impl BufRead, mut visit: impl FnMut(Line)) -> io::Result<bool> {
    let (mut bytes, mut number, mut time_us, mut is_windows) = (Vec::new(), 1, None, false);
    while log.by_ref().take(LINE_BYTES_MAX).read_until(b'\n', &mut bytes)? > 0 {
        let raw = String::from_utf8_lossy(&bytes);
        is_windows = is_windows || has_windows_path(&raw);
        for line in plain(&raw).split(['\n', '\r']).filter(|line| !line.trim().is_empty()) {
            time_us = time_stamp_us(line.as_bytes()).or(time_us);
            visit(Line { number, time_us, plain: line.to_owned(), squashed: Squashed::of(line) });
        }
        number += usize::from(bytes.ends_with(b"\n"));
        bytes.clear();
    }
    Ok(is_windows)
}

/// A drive's letter and a folder, told from an escape such as the one in `A:\n`.
fn has_windows_path(line: &str) -> bool {
    line.contains("\\site-packages")
        || line.match_indices(":\\").any(|(at, _)| {
            let mut before = line[..at].chars().rev();
            let is_drive = before.next().is_some_and(|c| c.is_ascii_alphabetic())
                && before.next().is_none_or(|c| " \"'(".contains(c));
            let folder = line[at + 1..].trim_start_matches('\\');
            is_drive && folder.starts_with(|c: char| c.is_ascii_alphabetic() && !"nrtux".contains(c))
        })
}

/// Reads a time of day that follows a month and a day, as in `2025-01-10 10:00:00,5` or `W0110 10:00:00.5`.
fn time_stamp_us(line: &[u8]) -> Option<u64> {
    let start = &line[..line.len().min(PREFIX_CHARS_MAX / 2)];
    let is_clock = |text: &[u8]| {
        text.iter().zip(b"00:00:00").all(|(c, form)| c == form || (*form == b'0' && c.is_ascii_digit()))
    };
    let (before, clock) = start.split_at(start.windows(8).position(is_clock)?);
    let value = |digits: &[u8]| digits.iter().fold(0, |sum, digit| sum * 10 + u64::from(digit - b'0'));
    let date = before.strip_suffix(b" ").or(before.strip_suffix(b"T"))?;
    let mut day: Vec<u8> = date
        .iter()
        .rev()
        .filter(|c| !b"-/".contains(c))
        .take_while(|c| c.is_ascii_digit())
        .take(4)
        .copied()
        .collect();
    day.reverse();
    let fraction = clock[8..].strip_prefix(b".").or(clock[8..].strip_prefix(b",")).unwrap_or_default();
    let fraction: Vec<u8> =
        fraction.iter().take_while(|c| c.is_ascii_digit()).chain(b"000000").take(6).copied().collect();
    let seconds = clock[..8].chunks(3).fold(0, |sum, part| sum * 60 + value(&part[..2]));
    (day.len() >= 3).then(|| (value(&day) * 86_400 + seconds) * 1_000_000 + value(&fraction))
}

/// Which process wrote a line, as far as its prefix tells.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Writer {
    pub rank: Option<u32>,
    pid: Option<u32>,
}

impl Writer {
    pub fn of(line: &str) -> Self {
        let start = line.chars().take(PREFIX_CHARS_MAX).collect::<String>().to_ascii_lowercase();
        let number_after = |mark: &&str| leading_number(start.split_once(mark)?.1.trim_start());
        // Slurm's and MPI's launchers put the bare rank first, as in `3: ` or `[3] `.
        let bare = start.trim_start_matches([' ', '[']);
        let after_digits = bare.trim_start_matches(|c: char| c.is_ascii_digit());
        let bare_rank =
            leading_number(bare).filter(|_| after_digits.starts_with(": ") || after_digits.starts_with("] "));
        Self {
            rank: ["[rank", "rank=", "[default", "[1,"].iter().find_map(number_after).or(bare_rank),
            pid: number_after(&"pid="),
        }
    }
}

/// Drops the start that `line` shares with `model`. Numbers match any number, as time stamps differ.
pub(super) fn without_prefix<'a>(line: &'a str, model: &str) -> &'a str {
    let is_digit = |c: char| c.is_ascii_digit();
    let (mut rest, mut model) = (line.trim_start(), model.trim_start());
    let mut after_prefix = line;
    while let (Some(own), Some(other)) = (rest.chars().next(), model.chars().next()) {
        if is_digit(own) && is_digit(other) {
            (rest, model) = (rest.trim_start_matches(is_digit), model.trim_start_matches(is_digit));
        } else if own == other {
            (rest, model) = (&rest[own.len_utf8()..], &model[other.len_utf8()..]);
            if own.is_whitespace() || "]):|>".contains(own) {
                (rest, model) = (rest.trim_start(), model.trim_start());
                after_prefix = rest;
            }
        } else {
            break;
        }
    }
    after_prefix
}

/// Resolves the escapes of JSON and of Python's `repr`, and drops colour codes.
fn plain(line: &str) -> String {
    const COLOUR_STARTS: [&str; 7] = ["\x1b[", "\\u001b[", "\\u001B[", "\\x1b[", "\\033[", "^[[", "␛["];
    const ESCAPES: [(&str, char); 6] =
        [("\\n", '\n'), ("\\r", '\n'), ("\\t", ' '), ("\\u00a0", ' '), ("&nbsp;", ' '), ("&gt;", '>')];
    let mut text = String::with_capacity(line.len());
    let mut rest = line;
    while let Some(start) = rest.find(['\x1b', '\\', '^', '␛', '&', '[']) {
        text.push_str(&rest[..start]);
        rest = &rest[start..];
        let after_codes = |codes| str::trim_start_matches(codes, |c: char| c.is_ascii_digit() || c == ';');
        if let Some(codes) = COLOUR_STARTS.iter().find_map(|start| rest.strip_prefix(start)) {
            rest = after_codes(codes);
            rest = rest.strip_prefix(|c: char| c.is_ascii_alphabetic()).unwrap_or(rest);
        } else if let Some(after) =
            rest.strip_prefix('[').and_then(|codes| after_codes(codes).strip_prefix('m'))
        {
            // Pasting loses the escape character and leaves `[31m`.
            rest = after;
        } else if let Some((escape, meant)) = ESCAPES.iter().find(|(escape, _)| rest.starts_with(escape)) {
            text.push(*meant);
            rest = &rest[escape.len()..];
        } else {
            let mut chars = rest.chars();
            text.extend(chars.next());
            rest = chars.as_str();
        }
    }
    text + rest
}

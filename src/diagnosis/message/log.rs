//! Finds the passages about memory in a log, and undoes what terminals and loggers did to them.
//!
//! A passage is kept *squashed*: lower-case letters, digits and points, with no spaces. A phrase then reads the
//! same wherever a line was wrapped, even inside a word, and whatever quotes or boxes surround it.

use std::io::{self, BufRead, Read};

/// Longer lines are read in pieces.
const LINE_BYTES_MAX: u64 = 1 << 20;
/// How many lines of one writer a message may be spread over.
const PASSAGE_LINES_MAX: usize = 40;
/// More writers than this do not wrap their messages into each other; the oldest passage is closed.
const OPEN_PASSAGES_MAX: usize = 256;
const PREFIX_CHARS_MAX: usize = 200;

/// A line with this phrase starts a new passage.
const HEADING: &str = "outofmemory";
/// A line with one of these starts a passage unless it continues one.
const OPENINGS: [&str; 7] = [
    "triedto",
    "oallocate",
    "totalcapac",
    "allocationondevice",
    "currentlyallocated",
    "statusallocfailed",
    "errormemoryallocation",
];

/// Which process wrote a line, as far as its prefix tells.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Writer {
    pub rank: Option<u32>,
    pid: Option<u32>,
}

impl Writer {
    fn of(line: &str) -> Self {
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

pub(super) fn leading_number(text: &str) -> Option<u32> {
    text.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}

/// Consecutive lines of one writer, starting at one that speaks of a failed allocation.
pub(super) struct Passage {
    pub writer: Writer,
    /// Counted from 1.
    pub line_number: usize,
    pub text: Squashed,
    first_line: String,
    lines: usize,
}

/// Calls `found` with each passage, not necessarily in the log's order.
pub(super) fn passages(mut log: impl BufRead, mut found: impl FnMut(Passage)) -> io::Result<()> {
    let mut open: Vec<Passage> = Vec::new();
    let mut bytes = Vec::new();
    let mut line_number = 1;
    while log.by_ref().take(LINE_BYTES_MAX).read_until(b'\n', &mut bytes)? > 0 {
        for line in
            plain(&String::from_utf8_lossy(&bytes)).split(['\n', '\r']).filter(|line| !line.trim().is_empty())
        {
            add_line(line, line_number, &mut open, &mut found);
        }
        line_number += usize::from(bytes.ends_with(b"\n"));
        bytes.clear();
    }
    open.into_iter().for_each(found);
    Ok(())
}

fn add_line(line: &str, line_number: usize, open: &mut Vec<Passage>, found: &mut impl FnMut(Passage)) {
    let text = Squashed::of(line);
    let is_heading = text.0.contains(HEADING);
    let opens = is_heading || OPENINGS.iter().any(|phrase| text.0.contains(phrase));
    if !opens && open.is_empty() {
        return;
    }
    let writer = Writer::of(line);
    let mut own = open.iter().position(|passage| passage.writer == writer);
    if own.is_none() && writer == Writer::default() && !is_heading {
        // A terminal wraps a line without repeating its prefix.
        own = open.len().checked_sub(1);
    }
    if let Some(index) = own {
        let mut passage = open.remove(index);
        // cudaMallocAsync says "(out of memory)" in the middle of its message.
        let ends = is_heading && !passage.text.0.ends_with("allowedmemory.");
        if !ends {
            passage.text.push_line(without_prefix(line, &passage.first_line));
            passage.lines += 1;
        }
        if ends || passage.lines >= PASSAGE_LINES_MAX {
            found(passage)
        } else {
            open.push(passage)
        }
        if !ends {
            return;
        }
    }
    if opens {
        if open.len() == OPEN_PASSAGES_MAX {
            found(open.remove(0));
        }
        let first_line = line.chars().take(PREFIX_CHARS_MAX).collect();
        open.push(Passage { writer, line_number, text, first_line, lines: 1 });
    }
}

/// Drops the start that `line` shares with `model`. Numbers match any number, as time stamps differ.
fn without_prefix<'a>(line: &'a str, model: &str) -> &'a str {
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

/// Text without spaces or marks. Between two digits, a comma stays and any other separator becomes `;`.
#[derive(Default)]
pub(super) struct Squashed(pub String, Gap);

/// What has been dropped since the last character that was kept.
#[derive(Clone, Copy, Default, PartialEq)]
enum Gap {
    #[default]
    None,
    Comma,
    Separator,
}

impl Squashed {
    fn of(line: &str) -> Self {
        let mut text = Self(String::with_capacity(line.len()), Gap::None);
        text.push_line(line);
        text
    }

    fn push_line(&mut self, line: &str) {
        let Self(text, gap) = self;
        for c in line.trim_matches(|c: char| c.is_whitespace() || "│|\"".contains(c)).chars() {
            if !c.is_ascii_alphanumeric() && c != '.' {
                *gap = if c == ',' && *gap == Gap::None { Gap::Comma } else { Gap::Separator };
                continue;
            }
            if *gap != Gap::None && c.is_ascii_digit() && text.ends_with(|c: char| c.is_ascii_digit()) {
                text.push(if *gap == Gap::Comma { ',' } else { ';' });
            }
            text.push(c.to_ascii_lowercase());
            *gap = Gap::None;
        }
    }
}

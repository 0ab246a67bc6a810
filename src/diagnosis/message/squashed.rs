//! Text reduced to lower-case letters, digits and points. A phrase then reads the same wherever a line was wrapped,
//! even inside a word, and whatever quotes or boxes surround it.

use crate::support::units::parse_bytes;

/// Text without spaces or marks. Between two digits, a comma stays and any other separator becomes `;`.
#[derive(Clone, Default)]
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
    pub fn of(line: &str) -> Self {
        let mut text = Self(String::with_capacity(line.len()), Gap::None);
        text.push_line(line);
        text
    }

    pub fn keeps(c: char) -> bool {
        c.is_ascii_alphanumeric() || c == '.'
    }

    pub fn push_line(&mut self, line: &str) {
        let Self(text, gap) = self;
        for c in line.trim_matches(|c: char| c.is_whitespace() || "│|\"".contains(c)).chars() {
            if !Self::keeps(c) {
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

pub(super) fn leading_number(text: &str) -> Option<u32> {
    text.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}

/// Splits a text after the digits, points and commas that it starts with.
pub(super) fn split_number(text: &str) -> (&str, &str) {
    let end = text.find(|c: char| !c.is_ascii_digit() && c != '.' && c != ',').unwrap_or(text.len());
    text.split_at(text[..end].trim_end_matches(['.', ',']).len())
}

/// The unit of size that a text starts with.
pub(super) fn leading_unit(text: &str) -> Option<&'static str> {
    const UNITS: [&str; 10] = ["bytes", "byte", "kib", "mib", "gib", "tib", "kb", "mb", "gb", "tb"];
    UNITS.into_iter().find(|unit| text.starts_with(unit))
}

/// The bytes in a number of units, capped so that sums cannot overflow.
pub(super) fn size(number: &str, unit: &str) -> Option<u64> {
    // A lone comma before two digits is a translator's decimal point; any other groups thousands.
    let is_decimal_comma =
        !number.contains('.') && number.rsplit(',').next().is_some_and(|end| end.len() < 3);
    let number = number.replace(',', if is_decimal_comma { "." } else { "" });
    number.parse::<f64>().ok()?;
    Some(parse_bytes(&format!("{number}{unit}"), 1).unwrap_or(u64::MAX).min(1 << 60))
}

//! Byte counts for people.

use std::fmt;
use std::str::FromStr;

/// 2^10 bytes.
pub const KIB: u64 = 1 << 10;
/// 2^20 bytes.
pub const MIB: u64 = 1 << 20;
/// 2^30 bytes.
pub const GIB: u64 = 1 << 30;

/// What is held beyond live memory, as a share of live memory.
#[cfg(feature = "simulator")]
pub fn waste(live_bytes: u64, held_bytes: u64) -> f64 {
    held_bytes.saturating_sub(live_bytes) as f64 / live_bytes.max(1) as f64
}

/// Displays a byte count in binary units with two decimals, as PyTorch's messages do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bytes(pub u64);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [(GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")];
        match units.into_iter().find(|&(unit_bytes, _)| self.0 >= unit_bytes) {
            Some((unit_bytes, name)) => f.pad(&format!("{:.2} {name}", self.0 as f64 / unit_bytes as f64)),
            None => f.pad(&format!("{} bytes", self.0)),
        }
    }
}

/// Reads `24GiB`, `1.5 g`, `512MB` or a plain number of bytes.
impl FromStr for Bytes {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        parse_bytes(text, 1).map(Self)
    }
}

/// The bytes in a unit, in any letter case. Every unit is binary, as on a GPU's label: a 24 GB card has 24 GiB.
pub fn unit_bytes(name: &str) -> Option<u64> {
    Some(match name.to_ascii_lowercase().as_str() {
        "b" | "byte" | "bytes" => 1,
        "k" | "kb" | "ki" | "kib" => KIB,
        "m" | "mb" | "mi" | "mib" => MIB,
        "g" | "gb" | "gi" | "gib" => GIB,
        "t" | "tb" | "ti" | "tib" => GIB * KIB,
        _ => return None,
    })
}

/// Reads a size. A number without a unit counts in `bare_unit_bytes`, and a fraction of a byte is dropped.
pub fn parse_bytes(text: &str, bare_unit_bytes: u64) -> Result<u64, String> {
    let text = text.trim();
    let not_a_size = || format!("`{text}` is not a size such as 512MiB or 24GiB");
    let (number, unit) = text.split_at(text.trim_end_matches(char::is_alphabetic).len());
    let unit_bytes =
        if unit.is_empty() { bare_unit_bytes } else { unit_bytes(unit).ok_or_else(not_a_size)? };
    let number = number.trim_end().replace('_', "");
    // Whole numbers stay out of floating point, which would round those above 2^53.
    let bytes = match (number.parse::<u64>(), number.parse::<f64>()) {
        (Ok(count), _) => u128::from(count) * u128::from(unit_bytes),
        (_, Ok(count)) if count >= 0.0 => (count * unit_bytes as f64) as u128,
        (_, Ok(count)) if count < 0.0 => return Err(format!("`{text}` is negative")),
        _ => return Err(not_a_size()),
    };
    u64::try_from(bytes).map_err(|_| format!("`{text}` is too large"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for (text, bytes) in [
            ("24GiB", 24 * GIB),
            (" 24 gb ", 24 * GIB),
            ("1.5G", 1536 * MIB),
            ("512Mi", 512 * MIB),
            ("1e3", 1000),
            ("1_024 bytes", KIB),
            ("18446744073709551615", u64::MAX),
        ] {
            assert_eq!(text.parse(), Ok(Bytes(bytes)), "{text}");
        }
    }

    #[test]
    fn anything_else_is_refused_with_its_cause() {
        for (text, cause) in [
            ("", "not a size"),
            ("GiB", "not a size"),
            ("1,5GiB", "not a size"),
            ("24 gigs", "not a size"),
            ("nan b", "not a size"),
            ("-1", "negative"),
            ("18446744073709551616", "too large"),
            ("99999999999TiB", "too large"),
        ] {
            assert!(text.parse::<Bytes>().unwrap_err().contains(cause), "{text}");
        }
    }
}

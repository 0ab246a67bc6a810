//! What can be changed in a scenario.

use std::fmt;

/// The sizes of a scenario's transformer and of its work. `Display` gives the `key=value` pairs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Parameters {
    pub(super) seed: u64,
    /// Training steps, generated tokens, requests or experiments.
    pub(super) steps: u64,
    pub(super) batch: u64,
    /// The tokens in a text, or the most that there can be.
    pub(super) length: u64,
    pub(super) layers: u64,
    pub(super) width: u64,
    pub(super) experts: u64,
    pub(super) streams: u64,
}

impl Parameters {
    /// Each with its name and its largest value. Those keep every size far below 2^60.
    fn fields(&mut self) -> [(&'static str, &mut u64, u64); 8] {
        [
            ("steps", &mut self.steps, 1 << 16),
            ("batch", &mut self.batch, 1 << 12),
            ("length", &mut self.length, 1 << 20),
            ("layers", &mut self.layers, 1 << 10),
            ("width", &mut self.width, 1 << 16),
            ("experts", &mut self.experts, 1 << 8),
            ("streams", &mut self.streams, 1 << 6),
            ("seed", &mut self.seed, u64::MAX),
        ]
    }

    pub(super) fn set(&mut self, key: &str, value: &str) -> Result<(), String> {
        let names = self.fields().map(|field| field.0).join(", ");
        let (_, field, most) = (self.fields().into_iter().find(|field| field.0 == key))
            .ok_or_else(|| format!("{key:?} is not a parameter; there are {names}"))?;
        let least = u64::from(key != "seed");
        *field = (value.parse().ok().filter(|number| (least..=most).contains(number)))
            .ok_or_else(|| format!("{key} must be a whole number from {least} to {most}"))?;
        Ok(())
    }
}

impl fmt::Display for Parameters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&{ *self }.fields().map(|(name, value, _)| format!("{name}={value}")).join(","))
    }
}

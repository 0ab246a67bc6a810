//! The cards that a job can be tried on. `docs/dry-run.md` has the same table.
//!
//! The sources are logs in public GitHub repositories: the output of `torch.cuda.get_device_properties`, which gives
//! every figure but the context, and PyTorch's out-of-memory messages, whose card is told by its size. The L4's 58
//! multiprocessors were not seen in a log.
//!
//! The context is what those messages show in use beyond PyTorch's own memory, rounded up: 0.11 to 0.20 GiB on a T4,
//! 0.38 to 0.46 on an RTX 4090, 0.50 to 0.53 on an A100, and 0.69 to 0.80 on an H100, H200 or B200. Where none was
//! seen, it is that of a similar card. The total varies with the driver, and the lowest is taken:
//!
//! | Card | Totals seen |
//! | --- | --- |
//! | `t4` | 14.56 to 14.75 GiB |
//! | `rtx4080` | 16,049 MiB |
//! | `v100-16gb` | 16,130 to 16,160 MiB |
//! | `l4` | 21.95 to 22.05 GiB |
//! | `a10g` | 21.98 to 22.07 GiB |
//! | `rtx4090` | 23.51 to 23.99 GiB |
//! | `rtx3090` | 23.56 to 23.70 GiB |
//! | `rtx5090` | 31.36 to 31.44 GiB |
//! | `a100-40gb` | 40,326 to 40,536 MiB |
//! | `l40s` | 44.39 to 44.52 GiB |
//! | `a6000` | 47.40 to 47.54 GiB |
//! | `a100-80gb` | 79.14 to 79.25 GiB |
//! | `h100` | 81,079 to 81,090 MiB |
//! | `rtxpro6000` | 94.97 to 95.59 GiB |
//! | `h200` | 143,156 MiB |
//! | `b200` | 182,631 to 182,642 MiB |

use cudapool::units::MIB;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Card {
    /// What `--card` takes.
    pub key: &'static str,
    /// What the driver calls it.
    pub name: &'static str,
    /// What CUDA reports as the total, which is less than the size that the card is sold by.
    pub total_bytes: u64,
    /// What is allowed for a process's context, kernels and library handles.
    pub context_bytes: u64,
    /// The compute capability, such as 86.
    pub capability: u32,
    pub processors: u32,
}

const fn card(
    key: &'static str,
    name: &'static str,
    [total_mib, context_mib]: [u64; 2],
    capability: u32,
    processors: u32,
) -> Card {
    Card { key, name, total_bytes: total_mib * MIB, context_bytes: context_mib * MIB, capability, processors }
}

pub const DEFAULT: Card = card("a100-80gb", "NVIDIA A100-SXM4-80GB", [81_039, 576], 80, 108);

pub const CARDS: [Card; 16] = [
    card("t4", "Tesla T4", [14_913, 256], 75, 40),
    card("rtx4080", "NVIDIA GeForce RTX 4080", [16_049, 512], 89, 76),
    card("v100-16gb", "Tesla V100-SXM2-16GB", [16_130, 512], 70, 80),
    card("l4", "NVIDIA L4", [22_476, 384], 89, 58),
    card("a10g", "NVIDIA A10G", [22_507, 384], 86, 80),
    card("rtx4090", "NVIDIA GeForce RTX 4090", [24_074, 512], 89, 128),
    card("rtx3090", "NVIDIA GeForce RTX 3090", [24_125, 384], 86, 82),
    card("rtx5090", "NVIDIA GeForce RTX 5090", [32_112, 576], 120, 170),
    card("a100-40gb", "NVIDIA A100-SXM4-40GB", [40_326, 576], 80, 108),
    card("l40s", "NVIDIA L40S", [45_455, 576], 89, 142),
    card("a6000", "NVIDIA RTX A6000", [48_537, 384], 86, 84),
    DEFAULT,
    card("h100", "NVIDIA H100 80GB HBM3", [81_079, 832], 90, 132),
    card("rtxpro6000", "NVIDIA RTX PRO 6000 Blackwell", [97_249, 768], 120, 188),
    card("h200", "NVIDIA H200", [143_156, 832], 90, 132),
    card("b200", "NVIDIA B200", [182_631, 832], 100, 148),
];

impl Card {
    /// A card of which the allocator can have exactly this much.
    pub fn with_capacity(bytes: u64) -> Self {
        Self { key: "", name: "Stand-in GPU", total_bytes: bytes, context_bytes: 0, ..DEFAULT }
    }

    /// What the allocator can have.
    pub fn capacity_bytes(&self) -> u64 {
        self.total_bytes - self.context_bytes
    }

    /// Takes the key or the driver's name, in any case and with any spacing, and `4090` or `h100-80gb` too.
    pub fn named(text: &str) -> Result<Self, String> {
        let plain = |text: &str| {
            let letters: String = text.to_lowercase().chars().filter(char::is_ascii_alphanumeric).collect();
            ["nvidia", "geforce", "tesla", "rtx"]
                .iter()
                .fold(letters, |letters, word| letters.replace(word, ""))
        };
        let wanted = plain(text);
        let is_meant = |card: &&Card| {
            let key = plain(card.key);
            [plain(card.name), key.trim_end_matches("gb").to_owned(), key].contains(&wanted)
                || card.key == "h100" && ["h10080gb", "h100sxm"].contains(&&*wanted)
        };
        CARDS.iter().find(is_meant).copied().ok_or_else(|| {
            let keys = CARDS.iter().map(|card| card.key);
            let near: Vec<_> =
                keys.clone().filter(|key| wanted.len() > 2 && plain(key).starts_with(&wanted)).collect();
            if near.is_empty() {
                format!("the cards are {}; for another, give --capacity", keys.collect::<Vec<_>>().join(", "))
            } else {
                format!("say which: {}", near.join(" or "))
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_card_is_found_as_people_spell_it() {
        for (text, key) in
            [("RTX 4090", "rtx4090"), ("3090", "rtx3090"), ("A100_40GB", "a100-40gb"), ("H100-80GB", "h100")]
        {
            assert_eq!(Card::named(text).unwrap().key, key);
        }
        CARDS.iter().for_each(|card| assert_eq!(Card::named(card.name).as_ref(), Ok(card)));
        assert_eq!(Card::named("a100").unwrap_err(), "say which: a100-40gb or a100-80gb");
        assert!(Card::named("").unwrap_err().contains("t4, "));
    }

    #[test]
    fn the_manual_has_the_same_figures() {
        let manual = include_str!("../../../../docs/dry-run.md");
        for Card { key, total_bytes, context_bytes, capability, processors, .. } in CARDS {
            let (total, context, major, minor) =
                (total_bytes / MIB, context_bytes / MIB, capability / 10, capability % 10);
            let row = format!("| `{key}` | {total} | {context} | {major}.{minor} | {processors} |");
            assert!(manual.contains(&row), "{row}");
        }
    }
}

//! The value of `roundup_power2_divisions`: one count for all sizes, or a list of counts by size.

use super::kinds::Kind;
use crate::support::units::{MIB, parse_bytes};

const SLOTS: usize = 16;

/// `(Some(MiB), count)`, or `(None, count)` for `>`, which stands for all larger sizes.
type Pair = (Option<u64>, u32);

pub(super) struct Divisions;

impl Kind for Divisions {
    type Value = [u32; SLOTS];

    fn expects(&self) -> String {
        "a power of two or 0, or a list [MiB:count,...] of such".to_owned()
    }

    fn parse(&self, text: &str) -> Result<Self::Value, String> {
        let slots =
            count(text).map(|count| [count; SLOTS]).or_else(|| pairs(text).map(|pairs| slots(&pairs)));
        slots.ok_or_else(|| self.refusal(text))
    }

    fn show(&self, slots: &Self::Value) -> String {
        let first_run = slots.iter().take_while(|&&count| count == slots[0]).count();
        if first_run == SLOTS {
            return slots[0].to_string();
        }
        let last = slots[SLOTS - 1];
        let last_run_start = SLOTS - slots.iter().rev().take_while(|&&count| count == last).count();
        let named = (first_run - 1..last_run_start).map(|slot| (Some(1 << slot), slots[slot]));
        list(&named.chain((last != 0).then_some((None, last))).collect::<Vec<_>>())
    }

    /// A valid list needs no correction, although a shorter one may mean the same.
    fn respell(&self, text: &str, slots: &Self::Value) -> String {
        pairs(text).map_or_else(|| self.show(slots), |pairs| list(&pairs))
    }
}

fn count(text: &str) -> Option<u32> {
    text.trim().parse::<u32>().ok().filter(|count| *count == 0 || count.is_power_of_two())
}

fn pairs(text: &str) -> Option<Vec<Pair>> {
    let items =
        text.strip_prefix('[')?.strip_suffix(']')?.split([',', ';']).filter(|item| !item.trim().is_empty());
    let pairs = items.map(|item| {
        let (size, divisions) = item.split_once([':', '='])?;
        let mebibytes = match size.trim() {
            ">" => None,
            size => Some(
                parse_bytes(size, MIB).ok().filter(|&bytes| bytes.is_power_of_two() && bytes >= MIB)? / MIB,
            ),
        };
        Some((mebibytes, count(divisions)?))
    });
    pairs.collect::<Option<Vec<_>>>().filter(|pairs| !pairs.is_empty())
}

/// PyTorch's rule: the first pair also covers all smaller sizes, and sizes between two pairs are not rounded.
fn slots(pairs: &[Pair]) -> [u32; SLOTS] {
    let mut slots = [0; SLOTS];
    let mut last_named = 0;
    for (index, &(mebibytes, count)) in pairs.iter().enumerate() {
        match mebibytes {
            Some(mebibytes) => {
                last_named = (mebibytes.ilog2() as usize).min(SLOTS - 1);
                slots[if index == 0 { 0 } else { last_named }..=last_named].fill(count);
            }
            None => slots[last_named + 1..].fill(count),
        }
    }
    slots
}

fn list(pairs: &[Pair]) -> String {
    let spell =
        |&(mebibytes, count): &Pair| mebibytes.map_or(format!(">:{count}"), |size| format!("{size}:{count}"));
    format!("[{}]", pairs.iter().map(spell).collect::<Vec<_>>().join(","))
}

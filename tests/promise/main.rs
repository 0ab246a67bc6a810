//! Never worse than PyTorch: seeded programs, on cards from 4 to 192 GiB, against the model of its allocator.
//!
//! `PROMISE_SEEDS=FROM..TO` chooses the seeds. With `--nocapture` it prints how often, and by how much, each bound
//! is broken.

mod judge;
mod programs;

use std::collections::BTreeMap;
use std::ops::Range;

const QUICK_SEEDS: Range<u64> = 0..45;
/// The pool cannot know what a program will do next, so a move now and then turns out not to have paid.
const BROKEN_SHARE_MAX: f64 = 0.025;

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("PROMISE_SEEDS") else { return QUICK_SEEDS };
    let (from, to) = text.split_once("..").expect("PROMISE_SEEDS is FROM..TO");
    from.parse().unwrap()..to.parse().unwrap()
}

#[test]
fn the_pool_is_no_worse_than_pytorch() {
    let mut broken: BTreeMap<&str, Vec<(f64, u64, &str)>> = BTreeMap::new();
    let (mut broken_seeds, mut ratios) = (Vec::new(), Vec::new());
    for seed in seeds() {
        let program = programs::program_of(seed);
        let (figures, shortfalls) = judge::judge(&program.operations, program.card_bytes);
        ratios.extend(figures.map(|[ours, theirs]| {
            [ours.calls as f64 / theirs.calls as f64, ours.held_mib as f64 / theirs.held_mib as f64]
        }));
        broken_seeds.extend((!shortfalls.is_empty()).then_some(seed));
        for (bound, figure, most) in shortfalls {
            broken.entry(bound).or_default().push((figure as f64 / most.max(1) as f64, seed, program.kind));
        }
    }
    let mean = |index: usize| {
        (ratios.iter().map(|ratio| ratio[index].ln()).sum::<f64>() / ratios.len() as f64).exp()
    };
    let count = seeds().count();
    println!("{} of {count} programs break a bound", broken_seeds.len());
    println!("over expandable segments, geometric mean: calls {:.3}, held {:.3}", mean(0), mean(1));
    for (bound, cases) in &mut broken {
        cases.sort_by(|a, b| b.0.total_cmp(&a.0));
        let (median, worst) = (cases[cases.len() / 2].0, &cases[..cases.len().min(4)]);
        println!("{bound}: {} programs, median {median:.2} times the bound, worst {worst:.2?}", cases.len());
    }
    // These follow from choosing PyTorch's addresses.
    assert!(!broken.contains_key("held MiB"));
    assert!(!broken.contains_key("failures where expandable segments fit"));
    assert!(broken_seeds.len() as f64 <= BROKEN_SHARE_MAX * count as f64, "seeds {broken_seeds:?}");
}

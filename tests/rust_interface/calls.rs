//! The driver calls of a warm allocation and free. `benches/routes.rs` times the same.

#[path = "../support/routes.rs"]
mod routes;

use routes::{Case, Kind};

/// `spare_calls` is what the question for the context may add.
fn check(devices: usize, spare_calls: impl Fn(Case) -> [u64; 2]) {
    let test = std::thread::current().name().unwrap().to_owned();
    routes::on_costless_driver(devices, &[&test, "--exact", "--nocapture"], || {
        for case in Case::all() {
            let [driver, interposer, cudarc, pooled] = case.costs(3, 20).map(|cost| cost.calls);
            let is_fenced = case.bytes > 1 << 20 || !case.has_company;
            // Such a stream's capture and identity are asked twice, and then comes the fence.
            let bound = if case.kind == Kind::Created && is_fenced { 5 } else { 4 };
            let [for_interposer, for_pooled] = spare_calls(case);
            assert_eq!(driver, 2);
            assert!(interposer <= bound + for_interposer, "{interposer} calls in {case:?}");
            assert!(pooled <= cudarc + for_pooled, "{pooled} calls against {cudarc} in {case:?}");
        }
    });
}

#[test]
fn the_interposer_makes_four_or_five_and_a_buffer_no_more_than_cudarcs() {
    check(1, |_| [0, 0]);
}

#[test]
fn with_several_gpus_the_context_may_cost_one_more() {
    check(2, |case| [(case.kind == Kind::PerThread).into(), (!case.has_events).into()]);
}

//! One warm allocation and free by each route of a Rust program, beside the same without cudapool.
//!
//! It runs on a driver that costs nothing, so the times are the host's own, and each driver call is extra.

#[cfg(target_os = "linux")]
#[path = "../tests/support/routes.rs"]
mod routes;

#[cfg(target_os = "linux")]
cudapool::interpose!(@hooks);

fn main() {
    #[cfg(target_os = "linux")]
    routes::on_costless_driver(1, &[], || {
        const ROUNDS: usize = 200;
        const PAIRS: u64 = 1000;
        println!("| Stream | KiB | Events | The driver | The interposer | cudarc | `pooled()` |");
        for case in routes::Case::all().filter(|case| case.has_company) {
            let costs = case.costs(ROUNDS, PAIRS).map(|it| format!("{} calls, {} ns", it.calls, it.nanos));
            println!(
                "| {:?} | {} | {} | {} |",
                case.kind,
                case.bytes >> 10,
                case.has_events,
                costs.join(" | ")
            );
        }
    });
}

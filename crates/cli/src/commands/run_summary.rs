//! The lines with which `cudapool run` ends.

use std::path::{Path, PathBuf};

use cudapool::front_ends::channel::{DeviceStatus, Status};
use cudapool::units::{Bytes, waste};

/// A program of a few bytes still holds a page, which as a percentage would only alarm.
const WASTE_SHOWN_AS_SHARE_MAX: f64 = 10.0;

/// The last that is known of one process.
#[derive(Default)]
pub struct Report {
    pub pid: u32,
    pub status: Status,
    /// Whether the process came to its exit.
    pub is_final: bool,
    /// Whether it is a Burn program, whose own pools hide what is live.
    pub has_own_pools: bool,
}

impl Report {
    /// Earlier figures may have come from another copy of the library, or from before an `exec`.
    pub fn update(&mut self, new: Status) {
        let Status { address, rank, devices, recordings } = &mut self.status;
        (*address, *rank) = (new.address.or(address.take()), new.rank);
        recordings.extend(new.recordings);
        if devices.is_empty() && !new.devices.is_empty() {
            self.has_own_pools =
                super::forwarding::mentions(format!("/proc/{}/exe", self.pid).as_ref(), "cubecl-cuda");
        }
        for device in new.devices {
            match devices.iter_mut().find(|known| known.device == device.device) {
                Some(known) if known.peak_reserved_bytes > device.peak_reserved_bytes => {}
                Some(known) => *known = device,
                None => devices.push(device),
            }
        }
    }
}

/// A job that runs one program after another is summed up in several parts.
#[derive(Default)]
pub struct Summary {
    is_quiet: bool,
    /// Paths inside it are shown relative to it.
    here: PathBuf,
    has_switched: bool,
    user_count: usize,
    has_warned: bool,
}

impl Summary {
    pub fn new(is_quiet: bool, here: PathBuf) -> Self {
        Self { is_quiet, here, ..Self::default() }
    }

    pub fn lines(&mut self, mut reports: Vec<Report>, is_the_end: bool) -> Vec<String> {
        reports.sort_by_key(|report| (report.status.rank, report.pid));
        self.has_switched |= !reports.is_empty();
        self.user_count += reports.iter().filter(|report| !report.status.devices.is_empty()).count();
        let mut lines = Vec::new();
        if !self.is_quiet {
            lines.extend(reports.iter().flat_map(|report| self.figures(report)));
            if is_the_end && self.user_count == 0 && !std::mem::replace(&mut self.has_warned, true) {
                lines.push(self.warning().into());
            }
        }
        lines.extend(self.next_steps(&reports));
        lines
    }

    fn warning(&self) -> &'static str {
        if self.has_switched {
            return "it was the allocator, but the job asked for no device memory";
        }
        "warning: no process of this job used cudapool. It reaches a Python that imports a CUDA build of torch and \
         has kept its PYTHONPATH, and a program that calls the driver's cuMemAllocAsync: if a script hides it, name its executable."
    }

    fn figures(&self, Report { pid, status, is_final, has_own_pools }: &Report) -> Vec<String> {
        let owner = match status.rank {
            Some(rank) => format!("rank {rank}, "),
            None if self.user_count > 1 => format!("process {pid}, "),
            None => String::new(),
        };
        let caveat = if *is_final { "" } else { " (up to a second before the process was ended)" };
        let describe = |status: &DeviceStatus| {
            let (live_bytes, held_bytes) = (status.peak_live_bytes, status.peak_reserved_bytes);
            let device = format!("{owner}device {}", status.device);
            if *has_own_pools {
                return format!(
                    "{device}: peak held {}{caveat}. Burn has pools of its own, so cudapool cannot see what is live, \
                     and saves it nothing",
                    Bytes(held_bytes),
                );
            }
            let peaks = format!("peak live {}, peak held {}", Bytes(live_bytes), Bytes(held_bytes));
            let peaks = match waste(live_bytes, held_bytes) {
                // Sleeping tensors are live, but take no room.
                _ if status.peak_sleeping_bytes > 0 => format!(
                    "peak held {}, not counting up to {} asleep",
                    Bytes(status.peak_awake_bytes),
                    Bytes(status.peak_sleeping_bytes)
                ),
                share if share <= WASTE_SHOWN_AS_SHARE_MAX => format!("{peaks}, waste {:.1}%", 100.0 * share),
                _ => format!("{peaks}, waste {}", Bytes(held_bytes.saturating_sub(live_bytes))),
            };
            format!("{device}: {peaks}, time in the driver {:.3} s{caveat}", status.time_in_driver_s)
        };
        let failed = status.devices.iter().filter(|device| device.out_of_memory_errors > 0).map(|status| {
            let spill = if status.spill_was_full { ", and the spill was full: raise spill_mb" } else { "" };
            format!(
                "{owner}device {}: {} of its requests ran out of memory{spill}",
                status.device, status.out_of_memory_errors
            )
        });
        status.devices.iter().map(describe).chain(failed).collect()
    }

    /// For the first rank that ran out of memory, or else for the first.
    fn next_steps(&self, reports: &[Report]) -> Option<String> {
        let all = reports.iter().flat_map(|report| &report.status.recordings);
        let mut recordings: Vec<_> =
            all.filter(|(path, _)| !cudapool::files::is_stream(path.as_ref())).collect();
        recordings.sort_by_key(|&(_, &shows_failure)| !shows_failure);
        let &(path, _) = recordings.first()?;
        let relative = Path::new(path).strip_prefix(&self.here).ok().map(Path::to_string_lossy);
        let shown = relative.filter(|path| !path.starts_with('-')).unwrap_or(path.into());
        let quoted = shlex::try_quote(&shown).unwrap_or_default();
        let files =
            if recordings.len() == 1 { "1 file".into() } else { format!("{} files", recordings.len()) };
        Some(format!("recorded {files}. Next:\n  cudapool explain {quoted}\n  cudapool compare {quoted}"))
    }
}

#[cfg(test)]
mod tests {
    use cudapool::units::GIB;

    use super::*;

    #[test]
    fn ranks_are_named_and_the_commands_are_for_the_one_that_failed() {
        let report = |rank: u32, path: &str| {
            let device = DeviceStatus {
                device: rank as usize,
                peak_live_bytes: 3 * GIB,
                peak_reserved_bytes: 4 * GIB,
                time_in_driver_s: 1.5,
                ..DeviceStatus::default()
            };
            let recordings = [(path.into(), rank == 1)].into();
            let status = Status { address: None, rank: Some(rank), devices: vec![device], recordings };
            Report { pid: 7, status, is_final: rank == 0, has_own_pools: false }
        };
        let reports = vec![report(1, "/job/my run.oom.pickle"), report(0, "/job/a.pickle")];
        let said = Summary::new(false, "/job".into()).lines(reports, true);
        let described = "peak live 3.00 GiB, peak held 4.00 GiB, waste 33.3%, time in the driver 1.500 s";
        assert_eq!(said[0], format!("rank 0, device 0: {described}"));
        assert!(said[1].starts_with("rank 1, device 1") && said[1].ends_with("was ended)"));
        assert!(said[2].ends_with("explain 'my run.oom.pickle'\n  cudapool compare 'my run.oom.pickle'"));
        let of_burn = Report { has_own_pools: true, ..report(0, "/job/a.pickle") };
        let said = Summary::new(false, "/job".into()).lines(vec![of_burn], true);
        assert!(said[0].contains("peak held 4.00 GiB. Burn") && !said[0].contains("waste"));
        let mut tiny = report(0, "/job/a.pickle");
        tiny.status.devices[0].peak_live_bytes = 0x400;
        assert!(Summary::new(false, "/job".into()).lines(vec![tiny], true)[0].contains("waste 4.00 GiB,"));
    }
}

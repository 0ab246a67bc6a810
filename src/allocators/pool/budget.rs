//! How much the pool may hold: the hard limit, and the waste budget beneath it.

use crate::allocators::config::Config;
use crate::support::units::MIB;

const DEFAULT_MAX_WASTE: f64 = 0.018;
/// Held memory may pass its budget by this much, so that a small job is not squeezed.
const SLACK_BYTES: u64 = 16 * MIB;
/// Small blocks get more, as a move or a wait for their sake would save next to nothing.
const SMALL_SLACK_BYTES: u64 = 28 * MIB;
/// Moved pages are offered back each time live memory falls by this part of itself. Sooner costs time, and
/// later lets other blocks settle on them.
const REVIEW_DIVISOR: u64 = 128;
/// At the default budget, this leaves room for six stranded pages, or a dozen halves.
const PAGES_PER_PEAK: u64 = 333;
/// A full device has about this many pages whatever its size, so a stranded one costs 0.025% of it.
const PAGES_PER_DEVICE: u64 = 4096;

pub struct Budget {
    pub device_total_bytes: u64,
    pub limit_bytes: u64,
    max_waste: Option<f64>,
    collection_threshold: Option<f64>,
    /// The general pool's allocated blocks.
    live_bytes: u64,
    live_bytes_peak: u64,
    /// Moved pages are offered back to their old addresses when `live_bytes` falls below this.
    review_below_bytes: u64,
}

impl Budget {
    pub fn new(config: &Config, device_total_bytes: u64) -> Self {
        let mut budget = Self {
            device_total_bytes,
            limit_bytes: 0,
            max_waste: config.max_waste.unwrap_or(Some(DEFAULT_MAX_WASTE)),
            collection_threshold: config.garbage_collection_threshold,
            live_bytes: 0,
            live_bytes_peak: 0,
            review_below_bytes: 0,
        };
        budget.set_limit(config);
        budget
    }

    pub fn set_limit(&mut self, config: &Config) {
        let share_bytes = (self.device_total_bytes as f64 * config.memory_fraction) as u64;
        self.limit_bytes = share_bytes.min(config.memory_limit_bytes.unwrap_or(u64::MAX));
    }

    #[inline]
    pub fn add_live(&mut self, bytes: u64) {
        self.live_bytes += bytes;
        self.live_bytes_peak = self.live_bytes_peak.max(self.live_bytes);
    }

    #[inline]
    pub fn remove_live(&mut self, bytes: u64) {
        self.live_bytes -= bytes;
    }

    #[inline]
    pub fn is_due_for_review(&self) -> bool {
        self.live_bytes < self.review_below_bytes
    }

    /// Asks for a review once live memory has fallen noticeably, or for none.
    pub fn schedule_review(&mut self, is_wanted: bool) {
        self.review_below_bytes =
            if is_wanted { self.live_bytes - self.live_bytes / REVIEW_DIVISOR } else { 0 };
    }

    /// The largest page to create for a request.
    ///
    /// The driver charges by the page, so large pages are cheap. But a page that holds one live byte cannot
    /// move, so each gap between live blocks strands about a page. Pages therefore grow with the waste
    /// that is allowed, and shrink with the device, where running out is the likelier harm.
    pub fn page_bytes_max(&self, request_bytes: u64) -> u64 {
        let for_job_bytes = (self.peak_bytes_with(request_bytes) / PAGES_PER_PEAK).clamp(8 * MIB, 32 * MIB);
        // The gap that a block leaves always holds a whole page of half its size.
        let for_request_bytes = (request_bytes / 2).max(16 * MIB);
        // Squared, since slivers smaller than any page take a fixed part of a small budget.
        let leniency =
            self.max_waste.map_or(f64::INFINITY, |share| (share / DEFAULT_MAX_WASTE).powi(2)).min(2.0);
        let bytes = (for_job_bytes.min(for_request_bytes) as f64 * leniency) as u64;
        bytes.min(self.limit_bytes / PAGES_PER_DEVICE)
    }

    /// The level above which idle memory goes back to the driver.
    pub fn collection_bytes(&self) -> Option<u64> {
        self.collection_threshold.map(|share| (self.limit_bytes as f64 * share) as u64)
    }

    /// The peak of live memory once a request has been served.
    fn peak_bytes_with(&self, request_bytes: u64) -> u64 {
        self.live_bytes_peak.max(self.live_bytes + request_bytes)
    }

    /// What the general pool may hold, with a request served, before idle memory must be put to use.
    pub fn held_bytes_max(&self, request_bytes: u64, is_small: bool) -> u64 {
        let slack_bytes = if is_small { SMALL_SLACK_BYTES } else { SLACK_BYTES };
        let peak_bytes = self.peak_bytes_with(request_bytes) as f64;
        let waste_bytes =
            self.max_waste.map(|share| (peak_bytes * (1.0 + share) + slack_bytes as f64) as u64);
        [waste_bytes, self.collection_bytes()].into_iter().flatten().fold(self.limit_bytes, u64::min)
    }
}

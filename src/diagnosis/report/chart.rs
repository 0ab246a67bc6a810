//! The two pictures of a panel, as inline SVG. They share a frame, so that their columns line up.

use std::fmt::{self, Formatter};

use base64::prelude::{BASE64_STANDARD, Engine};

use super::{Panel, Report};
use crate::support::units::{Bytes, GIB, KIB, MIB};

const WIDTH: f64 = 400.0;
const LEFT: f64 = 50.0;
const TOP: f64 = 14.0;
const PLOT_WIDTH: f64 = WIDTH - LEFT - 4.0;
const LEVELS_HEIGHT: f64 = 130.0;
const MAP_HEIGHT: f64 = 220.0;

/// Live and held memory over time. All panels have the same scale.
pub(super) fn levels(f: &mut Formatter, report: &Report, panel: &Panel) -> fmt::Result {
    let peaks = report.panels.iter().map(|panel| panel.trial.peak_reserved_bytes);
    let highest_bytes = peaks.max().unwrap_or(0).max(1);
    // A device that is far larger than the job would flatten the chart.
    let capacity_bytes = report.capacity_bytes.filter(|&bytes| bytes / 2 <= highest_bytes);
    let top_bytes = highest_bytes.max(capacity_bytes.unwrap_or(0));
    let y = |bytes: u64| TOP + LEVELS_HEIGHT * (1.0 - bytes as f64 / top_bytes as f64);
    open(f, "Live and held memory over time", LEVELS_HEIGHT + 8.0)?;
    for (class, is_live) in [("idle", false), ("live", true)] {
        write!(f, r#"<path class="{class}" d="M{LEFT} {:.1}"#, y(0))?;
        for (column, &(live_bytes, held_bytes)) in panel.levels.iter().enumerate() {
            write!(
                f,
                "V{:.1}H{:.1}",
                y(if is_live { live_bytes } else { held_bytes }),
                x(report, column + 1)
            )?;
        }
        write!(f, r#"V{:.1}Z"/>"#, y(0))?;
    }
    frame(f, report, panel, top_bytes, LEVELS_HEIGHT)?;
    if let Some(bytes) = capacity_bytes {
        write!(f, r#"<path class="limit" d="M{LEFT} {:.1}h{PLOT_WIDTH}"/>"#, y(bytes))?;
        write!(f, r#"<text x="{LEFT}" y="{:.1}">{} available</text>"#, y(bytes) - 4.0, Bytes(bytes))?;
    }
    f.write_str("</svg>")
}

/// The address-by-time map.
pub(super) fn map(f: &mut Formatter, report: &Report, panel: &Panel) -> fmt::Result {
    open(f, "Live blocks and holes, by address and time", MAP_HEIGHT + 20.0)?;
    let picture = BASE64_STANDARD.encode(panel.map.png().map_err(|_| fmt::Error)?);
    write!(
        f,
        r#"<image x="{LEFT}" y="{TOP}" width="{PLOT_WIDTH}" height="{MAP_HEIGHT}" preserveAspectRatio="none" "#
    )?;
    // A few wide columns must not be blurred into each other.
    let rendering = if (report.columns as f64) < PLOT_WIDTH { "pixelated" } else { "auto" };
    write!(f, r#"style="image-rendering:{rendering}" href="data:image/png;base64,{picture}"/>"#)?;
    frame(f, report, panel, panel.map.span_bytes.max(1), MAP_HEIGHT)?;
    let y = TOP + MAP_HEIGHT + 14.0;
    write!(f, r#"<text x="{LEFT}" y="{y}">time →</text>"#)?;
    write!(
        f,
        r#"<text x="{}" y="{y}" text-anchor="end">{} events</text></svg>"#,
        LEFT + PLOT_WIDTH,
        report.events
    )
}

fn x(report: &Report, column: usize) -> f64 {
    LEFT + PLOT_WIDTH * column as f64 / report.columns as f64
}

fn open(f: &mut Formatter, label: &str, height: f64) -> fmt::Result {
    write!(f, r#"<svg viewBox="0 0 {WIDTH} {}" role="img" aria-label="{label}">"#, TOP + height)
}

/// The border, the scale, and a mark where the run failed.
fn frame(f: &mut Formatter, report: &Report, panel: &Panel, top_bytes: u64, height: f64) -> fmt::Result {
    write!(f, r#"<rect class="frame" x="{LEFT}" y="{TOP}" width="{PLOT_WIDTH}" height="{height}"/>"#)?;
    let step_bytes = (top_bytes / 5 + 1).next_power_of_two();
    let units = [(GIB * KIB, "TiB"), (GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")];
    let (unit_bytes, unit) = units.into_iter().find(|unit| unit.0 <= step_bytes).unwrap_or((1, "B"));
    for bytes in (0..=top_bytes / step_bytes).map(|tick| tick * step_bytes) {
        let y = TOP + height * (1.0 - bytes as f64 / top_bytes as f64);
        write!(f, r#"<path class="frame" d="M{LEFT} {y:.1}h-3"/>"#)?;
        write!(
            f,
            r#"<text x="{}" y="{:.1}" text-anchor="end">{} {unit}</text>"#,
            LEFT - 6.0,
            y + 3.5,
            bytes / unit_bytes
        )?;
    }
    if !panel.trial.fits {
        write!(f, r#"<path class="failure" d="M{:.1} {TOP}v{height}"/>"#, x(report, panel.levels.len()))?;
    }
    Ok(())
}

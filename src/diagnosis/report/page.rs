//! The page's HTML. It has no script and loads nothing, and every string from a trace goes through [`Text`].

use std::fmt::{self, Display, Formatter, Write};

use super::{Panel, Report, chart};
use crate::diagnosis::explain::{History, Other, Site, Verdict, allocator_name};
use crate::support::units::Bytes;

const OTHERS_SHOWN: usize = 64;
const TEXT_CHARS_MAX: usize = 1000;

pub(super) struct Page<'a>(pub &'a Report);

/// Displays a string so that it stays text, in an element or a quoted attribute.
struct Text<'a>(&'a str);

impl Display for Text<'_> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        self.0.chars().take(TEXT_CHARS_MAX).try_for_each(|c| match c {
            '<' | '>' | '&' | '"' | '\'' => write!(f, "&#{};", u32::from(c)),
            c if c.is_control() => f.write_char('\u{fffd}'),
            c => f.write_char(c),
        })
    }
}

impl Display for Page<'_> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let explanation = &self.0.explanation;
        let origin = Text(&explanation.origin);
        write!(
            f,
            r#"<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>cudapool report: {origin}</title>
<style>{}</style></head>
<body><header><b>cudapool</b> report on {origin}</header><main>"#,
            include_str!("page.css")
        )?;
        self.verdict(f)?;
        self.panels(f)?;
        if let Some(history) = &explanation.history {
            self.call_sites(f, history)?;
        }
        let other = |other: &Other| format!("{}: {}", other.origin, <&str>::from(other.verdict));
        let others: Vec<String> = explanation.others.iter().take(OTHERS_SHOWN).map(other).collect();
        list(f, "Other devices", &others)?;
        list(f, "What cannot be known", &explanation.judgement.unknown)?;
        f.write_str("</main></body></html>\n")
    }
}

impl Page<'_> {
    fn verdict(&self, f: &mut Formatter) -> fmt::Result {
        let explanation = &self.0.explanation;
        let judgement = &explanation.judgement;
        let name = <&str>::from(judgement.verdict).replace('_', " ");
        let class = if judgement.verdict == Verdict::NoFailure { "good" } else { "bad" };
        write!(f, r#"<h1><span class="badge {class}">{name}</span> {}</h1>"#, Text(&judgement.summary))?;
        f.write_str(r#"<div class="columns">"#)?;
        let failed_at = explanation.history.iter().filter_map(|history| history.failed_at.as_ref());
        let steps: Vec<String> = judgement
            .arithmetic
            .iter()
            .cloned()
            .chain(failed_at.map(|site| format!("failed at {site}")))
            .collect();
        list(f, "The arithmetic", &steps)?;
        list(f, "What to do", &judgement.advice)?;
        f.write_str("</div>")
    }

    fn panels(&self, f: &mut Formatter) -> fmt::Result {
        let report = self.0;
        let title = match report.panels.len() {
            0 => return Ok(()),
            1 => "The recorded layout",
            _ => "The same requests under each allocator, replayed on a simulated device",
        };
        write!(
            f,
            r#"<section><h2>{title}</h2><p class="legend"><i class="live"></i>live <i class="idle"></i>held but idle"#
        )?;
        if report.panels.iter().any(|panel| !panel.trial.fits) {
            f.write_str(r#" <i class="failure"></i>out of memory"#)?;
        }
        f.write_str(r#"</p><div class="panels">"#)?;
        for (index, panel) in report.panels.iter().enumerate() {
            let note = if index == 0 && report.is_snapshot { " <small>as recorded</small>" } else { "" };
            write!(f, "<figure><figcaption><h3>{}{note}</h3>", Text(&allocator_name(&panel.trial)))?;
            self.outcome(f, panel)?;
            f.write_str("</figcaption><div><h4>Memory over time</h4>")?;
            chart::levels(f, report, panel)?;
            f.write_str("<h4>By address</h4>")?;
            chart::map(f, report, panel)?;
            f.write_str("</div></figure>")?;
        }
        f.write_str(
            r#"</div><p class="note">Each column shows the moment within it when the most memory was live. The maps
stack every address that was ever held, and leave out the rest; white has no memory behind it at that time.</p></section>"#,
        )
    }

    fn outcome(&self, f: &mut Formatter, panel: &Panel) -> fmt::Result {
        let (held, live) = (panel.trial.peak_reserved_bytes, panel.peak_live_bytes);
        if !panel.trial.fits {
            return write!(
                f,
                r#"<b class="bad">out of memory</b> · {} held · {} needed"#,
                Bytes(held),
                Bytes(live)
            );
        }
        if self.0.panels.len() == 1 {
            return write!(f, "{} held · {} live", Bytes(held), Bytes(live));
        }
        if self.0.capacity_bytes.is_some() {
            f.write_str(r#"<b class="good">fits</b> · "#)?;
        }
        write!(
            f,
            "{} held · {:.1}% waste",
            Bytes(held),
            100.0 * held.saturating_sub(live) as f64 / live.max(1) as f64
        )?;
        match panel.trial.driver_calls {
            0 => Ok(()),
            calls => write!(f, " · {calls} driver calls"),
        }
    }

    fn call_sites(&self, f: &mut Formatter, history: &History) -> fmt::Result {
        let when = history.moment_name;
        f.write_str(r#"<div class="columns">"#)?;
        sites(f, &format!("Live at the {when}"), "live", &history.live_sites)?;
        sites(f, "Idle memory, by the tensors that pin it", "idle", &history.pinning_sites)?;
        f.write_str("</div>")?;
        history.trend.iter().try_for_each(|trend| {
            list(f, "Over time", std::slice::from_ref(&trend.summary))?;
            sites(f, "Where the growth was allocated", "live", &trend.sites)
        })
    }
}

fn list(f: &mut Formatter, title: &str, items: &[String]) -> fmt::Result {
    if items.is_empty() {
        return Ok(());
    }
    write!(f, "<section><h2>{title}</h2><ul>")?;
    for item in items {
        f.write_str("<li>")?;
        for (index, part) in item.split('`').enumerate() {
            if index % 2 == 0 { Text(part).fmt(f) } else { write!(f, "<code>{}</code>", Text(part)) }?;
        }
    }
    f.write_str("</ul></section>")
}

fn sites(f: &mut Formatter, title: &str, class: &str, sites: &[Site]) -> fmt::Result {
    let Some(largest) = sites.first() else { return Ok(()) };
    write!(f, "<section><h2>{title}</h2><table><tr><th>Size<th>Tensors<th>Allocated at")?;
    for site in sites {
        write!(f, "<tr><td>{}<td>{}<td><code>{}</code>", Bytes(site.bytes), site.tensors, Text(&site.site))?;
        site.via.iter().try_for_each(|via| write!(f, "<br><small>via <code>{}</code></small>", Text(via)))?;
        write!(
            f,
            r#"<div class="bar {class}" style="width:{:.1}%"></div>"#,
            100.0 * site.bytes as f64 / largest.bytes as f64
        )?;
    }
    f.write_str("</table></section>")
}

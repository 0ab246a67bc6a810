//! Recovering the settings that were in force.

use super::record::{Key, Record};
use crate::simulator::trace::document::Document;
use crate::simulator::trace::history::{Action, DeviceTrace};
use crate::support::units::MIB;

/// The recorded string is only the last one parsed, and old snapshots have none. What the other fields and
/// the segments show is added to it.
pub fn in_force(document: &Document, fields: Option<&Record>, devices: &[DeviceTrace]) -> String {
    let typed: String =
        fields.and_then(|f| f.text(Key::AllocConf)).unwrap_or_default().split_whitespace().collect();
    let mut pairs: Vec<String> =
        typed.split(',').filter(|pair| !pair.is_empty()).map(str::to_owned).collect();

    let has_pages = devices.iter().any(|device| {
        device.final_segments.iter().any(|segment| segment.is_expandable)
            || device.events.iter().any(|event| event.action == Action::SegmentMap)
    });
    let is_expandable =
        fields.and_then(|f| f.number(Key::ExpandableSegments)).map_or(has_pages, |flag| flag != 0);
    if is_expandable != typed.contains("expandable_segments:True") {
        pairs.retain(|pair| !pair.starts_with("expandable_segments:"));
        pairs.extend(is_expandable.then(|| "expandable_segments:True".to_owned()));
    }
    let Some(fields) = fields else { return pairs.join(",") };

    // "Unlimited" is written as -1, or as the largest size.
    if let Ok(bytes @ MIB..) = fields.size(Key::MaxSplitSize)
        && !typed.contains("max_split_size_mb")
    {
        pairs.push(format!("max_split_size_mb:{}", bytes / MIB));
    }
    if let Some(share) = document.float(fields.value(Key::GarbageCollectionThreshold))
        && share > 0.0
        && !typed.contains("garbage_collection_threshold")
    {
        pairs.push(format!("garbage_collection_threshold:{share}"));
    }
    pairs.join(",")
}

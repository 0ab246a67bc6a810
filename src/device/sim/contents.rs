//! The bytes of simulated memory. Only what was written takes room on the host.

use std::collections::BTreeMap;
use std::ops::Range;

use super::machine::{Span, Store};

const CHUNK_BYTES: u64 = 1024;
/// New device memory is not zeroed, so nothing may come to rely on that.
const UNWRITTEN: u8 = 0xa5;

/// By physical address, so that two mappings of one page share their bytes.
#[derive(Default)]
pub struct Contents(BTreeMap<u64, Box<[u8; CHUNK_BYTES as usize]>>);

impl Contents {
    pub fn read(&self, spans: &[Span], mut out: &mut [u8]) {
        for (chunk, part) in spans.iter().flat_map(chunks) {
            let (piece, rest) = out.split_at_mut(part.len());
            match self.0.get(&chunk) {
                Some(bytes) => piece.copy_from_slice(&bytes[part]),
                None => piece.fill(UNWRITTEN),
            }
            out = rest;
        }
    }

    /// Passes `change` the bytes of the spans, piece by piece and in order.
    pub fn write(&mut self, spans: &[Span], mut change: impl FnMut(&mut [u8])) {
        for (chunk, part) in spans.iter().flat_map(chunks) {
            change(
                &mut self.0.entry(chunk).or_insert_with(|| Box::new([UNWRITTEN; CHUNK_BYTES as usize]))[part],
            );
        }
    }

    /// Copies between two lists of spans of the same total size, in time that follows what was written.
    pub fn copy(&mut self, to: &[Span], from: &[Span]) {
        let mut pieces = Vec::new();
        self.visit_written(to, |offset, bytes| pieces.push((offset, vec![UNWRITTEN; bytes.len()])));
        self.visit_written(from, |offset, bytes| pieces.push((offset, bytes.to_vec())));
        for (offset, bytes) in pieces {
            let mut rest = &bytes[..];
            self.write(&part_of(to, offset, bytes.len() as u64), |piece| {
                piece.copy_from_slice(
                    rest.split_off(..piece.len()).expect("the part is as long as the bytes"),
                );
            });
        }
    }

    /// Shows `visit` each written piece of the spans, with its offset from their start.
    fn visit_written(&self, spans: &[Span], mut visit: impl FnMut(u64, &[u8])) {
        let mut offset = 0;
        for span in spans {
            for (&chunk, bytes) in self.0.range(chunk_numbers(span)) {
                let part = part_in_chunk(span, chunk);
                visit(offset + chunk * CHUNK_BYTES + part.start as u64 - span.start, &bytes[part]);
            }
            offset += span.bytes;
        }
    }
}

impl Store for Contents {
    fn discard(&mut self, physical: Span) {
        while let Some((&chunk, _)) = self.0.range(chunk_numbers(&physical)).next() {
            self.0.remove(&chunk);
        }
    }
}

fn chunk_numbers(span: &Span) -> Range<u64> {
    span.start / CHUNK_BYTES..(span.start + span.bytes).div_ceil(CHUNK_BYTES)
}

/// Each chunk that the span touches, with the part of it that the span covers.
fn chunks(span: &Span) -> impl Iterator<Item = (u64, Range<usize>)> {
    chunk_numbers(span).map(|chunk| (chunk, part_in_chunk(span, chunk)))
}

fn part_in_chunk(span: &Span, chunk: u64) -> Range<usize> {
    let offset = |address: u64| address.saturating_sub(chunk * CHUNK_BYTES).min(CHUNK_BYTES) as usize;
    offset(span.start)..offset(span.start + span.bytes)
}

/// The spans behind `bytes` bytes that begin `offset` bytes into a list of spans.
fn part_of(spans: &[Span], mut offset: u64, mut bytes: u64) -> Vec<Span> {
    let cut = spans.iter().map(|span| {
        let skipped_bytes = offset.min(span.bytes);
        let part = Span { start: span.start + skipped_bytes, bytes: bytes.min(span.bytes - skipped_bytes) };
        (offset, bytes) = (offset - skipped_bytes, bytes - part.bytes);
        part
    });
    cut.filter(|part| part.bytes > 0).collect()
}

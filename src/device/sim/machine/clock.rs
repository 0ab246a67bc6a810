//! Vector clocks.

/// A stream's number. Unlike its handle, it is never used again.
pub type StreamIndex = usize;

/// For each stream, the newest tick of its work that something is ordered after. Sorted by stream.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Clock(Vec<(StreamIndex, u64)>);

/// What a stream had queued at some moment.
#[derive(Clone, Debug, Default)]
pub struct QueuedWork(pub(super) Clock);

impl Clock {
    pub fn entries(&self) -> impl Iterator<Item = (StreamIndex, u64)> {
        self.0.iter().copied()
    }

    pub fn tick(&self, stream: StreamIndex) -> u64 {
        self.position(stream).map_or(0, |found| self.0[found].1)
    }

    #[inline]
    pub fn advance(&mut self, stream: StreamIndex, tick: u64) {
        match self.position(stream) {
            Ok(found) => self.0[found].1 = self.0[found].1.max(tick),
            Err(gap) => self.0.insert(gap, (stream, tick)),
        }
    }

    pub fn merge(&mut self, other: &Self) {
        other.entries().for_each(|(stream, tick)| self.advance(stream, tick));
    }

    pub fn retain(&mut self, keep: impl Fn(StreamIndex, u64) -> bool) {
        self.0.retain(|&(stream, tick)| keep(stream, tick));
    }

    #[inline]
    fn position(&self, stream: StreamIndex) -> Result<usize, usize> {
        self.0.binary_search_by_key(&stream, |entry| entry.0)
    }
}

//! The objects of a pickle or a JSON file, in arenas.
//!
//! A [`Value`] is four bytes, and refers to an object rather than copying it, so that what the file shares
//! stays shared. Nothing here is recursive, not even dropping.

use super::error::{ReadErrorKind, ReadResult};

const INDEX_BITS: u32 = 29;
const OBJECTS_MAX: usize = 1 << INDEX_BITS;

/// A reference to an object: a three-bit [`Kind`] and an index, or a small number in place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Value(u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// `None`, or a number too large for 64 bits.
    Constant,
    /// The index is the number. Booleans are 0 and 1.
    Small,
    Wide,
    Negative,
    Float,
    Text,
    /// Also tuples and sets.
    List,
    /// Its items are keys and values in turn.
    Dict,
}

impl Value {
    pub const NONE: Self = Self::new(Kind::Constant, 0);
    pub const HUGE: Self = Self::new(Kind::Constant, 1);

    const fn new(kind: Kind, index: u32) -> Self {
        Self((kind as u32) << INDEX_BITS | index)
    }

    pub fn small(number: u16) -> Self {
        Self::new(Kind::Small, number.into())
    }

    pub fn kind(self) -> Kind {
        use Kind::{Constant, Dict, Float, List, Negative, Small, Text, Wide};
        [Constant, Small, Wide, Negative, Float, Text, List, Dict][(self.0 >> INDEX_BITS) as usize]
    }

    /// Unique among texts, and among containers.
    pub fn index(self) -> usize {
        self.0 as usize & (OBJECTS_MAX - 1)
    }

    pub fn is_container(self) -> bool {
        matches!(self.kind(), Kind::List | Kind::Dict)
    }
}

#[derive(Clone, Copy, Default)]
struct Container {
    start: u32,
    len: u32,
    /// If set, `items` has room for the next power of two; otherwise for exactly `len`.
    has_spare_room: bool,
    /// A lower bound on how deeply containers nest inside.
    depth: u8,
}

/// A whole file.
pub struct Document {
    pub root: Value,
    numbers: Vec<u64>,
    text: String,
    /// Text `i` is `text[text_bounds[i]..text_bounds[i + 1]]`.
    text_bounds: Vec<usize>,
    containers: Vec<Container>,
    items: Vec<Value>,
}

impl Document {
    pub fn new() -> Self {
        let (numbers, containers, items) = Default::default();
        Self { root: Value::NONE, numbers, text: String::new(), text_bounds: vec![0], containers, items }
    }

    pub fn unsigned(&self, value: Value) -> Option<u64> {
        match value.kind() {
            Kind::Small => Some(value.index() as u64),
            Kind::Wide => Some(self.numbers[value.index()]),
            _ => None,
        }
    }

    /// The bits of any 64-bit integer: PyTorch writes handles as signed.
    pub fn bits(&self, value: Value) -> Option<u64> {
        if value.kind() == Kind::Negative { Some(self.numbers[value.index()]) } else { self.unsigned(value) }
    }

    pub fn float(&self, value: Value) -> Option<f64> {
        (value.kind() == Kind::Float).then(|| f64::from_bits(self.numbers[value.index()]))
    }

    pub fn text(&self, value: Value) -> Option<&str> {
        (value.kind() == Kind::Text).then(|| self.text_at(value.index()))
    }

    /// Every text, in the order of [`Value::index`].
    pub fn texts(&self) -> impl Iterator<Item = &str> {
        (0..self.text_bounds.len() - 1).map(|index| self.text_at(index))
    }

    pub fn list(&self, value: Value) -> Option<&[Value]> {
        (value.kind() == Kind::List).then(|| self.items_of(value))
    }

    /// Keys and values in turn.
    pub fn dict(&self, value: Value) -> Option<&[Value]> {
        (value.kind() == Kind::Dict).then(|| self.items_of(value))
    }

    fn text_at(&self, index: usize) -> &str {
        &self.text[self.text_bounds[index]..self.text_bounds[index + 1]]
    }

    fn items_of(&self, container: Value) -> &[Value] {
        let Container { start, len, .. } = self.containers[container.index()];
        &self.items[start as usize..][..len as usize]
    }

    #[inline]
    pub fn add_integer(&mut self, number: i128) -> ReadResult<Value> {
        if (0..OBJECTS_MAX as i128).contains(&number) {
            Ok(Value::new(Kind::Small, number as u32))
        } else if let Ok(number) = u64::try_from(number) {
            self.add_number(Kind::Wide, number)
        } else if let Ok(number) = i64::try_from(number) {
            self.add_number(Kind::Negative, number as u64)
        } else {
            Ok(Value::HUGE)
        }
    }

    pub fn add_float(&mut self, number: f64) -> ReadResult<Value> {
        self.add_number(Kind::Float, number.to_bits())
    }

    #[inline]
    fn add_number(&mut self, kind: Kind, bits: u64) -> ReadResult<Value> {
        self.numbers.push(bits);
        reference(kind, self.numbers.len() - 1)
    }

    pub fn add_text(&mut self, bytes: &[u8]) -> ReadResult<Value> {
        self.text.push_str(&String::from_utf8_lossy(bytes));
        self.text_bounds.push(self.text.len());
        reference(Kind::Text, self.text_bounds.len() - 2)
    }

    #[inline]
    pub fn add_container(&mut self, kind: Kind) -> ReadResult<Value> {
        self.containers.push(Container::default());
        reference(kind, self.containers.len() - 1)
    }

    /// Appends to a container, and returns a lower bound on its depth.
    pub fn extend(&mut self, container: Value, new_items: &[Value]) -> ReadResult<u8> {
        // Looking at the last item alone is enough to see a long chain, and keeps big lists cheap.
        let last_child = new_items.last().filter(|item| item.is_container());
        let depth = last_child.map_or(0, |child| self.containers[child.index()].depth.saturating_add(1));
        let target = &mut self.containers[container.index()];
        let (mut start, len) = (target.start as usize, target.len as usize);
        let new_len = len + new_items.len();
        if len == 0 {
            start = self.items.len();
            self.items.extend_from_slice(new_items);
        } else {
            // Long lists arrive in batches, between which their items' own items land in the arena.
            if !target.has_spare_room || new_len > len.next_power_of_two() {
                let old = start..start + len;
                start = self.items.len();
                self.items.extend_from_within(old);
                self.items.resize(start + new_len.next_power_of_two(), Value::NONE);
                target.has_spare_room = true;
            }
            self.items[start + len..start + new_len].copy_from_slice(new_items);
        }
        if u32::try_from(self.items.len()).is_err() {
            return Err(too_many_objects());
        }
        (target.start, target.len, target.depth) = (start as u32, new_len as u32, target.depth.max(depth));
        Ok(target.depth)
    }
}

#[inline]
fn reference(kind: Kind, index: usize) -> ReadResult<Value> {
    if index < OBJECTS_MAX { Ok(Value::new(kind, index as u32)) } else { Err(too_many_objects()) }
}

#[cold]
pub fn too_many_objects() -> ReadErrorKind {
    ReadErrorKind::TooLarge("the file holds more objects than the limit allows".to_owned())
}

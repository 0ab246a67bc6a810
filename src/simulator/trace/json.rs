//! JSON, streamed into the same document as a pickle.

use std::collections::HashMap;
use std::fmt;
use std::io::{BufReader, Read};

use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::error::Category;

use super::document::{Document, Kind, Value};
use super::error::{ReadErrorKind, ReadResult};

/// A frame's three keys and their values.
type FrameItems = [Value; 6];

pub fn read(text: &mut dyn Read) -> ReadResult<Document> {
    let (texts, frames, stack) = Default::default();
    let mut builder = Builder { document: Document::new(), texts, frames, stack };
    builder.document.root = stream(text, &mut builder)?;
    Ok(builder.document)
}

/// Reads the one value that a text holds.
pub fn stream<'de, S: DeserializeSeed<'de>>(text: &mut dyn Read, seed: S) -> ReadResult<S::Value> {
    let mut parser = serde_json::Deserializer::from_reader(BufReader::with_capacity(1 << 16, text));
    seed.deserialize(&mut parser).and_then(|value| parser.end().map(|()| value)).map_err(|error| match error
        .classify()
    {
        Category::Io | Category::Eof => std::io::Error::from(error).into(),
        Category::Syntax | Category::Data => {
            ReadErrorKind::Malformed(format!("the JSON cannot be read: {error}"))
        }
    })
}

/// JSON repeats what a pickle shares. Sharing it again keeps the document several times smaller than the file.
struct Builder {
    document: Document,
    texts: HashMap<Box<str>, Value>,
    frames: HashMap<FrameItems, Value>,
    /// The items of the containers that are open.
    stack: Vec<Value>,
}

impl Builder {
    fn close(&mut self, kind: Kind, start: usize) -> ReadResult<Value> {
        let items = &self.stack[start..];
        let frame = FrameItems::try_from(items).ok().filter(|_| kind == Kind::Dict);
        let container = match frame.and_then(|frame| self.frames.get(&frame)) {
            Some(&known) => known,
            None => {
                let container = self.document.add_container(kind)?;
                self.document.extend(container, items)?;
                self.frames.extend(frame.map(|frame| (frame, container)));
                container
            }
        };
        self.stack.truncate(start);
        Ok(container)
    }
}

impl<'de> DeserializeSeed<'de> for &mut Builder {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<Value, D::Error> {
        parser.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &mut Builder {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("any value")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::NONE)
    }

    fn visit_bool<E>(self, flag: bool) -> Result<Value, E> {
        Ok(Value::small(flag.into()))
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<Value, E> {
        self.document.add_integer(number.into()).map_err(E::custom)
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<Value, E> {
        self.document.add_integer(number.into()).map_err(E::custom)
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<Value, E> {
        // A tool that knows only floats writes sizes as `512.0`.
        let is_whole = number.fract() == 0.0;
        if is_whole { self.document.add_integer(number as i128) } else { self.document.add_float(number) }
            .map_err(E::custom)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Value, E> {
        if let Some(&known) = self.texts.get(text) {
            return Ok(known);
        }
        let value = self.document.add_text(text.as_bytes()).map_err(E::custom)?;
        self.texts.insert(text.into(), value);
        Ok(value)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        let start = self.stack.len();
        while let Some(item) = items.next_element_seed(&mut *self)? {
            self.stack.push(item);
        }
        self.close(Kind::List, start).map_err(de::Error::custom)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut pairs: A) -> Result<Value, A::Error> {
        let start = self.stack.len();
        while let Some(key) = pairs.next_key_seed(&mut *self)? {
            let value = pairs.next_value_seed(&mut *self)?;
            self.stack.extend([key, value]);
        }
        self.close(Kind::Dict, start).map_err(de::Error::custom)
    }
}

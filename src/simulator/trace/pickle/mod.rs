//! A reader for pickles of plain data, protocols 2 to 5. It has no way to import or call anything.

mod source;

use std::io::Read;

use source::{RUN_BYTES_MAX, Source};

use super::document::{self, Document, Kind, Value};
use super::error::{ReadErrorKind, ReadResult, quoted};
use crate::support::units::Bytes;

/// The first byte of every pickle since protocol 2.
pub const PROTOCOL_OPCODE: u8 = op::PROTO;

/// A snapshot nests seven deep.
const DEPTH_MAX: u8 = 64;
/// PyTorch's C++ writer puts a whole history on the stack at once.
const STACK_VALUES_MAX: usize = 1 << 26;
const MEMO_SLOTS_MAX: usize = 1 << 29;

/// The opcodes, by their names in Python's `pickletools`.
mod op {
    pub const MARK: u8 = b'(';
    pub const EMPTY_TUPLE: u8 = b')';
    pub const STOP: u8 = b'.';
    pub const POP: u8 = b'0';
    pub const POP_MARK: u8 = b'1';
    pub const DUP: u8 = b'2';
    pub const BINBYTES: u8 = b'B';
    pub const SHORT_BINBYTES: u8 = b'C';
    pub const BINFLOAT: u8 = b'G';
    pub const BININT: u8 = b'J';
    pub const BININT1: u8 = b'K';
    pub const BININT2: u8 = b'M';
    pub const NONE: u8 = b'N';
    pub const PERSID: u8 = b'P';
    pub const BINPERSID: u8 = b'Q';
    pub const REDUCE: u8 = b'R';
    pub const BINSTRING: u8 = b'T';
    pub const SHORT_BINSTRING: u8 = b'U';
    pub const BINUNICODE: u8 = b'X';
    pub const EMPTY_LIST: u8 = b']';
    pub const APPEND: u8 = b'a';
    pub const BUILD: u8 = b'b';
    pub const GLOBAL: u8 = b'c';
    pub const DICT: u8 = b'd';
    pub const APPENDS: u8 = b'e';
    pub const BINGET: u8 = b'h';
    pub const INST: u8 = b'i';
    pub const LONG_BINGET: u8 = b'j';
    pub const LIST: u8 = b'l';
    pub const OBJ: u8 = b'o';
    pub const BINPUT: u8 = b'q';
    pub const LONG_BINPUT: u8 = b'r';
    pub const SETITEM: u8 = b's';
    pub const TUPLE: u8 = b't';
    pub const SETITEMS: u8 = b'u';
    pub const EMPTY_DICT: u8 = b'}';
    pub const PROTO: u8 = 0x80;
    pub const NEWOBJ: u8 = 0x81;
    pub const EXT4: u8 = 0x84;
    pub const TUPLE1: u8 = 0x85;
    pub const TUPLE3: u8 = 0x87;
    pub const NEWTRUE: u8 = 0x88;
    pub const NEWFALSE: u8 = 0x89;
    pub const LONG1: u8 = 0x8a;
    pub const LONG4: u8 = 0x8b;
    pub const SHORT_BINUNICODE: u8 = 0x8c;
    pub const BINUNICODE8: u8 = 0x8d;
    pub const BINBYTES8: u8 = 0x8e;
    pub const EMPTY_SET: u8 = 0x8f;
    pub const ADDITEMS: u8 = 0x90;
    pub const FROZENSET: u8 = 0x91;
    pub const NEWOBJ_EX: u8 = 0x92;
    pub const STACK_GLOBAL: u8 = 0x93;
    pub const MEMOIZE: u8 = 0x94;
    pub const FRAME: u8 = 0x95;
    pub const BYTEARRAY8: u8 = 0x96;
}

/// Reads one pickle, up to its `STOP`.
pub fn read(reader: &mut dyn Read) -> ReadResult<Document> {
    let (stack, marks, memo) = Default::default();
    let mut machine = Machine { source: Source::new(reader), document: Document::new(), stack, marks, memo };
    machine.document.root = machine.run()?;
    Ok(machine.document)
}

struct Machine<'a> {
    source: Source<'a>,
    document: Document,
    stack: Vec<Value>,
    /// The stack's height at each open `MARK`.
    marks: Vec<usize>,
    memo: Vec<Value>,
}

impl Machine<'_> {
    fn run(&mut self) -> ReadResult<Value> {
        loop {
            let opcode = self.source.byte()?;
            let value = match opcode {
                op::BINGET => self.source.byte().and_then(|slot| self.recall(slot.into()))?,
                op::LONG_BINGET => self.source.word().and_then(|slot| self.recall(slot))?,
                op::EMPTY_DICT => self.document.add_container(Kind::Dict)?,
                op::EMPTY_LIST | op::EMPTY_TUPLE | op::EMPTY_SET => {
                    self.document.add_container(Kind::List)?
                }
                op::BININT1 => Value::small(self.source.byte()?.into()),
                op::BININT2 => Value::small(u16::from_le_bytes(self.source.array()?)),
                op::BININT => self.document.add_integer(i32::from_le_bytes(self.source.array()?).into())?,
                op::LONG1 => self.source.byte().and_then(|count| self.integer(count.into()))?,
                op::LONG4 => self.source.word().and_then(|count| self.integer(count.into()))?,
                op::BINFLOAT => self.document.add_float(f64::from_be_bytes(self.source.array()?))?,
                op::NONE => Value::NONE,
                op::NEWTRUE => Value::small(1),
                op::NEWFALSE => Value::small(0),
                op::SHORT_BINUNICODE | op::SHORT_BINSTRING | op::SHORT_BINBYTES => {
                    self.source.byte().and_then(|count| self.text(count.into()))?
                }
                op::BINUNICODE | op::BINSTRING | op::BINBYTES => {
                    self.source.word().and_then(|count| self.text(count.into()))?
                }
                op::BINUNICODE8 | op::BINBYTES8 | op::BYTEARRAY8 => {
                    self.source.array().and_then(|count| self.text(u64::from_le_bytes(count)))?
                }
                op::TUPLE1..=op::TUPLE3 => {
                    self.collect(Kind::List, self.below_top(usize::from(opcode - op::TUPLE1) + 1)?)?
                }
                op::TUPLE | op::LIST | op::FROZENSET => {
                    self.close_mark().and_then(|start| self.collect(Kind::List, start))?
                }
                op::DICT => self.close_mark().and_then(|start| self.collect(Kind::Dict, start))?,
                op::DUP => self.top()?,
                op::STOP => return self.top(),
                _ => {
                    self.run_without_result(opcode)?;
                    continue;
                }
            };
            if self.stack.len() == STACK_VALUES_MAX {
                return Err(document::too_many_objects());
            }
            self.stack.push(value);
        }
    }

    #[inline(always)]
    fn run_without_result(&mut self, opcode: u8) -> ReadResult<()> {
        match opcode {
            op::MEMOIZE => self.remember(self.memo.len()),
            op::BINPUT => self.source.byte().and_then(|slot| self.remember(slot.into())),
            op::LONG_BINPUT => self.source.word().and_then(|slot| self.remember(slot as usize)),
            op::MARK if self.marks.len() == usize::from(DEPTH_MAX) => Err(too_deep()),
            op::MARK => {
                self.marks.push(self.stack.len());
                Ok(())
            }
            op::APPEND => self.fill(Kind::List, self.below_top(1)?),
            op::SETITEM => self.fill(Kind::Dict, self.below_top(2)?),
            op::APPENDS | op::ADDITEMS => self.close_mark().and_then(|start| self.fill(Kind::List, start)),
            op::SETITEMS => self.close_mark().and_then(|start| self.fill(Kind::Dict, start)),
            op::POP => self.below_top(1).map(|height| self.stack.truncate(height)),
            op::POP_MARK => self.close_mark().map(|height| self.stack.truncate(height)),
            op::FRAME => self.source.take(8).map(drop),
            op::PROTO => match self.source.byte()? {
                2..=5 => Ok(()),
                protocol => Err(corrupt(&format!("it claims protocol {protocol}, and 2 to 5 are read"))),
            },
            _ => Err(self.refuse(opcode)),
        }
    }

    #[cold]
    fn refuse(&mut self, opcode: u8) -> ReadErrorKind {
        let name = match (opcode, self.stack.as_slice()) {
            (op::GLOBAL | op::INST, _) => format!("{}.{}", self.source.line(), self.source.line()),
            (op::STACK_GLOBAL, &[.., module, name]) => {
                [module, name].map(|part| self.document.text(part).unwrap_or("?")).join(".")
            }
            (op::REDUCE | op::BUILD | op::OBJ | op::NEWOBJ..=op::EXT4 | op::NEWOBJ_EX, _) => {
                return ReadErrorKind::NotPlainData("builds a Python object".to_owned());
            }
            (op::PERSID | op::BINPERSID, _) => {
                return ReadErrorKind::NotPlainData("refers to stored tensors".to_owned());
            }
            _ => return corrupt(&format!("byte {opcode:#04x} is no opcode of plain data")),
        };
        ReadErrorKind::NotPlainData(format!("names the class or function {}", quoted(&name)))
    }

    #[inline]
    fn integer(&mut self, byte_count: u64) -> ReadResult<Value> {
        let bytes = self.source.take(run_bytes(byte_count)?)?;
        let sign = bytes.last().map_or(0, |&last| i128::from(last as i8 >> 7));
        match bytes.len() {
            ..=16 => {
                self.document.add_integer(bytes.iter().rfold(sign, |high, &b| high << 8 | i128::from(b)))
            }
            _ => Ok(Value::HUGE),
        }
    }

    fn text(&mut self, byte_count: u64) -> ReadResult<Value> {
        self.document.add_text(self.source.take(run_bytes(byte_count)?)?)
    }

    #[inline(always)]
    fn recall(&self, slot: u32) -> ReadResult<Value> {
        self.memo
            .get(slot as usize)
            .copied()
            .ok_or_else(|| corrupt("it refers to an object that it never stored"))
    }

    #[inline(always)]
    fn remember(&mut self, slot: usize) -> ReadResult<()> {
        // Writers count up from 0 or 1. Honouring a wild slot would cost memory for nothing.
        let value = self.top()?;
        match slot.checked_sub(self.memo.len()) {
            None => self.memo[slot] = value,
            Some(0) if slot >= MEMO_SLOTS_MAX => return Err(document::too_many_objects()),
            Some(0) => self.memo.push(value),
            Some(1) => self.memo.extend([Value::NONE, value]),
            Some(_) => return Err(corrupt("it numbers its objects out of order")),
        }
        Ok(())
    }

    #[inline(always)]
    fn top(&self) -> ReadResult<Value> {
        self.stack.last().copied().ok_or_else(underflow)
    }

    /// The stack's height without its top `count` values.
    fn below_top(&self, count: usize) -> ReadResult<usize> {
        self.stack.len().checked_sub(count).ok_or_else(underflow)
    }

    fn close_mark(&mut self) -> ReadResult<usize> {
        self.marks.pop().filter(|&height| height <= self.stack.len()).ok_or_else(underflow)
    }

    /// Moves the values from `start` up into a new container.
    fn collect(&mut self, kind: Kind, start: usize) -> ReadResult<Value> {
        let container = self.document.add_container(kind)?;
        self.move_into(container, start)?;
        Ok(container)
    }

    /// Moves the values from `start` up into the container just below them.
    fn fill(&mut self, kind: Kind, start: usize) -> ReadResult<()> {
        match self.stack[..start].last() {
            Some(&container) if container.kind() == kind => self.move_into(container, start),
            _ => Err(corrupt("it adds items to something that cannot hold them")),
        }
    }

    fn move_into(&mut self, container: Value, start: usize) -> ReadResult<()> {
        let items = &self.stack[start..];
        if container.kind() == Kind::Dict && !items.len().is_multiple_of(2) {
            return Err(corrupt("a key has no value"));
        }
        if self.document.extend(container, items)? > DEPTH_MAX {
            return Err(too_deep());
        }
        self.stack.truncate(start);
        Ok(())
    }
}

#[inline]
fn run_bytes(count: u64) -> ReadResult<usize> {
    usize::try_from(count).ok().filter(|&count| count <= RUN_BYTES_MAX).ok_or_else(|| {
        let (found, limit) = (Bytes(count), Bytes(RUN_BYTES_MAX as u64));
        ReadErrorKind::TooLarge(format!("the pickle holds a string of {found}, and the limit is {limit}"))
    })
}

#[cold]
fn corrupt(cause: &str) -> ReadErrorKind {
    ReadErrorKind::Malformed(format!("the pickle is corrupt: {cause}"))
}

#[cold]
fn underflow() -> ReadErrorKind {
    corrupt("it uses a value that it never made")
}

#[cold]
fn too_deep() -> ReadErrorKind {
    ReadErrorKind::TooLarge(format!("the pickle is nested more than {DEPTH_MAX} levels deep"))
}

//! The three CSV formats: a list of operations, RMM's log and MiniMalloc's problems.

mod rows;

use std::collections::HashMap;
use std::io::Read;

use rows::{Column, Header, ID, Table};

use super::builder::ProgramBuilder;
use super::error::{ReadErrorKind, ReadResult, quoted};
use super::history::{Action, BufferId, Event, Trace};
use super::stacks::StackId;

const OPERATION: Column = &["op", "operation", "action"];
const SIZE: Column = &["size", "bytes", "sizebytes"];
const STREAM: Column = &["stream"];
const LABEL: Column = &["label"];
const POINTER: Column = &["pointer"];
const LOWER: Column = &["lower"];
const UPPER: Column = &["upper"];

type Reader = fn(Table, &mut ProgramBuilder) -> ReadResult<()>;

/// The columns that mark each format.
const FORMATS: [(&[Column], Reader); 3] = [
    (&[OPERATION, POINTER, SIZE], read_rmm_log),
    (&[OPERATION, ID, SIZE], read_operations),
    (&[LOWER, UPPER, SIZE], read_lifetimes),
];

/// Finds the header of one of the formats near the top of a text.
pub fn find_header(head: &[u8]) -> Option<Header> {
    Header::find(head, &FORMATS.map(|format| format.0))
}

/// The one column for want of which one of the first lines is no header. Further down, such a line is a table in a log.
pub fn missing_column(head: &[u8]) -> Option<&'static str> {
    let top_bytes = head.split_inclusive(|&byte| byte == b'\n').take(3).map(<[u8]>::len).sum();
    let mut choices =
        FORMATS.iter().flat_map(|(columns, _)| columns.iter().map(move |column| (columns, column)));
    let is_missing = |&(columns, missing): &(&&[Column], &Column)| {
        let others = Vec::from_iter(columns.iter().copied().filter(|column| column != missing));
        Header::find(&head[..top_bytes], &[&others]).is_some()
    };
    choices.rfind(is_missing).map(|(_, column)| column[0])
}

/// Reads the text whose header that is.
pub fn read(header: Header, text: &mut dyn Read) -> ReadResult<Trace> {
    let (columns, reader) = FORMATS[header.format];
    let mut program = ProgramBuilder::default();
    reader(Table { header, text }, &mut program)?;
    Ok(Trace { is_from_rmm: columns.contains(&POINTER), ..program.finish()? })
}

fn read_operations(table: Table, program: &mut ProgramBuilder) -> ReadResult<()> {
    let [operation, id, size, stream, label] =
        [OPERATION, ID, SIZE, STREAM, LABEL].map(|c| table.header.position(c));
    let mut live: HashMap<String, BufferId> = HashMap::new();
    let mut streams: HashMap<String, u64> = HashMap::new();
    table.for_each_row(|row| {
        let id = row.text(id);
        let fault = |cause: &str| ReadErrorKind::Malformed(format!("buffer {} {cause}", quoted(&id)));
        let unknown = || fault("is not live: it was never allocated, or is freed already");
        let next_handle = streams.len() as u64 + 1;
        let stream = match row.text(stream).to_lowercase() {
            name if matches!(name.as_str(), "" | "0" | "default") => 0,
            name => *streams.entry(name).or_insert(next_handle),
        };
        match row.text(operation).to_ascii_lowercase().replace([' ', '-'], "_").as_str() {
            "alloc" | "allocate" | "malloc" => {
                if id.is_empty() {
                    return Err(ReadErrorKind::Malformed("an allocation needs an id".to_owned()));
                }
                let label = program.label(&row.text(label));
                let buffer = program.allocate(row.size(size)?, stream, label)?;
                live.insert(id.to_string(), buffer).map_or(Ok(()), |_| Err(fault("is allocated twice")))
            }
            "free" => program.free(live.remove(id.as_ref()).ok_or_else(unknown)?),
            "record_stream" => program.record_stream(*live.get(id.as_ref()).ok_or_else(unknown)?, stream),
            "empty_cache" => program.empty_cache(),
            other => Err(ReadErrorKind::Malformed(format!(
                "{} is not an operation; use alloc, free, record_stream or empty_cache",
                quoted(other)
            ))),
        }
    })
}

fn read_rmm_log(table: Table, program: &mut ProgramBuilder) -> ReadResult<()> {
    let [action, pointer, size, stream] =
        [OPERATION, POINTER, SIZE, STREAM].map(|c| table.header.position(c));
    let hex = |text: &str| match text.to_ascii_lowercase().as_str() {
        "" | "(nil)" => Some(0),
        text => u64::from_str_radix(text.trim_start_matches("0x"), 16).ok(),
    };
    let device = &mut program.device;
    // Several threads write the log, so an address can be handed out again before its free is written.
    let mut live: HashMap<u64, Vec<BufferId>> = HashMap::new();
    table.for_each_row(|row| {
        let event = Event {
            address: row.parse(pointer, "a pointer", hex)?,
            bytes: row.size(size)?,
            stream: device.stream(row.parse(stream, "a stream handle", hex)?)?,
            ..Event::new(Action::Alloc)
        };
        match row.text(action).to_ascii_lowercase().as_str() {
            "allocate" | "free" if event.address == 0 => Ok(()),
            "allocate" => {
                device.allocate(event).map(|buffer| live.entry(event.address).or_default().push(buffer))
            }
            "free" => {
                let known = live.get_mut(&event.address).filter(|buffers| !buffers.is_empty());
                let buffer =
                    known.map_or_else(|| device.add_older(&event), |buffers| Ok(buffers.swap_remove(0)))?;
                let free = device.event_for(Action::FreeCompleted, buffer);
                if free.stream != event.stream {
                    device.push(Event { action: Action::RecordStream, stream: event.stream, ..free })?;
                }
                device.push(free)
            }
            "allocate failure" => device.push(Event { action: Action::OutOfMemory, address: 0, ..event }),
            other => Err(ReadErrorKind::Malformed(format!(
                "{} is not one of RMM's actions: allocate, free or allocate failure",
                quoted(other)
            ))),
        }
    })
}

/// Each row is a buffer that is live for `lower <= t < upper`.
fn read_lifetimes(table: Table, program: &mut ProgramBuilder) -> ReadResult<()> {
    let [id, lower, upper, size] = [ID, LOWER, UPPER, SIZE].map(|column| table.header.position(column));
    let mut sizes_bytes = Vec::new();
    // Time, whether it is the start, and row: at one time, frees sort before allocations.
    let mut edges: Vec<(i64, bool, usize)> = Vec::new();
    table.for_each_row(|row| {
        if ["total", "totals", "sum"].contains(&row.text(id).to_ascii_lowercase().as_str()) {
            return Err(ReadErrorKind::Malformed(
                "it looks like a row of totals; remove or rename it".to_owned(),
            ));
        }
        let (start, end, bytes) = (row.integer(lower)?, row.integer(upper)?, row.size(size)?);
        if end < start {
            return Err(ReadErrorKind::Malformed(format!(
                "`upper` is {end}, which is before `lower`, {start}"
            )));
        }
        if end > start {
            edges.extend([(start, true, sizes_bytes.len()), (end, false, sizes_bytes.len())]);
            sizes_bytes.push(bytes);
        }
        Ok(())
    })?;
    edges.sort_unstable();
    let mut buffers = vec![0; sizes_bytes.len()];
    for (_, is_start, row) in edges {
        if is_start {
            buffers[row] = program.allocate(sizes_bytes[row], 0, StackId::NONE)?;
        } else {
            program.free(buffers[row])?;
        }
    }
    Ok(())
}

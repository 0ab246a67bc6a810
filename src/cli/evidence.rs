//! Reading files that may be either logs or traces.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::Path;

use anyhow::Context;

use super::input::load_trace;
use super::progress;
use crate::diagnosis::message::Log;
use crate::simulator::trace::{Contents, ReadErrorKind, Trace};

pub enum Evidence {
    /// With the name to show for it.
    Log(String, Log),
    Trace(Trace),
}

pub fn name_of(path: &Path) -> String {
    if path == Path::new("-") { "standard input".to_owned() } else { path.display().to_string() }
}

pub fn load_evidence(path: &Path) -> anyhow::Result<Evidence> {
    if path == Path::new("-") {
        return read(io::stdin().lock(), name_of(path)).context(name_of(path));
    }
    if !path.exists() {
        // People also give the message itself as the argument.
        let log = Log::read(path.as_os_str().as_encoded_bytes())?;
        let is_message =
            log.message_count > 0 || path.to_string_lossy().contains(' ') && !log.messages.is_empty();
        return if is_message {
            Ok(Evidence::Log("the argument".to_owned(), log))
        } else {
            load_trace(path).map(Evidence::Trace)
        };
    }
    let file = File::open(path).context(name_of(path))?;
    let bar = progress::bar("reading", file.metadata().context(name_of(path))?.len());
    read(bar.wrap_read(file), name_of(path)).context(name_of(path))
}

fn read(source: impl Read, name: String) -> Result<Evidence, ReadErrorKind> {
    Ok(match Contents::read(source)? {
        Contents::Trace(trace) => Evidence::Trace(*trace),
        Contents::Text(text) => Evidence::Log(name, Log::read(BufReader::new(text))?),
    })
}

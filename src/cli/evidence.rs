//! Reading a file that may be either a log or a trace.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::Path;

use anyhow::Context;

use super::input::load_trace;
use super::progress;
use crate::diagnosis::message::Log;
use crate::simulator::trace::{ReadErrorKind, Trace, is_binary};

/// Enough to find a CSV's header, and to tell text from other bytes.
const HEAD_BYTES: u64 = 8192;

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

fn read(mut source: impl Read, name: String) -> Result<Evidence, ReadErrorKind> {
    let mut head = Vec::new();
    source.by_ref().take(HEAD_BYTES).read_to_end(&mut head)?;
    if head.len() < HEAD_BYTES as usize && head.trim_ascii().is_empty() {
        return Err(ReadErrorKind::Empty);
    }
    // Logs that several processes write get a stray zero now and then.
    let looks_like_text = head.iter().filter(|&&byte| byte < b'\t').count() <= head.len() / 50;
    let is_log = !is_binary(&head)
        && looks_like_text
        && matches!(Trace::read(&head[..]), Err(ReadErrorKind::NotATrace(_)));
    let whole = head.chain(source);
    Ok(if is_log {
        Evidence::Log(name, Log::read(BufReader::new(whole))?)
    } else {
        Evidence::Trace(Trace::read(whole)?)
    })
}

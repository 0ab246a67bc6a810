//! Why a file could not be read as a trace.

use std::io;
use std::path::PathBuf;

/// A [`ReadErrorKind`] with the file that it concerns.
#[derive(Debug, thiserror::Error)]
#[error("{}: {kind}", path.display())]
pub struct ReadError {
    /// The file.
    pub path: PathBuf,
    /// The cause.
    pub kind: ReadErrorKind,
}

/// What is wrong with a file.
#[derive(Debug, thiserror::Error)]
pub enum ReadErrorKind {
    /// The system could not read it.
    #[error("{0}")]
    Io(io::Error),
    /// It has no bytes.
    #[error("the file is empty")]
    Empty,
    /// It stops in the middle.
    #[error("the file is truncated: it ends in the middle of its data")]
    Truncated,
    /// It is some other kind of file.
    #[error("not a trace: {0}")]
    NotATrace(String),
    /// It is a pickle that would import or call something.
    #[error(
        "the pickle {0}, and only plain data is read, so nothing was run. A memory snapshot from \
         torch.cuda.memory._dump_snapshot() is plain data; a model checkpoint is not"
    )]
    NotPlainData(String),
    /// It is past a stated limit.
    #[error("{0}")]
    TooLarge(String),
    /// It is the right kind of file with wrong contents.
    #[error("{0}")]
    Malformed(String),
}

impl ReadErrorKind {
    /// Says where in the file a fault of its contents lies.
    pub(super) fn at(self, place: impl std::fmt::Display) -> Self {
        match self {
            Self::Malformed(cause) => Self::Malformed(format!("{place}: {cause}")),
            Self::TooLarge(cause) => Self::TooLarge(format!("{place}: {cause}")),
            other => other,
        }
    }
}

impl From<io::Error> for ReadErrorKind {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::UnexpectedEof => Self::Truncated,
            io::ErrorKind::FileTooLarge => Self::TooLarge(error.to_string()),
            _ => Self::Io(error),
        }
    }
}

pub(super) type ReadResult<T> = Result<T, ReadErrorKind>;

/// A piece of the file, made short and printable for a message.
pub(super) fn quoted(text: &str) -> String {
    const CHARS_MAX: usize = 60;
    let shown: String = text.chars().take(CHARS_MAX).collect();
    let ellipsis = if shown.len() < text.len() { "..." } else { "" };
    format!("`{}{ellipsis}`", shown.escape_debug())
}

//! The page that PyTorch's viewer writes, which holds the snapshot's pickle in base64.

use std::io::{self, BufRead, BufReader, ErrorKind, Read};

use base64::prelude::BASE64_STANDARD;
use base64::read::DecoderReader;

use super::document::Document;
use super::error::{ReadErrorKind, ReadResult};
use super::pickle;

/// The name of the page's list of files.
pub const MARK: &str = "local_files";
const KEY: &[u8] = b"base64\"";
/// The key is within the page's first few lines.
const SEARCH_BYTES_MAX: u64 = 1 << 20;

pub fn read(page: &mut dyn Read) -> ReadResult<Document> {
    let mut top = BufReader::new(page).take(SEARCH_BYTES_MAX);
    let mut piece = Vec::new();
    while piece != KEY {
        piece.clear();
        if top.read_until(b'"', &mut piece)? == 0 {
            return Err(ReadErrorKind::NotATrace(
                "it is the viewer's page with no snapshot in it".to_owned(),
            ));
        }
    }
    top.skip_until(b'"')?;
    let mut pickled = DecoderReader::new(UpToQuote(top.into_inner()), &BASE64_STANDARD);
    pickle::read(&mut pickled).map_err(|error| match error {
        ReadErrorKind::Io(cause) if cause.kind() == ErrorKind::InvalidData => {
            ReadErrorKind::Malformed(format!("the snapshot in the page is damaged: {cause}"))
        }
        other => other,
    })
}

struct UpToQuote<R>(R);

impl<R: BufRead> Read for UpToQuote<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let available = self.0.fill_buf()?;
        if available.is_empty() {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        let available = &available[..available.len().min(buffer.len())];
        let count = available.iter().position(|&byte| byte == b'"').unwrap_or(available.len());
        buffer[..count].copy_from_slice(&available[..count]);
        self.0.consume(count);
        Ok(count)
    }
}

//! Cuts a settings string, as people type and paste it, into keys and values.

use super::options::OptionSpec;
use crate::support::units::unit_bytes;

const TEXT_BYTES_MAX: usize = 4096;
/// Words that begin the command after `VARIABLE=settings`.
const COMMANDS: [&str; 7] = ["&&", "python", "torchrun", "accelerate", "deepspeed", "cudapool", "./"];

/// The keys and values in `text`, in order. A key may be unknown, and a value empty.
pub(super) fn pairs(text: &str) -> Result<Vec<(String, String)>, String> {
    if text.len() > TEXT_BYTES_MAX {
        return Err(format!("the settings are longer than {TEXT_BYTES_MAX} bytes"));
    }
    let text = without_decoration(text);
    let assigned = assigned_value(&text);
    let mut words = words(assigned.unwrap_or(&text)).into_iter().peekable();
    let mut pairs = Vec::new();
    while let Some(key) = words.next() {
        if assigned.is_some() && !pairs.is_empty() && COMMANDS.iter().any(|command| key.starts_with(command))
        {
            break;
        }
        let mut value =
            words.next_if(|word| OptionSpec::named(word).is_none()).unwrap_or_default().to_owned();
        // Digits cannot begin a key, so `0,8` and `24,000` stay one value, to be refused whole.
        while let Some(digits) = words.next_if(|word| word.starts_with(|c: char| c.is_ascii_digit())) {
            value = format!("{value},{digits}");
        }
        value.extend(words.next_if(|word| *word == "%" || unit_bytes(word).is_some()));
        // A full stop comes along when the value is copied from the end of a sentence.
        pairs.push((key.to_owned(), value.strip_suffix('.').unwrap_or(&value).to_owned()));
    }
    Ok(pairs)
}

/// Drops comments, quotes and escapes, and turns full-width punctuation into ASCII.
fn without_decoration(text: &str) -> String {
    let lines = text.lines().map(|line| line.split('#').next().unwrap_or_default());
    let plain = |c| match c {
        '\\' | '\u{feff}' | '\u{200b}' => None,
        '"' | '\'' | '`' | '“' | '”' | '‘' | '’' | '(' | ')' | '{' | '}' => Some(' '),
        '：' => Some(':'),
        '，' | '；' => Some(','),
        other => Some(other),
    };
    lines.flat_map(|line| line.chars().filter_map(plain).chain(['\n'])).collect()
}

/// What follows the variable's name in `export PYTORCH_CUDA_ALLOC_CONF=...`, `os.environ[...] = ...` and the like.
fn assigned_value(text: &str) -> Option<&str> {
    const NAME_END: &str = "_alloc_conf";
    let (before, rest) = text.split_at(text.to_ascii_lowercase().find(NAME_END)?);
    let drops_a_setting = words(before).into_iter().any(|word| OptionSpec::named(word).is_some());
    (!drops_a_setting).then(|| rest[NAME_END.len()..].trim_start_matches([' ', ']']))
}

/// Splits at every separator that is not inside square brackets.
fn words(text: &str) -> Vec<&str> {
    let mut in_list = false;
    let separates = |c: char| {
        in_list = c == '[' || (in_list && c != ']');
        !in_list && (c.is_whitespace() || matches!(c, ',' | ';' | ':' | '='))
    };
    text.split(separates).filter(|word| !word.is_empty()).collect()
}

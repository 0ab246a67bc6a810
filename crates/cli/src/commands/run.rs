//! `cudapool run`: starts a program whose Python processes switch PyTorch to cudapool.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::{self, Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};
use cudapool::Config;
use cudapool::front_ends::channel::job::LISTEN_VARIABLE;
use cudapool::front_ends::channel::to_watcher::WATCHER_VARIABLE;
use cudapool::front_ends::{RECEIVERS_VARIABLE, record_path};

use super::exit::Exit;
use super::run_watcher;

/// Run a PyTorch job or a Rust program on cudapool, with no change to its code
///
/// Every Python process that the command starts, such as torchrun's workers, switches when it imports torch.
/// At the end, a line for each device gives its peaks, its waste and its time in the driver. The job replaces this
/// process, so its signals and its exit code are its own.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  cudapool run -- torchrun --nproc-per-node 8 train.py")]
pub struct Arguments {
    /// Record the job with its Python stacks, for `explain` and `compare`. Each rank adds its number to the name,
    /// and an out-of-memory error writes a file of its own
    #[arg(long, value_name = "PATH")]
    record: Option<PathBuf>,
    /// Print no figures and no warning at the end
    #[arg(long, short)]
    quiet: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// Returns only if the program could not be started.
pub fn run(arguments: &Arguments) -> Result<Exit> {
    let (program, rest) = arguments.command.split_first().expect("clap requires a program");
    // Now rather than at the first allocation, which may be many minutes away.
    Config::from_env()?;
    if let Some(option) = option_that_hides_pythonpath(program.as_ref(), rest) {
        bail!(
            "with `{option}` Python would not load cudapool: leave it out, or call cudapool.torch.install()"
        );
    }

    let own_file = std::env::current_exe().context("cannot find this program's own file")?;
    let library = own_file.with_file_name("libcudapool.so");
    let mut command = Command::new(program);
    command.args(rest);
    if let Some(startup) = startup_folder(&own_file).filter(|_| library.exists()) {
        let inherited = std::env::var_os("PYTHONPATH").filter(|path| !path.is_empty());
        let folders = std::iter::once(startup).chain(inherited.iter().flat_map(std::env::split_paths));
        command.env("PYTHONPATH", std::env::join_paths(folders)?).env("CUDAPOOL_LIBRARY", library);
    } else if super::forwarding::is_python(program) {
        bail!(
            "`run` needs the Python package for a Python job, and this copy of the command came without it: \
             install the wheel with pip, then use `python -m cudapool run`"
        );
    }
    super::forwarding::put_first(&mut command, &own_file)?;
    if let Some(path) = &arguments.record {
        let path = writable(path).with_context(|| format!("cannot record to {}", path.display()))?;
        command.env(record_path::RUN_VARIABLE, path);
    }
    for name in [LISTEN_VARIABLE, RECEIVERS_VARIABLE] {
        if std::env::var_os(name).is_none_or(|value| value.is_empty()) {
            command.env(name, "1");
        }
    }
    let watcher =
        (!arguments.quiet || arguments.record.is_some()).then(|| run_watcher::start(arguments.quiet));
    let watcher = watcher.transpose().context("cannot start the process that prints the summary")?;
    command.envs(watcher.iter().map(|address| (WATCHER_VARIABLE, address)));
    let error = command.exec();
    watcher.iter().for_each(|address| run_watcher::dismiss(address));
    Err(error).with_context(|| format!("cannot start {}", program.display()))
}

/// Found out now, and not when a job of days ends.
pub fn writable(path: &Path) -> Result<PathBuf> {
    let absolute = path::absolute(path)?;
    if absolute.is_dir() || path.as_os_str().as_encoded_bytes().ends_with(b"/") {
        bail!("it is a folder; name a file, such as {}", path.join("run.pickle").display());
    }
    cudapool::files::check_writable(&absolute)?;
    Ok(absolute)
}

/// The command is the package's `_native/cudapool`, or a checkout's `target/PROFILE/cudapool`.
pub fn startup_folder(own_file: &Path) -> Option<PathBuf> {
    let above = own_file.parent()?.parent()?;
    let candidates = [above.join("_startup"), above.with_file_name("python").join("cudapool/_startup")];
    candidates.into_iter().find(|folder| folder.join("sitecustomize.py").exists())
}

/// Python's `-E`, `-I` and `-S`, alone or among other letters, before the script.
pub fn option_that_hides_pythonpath<'a>(program: &Path, arguments: &'a [OsString]) -> Option<&'a str> {
    program.file_name()?.to_str().filter(|name| name.starts_with("python"))?;
    let mut words = arguments.iter().map_while(|word| word.to_str());
    loop {
        let word = words.next()?;
        let letters =
            word.strip_prefix('-').filter(|letters| !letters.is_empty() && !letters.starts_with('-'))?;
        // These four take a value: the rest of the word, or else the next one.
        let (flags, valued) = letters.split_at(letters.find(['c', 'm', 'W', 'X']).unwrap_or(letters.len()));
        if flags.contains(['E', 'I', 'S']) {
            return Some(word);
        }
        match valued {
            "W" | "X" => _ = words.next(),
            _ if valued.starts_with(['c', 'm']) => return None,
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_interpreters_own_options_count() {
        for (line, expected) in [
            ("/usr/bin/python3.12 -I train.py", Some("-I")),
            ("python -uE train.py", Some("-uE")),
            ("python -X dev -S train.py", Some("-S")),
            ("python -Wignore::ImportWarning train.py -E 3", None),
            ("python -mIPython -S", None),
            ("python -m train -I", None),
            ("bash -E job.sh", None),
        ] {
            let words: Vec<OsString> = line.split(' ').map(Into::into).collect();
            assert_eq!(option_that_hides_pythonpath(words[0].as_ref(), &words[1..]), expected, "{line}");
        }
    }
}

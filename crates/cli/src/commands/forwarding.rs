//! The part of `cudapool run` for programs that call the driver themselves, as cudarc, candle and Burn do.

use std::collections::BTreeSet;
use std::ffi::{CStr, OsStr, OsString};
use std::fs::{self, File};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{self, Path, PathBuf};
use std::process::Command;
use std::{env, iter};

use aho_corasick::AhoCorasick;
use anyhow::{Context, Result};
use cudapool::front_ends::interpose::FORWARDING_VARIABLE;

/// Python's processes switch by another route. The library would stand aside in them, but need not be there at all.
const PYTHON_LAUNCHERS: [&str; 2] = ["python", "torchrun"];
/// They take the environment to other machines, where the driver may be another file.
const REMOTE_LAUNCHERS: [&str; 5] = ["mpiexec", "mpirun", "sbatch", "srun", "ssh"];
/// Only so much of a script is searched for the programs that it starts.
const SCRIPT_BYTES_MAX: u64 = 64 << 10;
const LIBRARY: &str = "libcudapool_forwarding";
const DRIVER: &str = "libcuda.so.1";
/// The name by which the library depends on the driver, and an empty library that leads on from it to [`DRIVER`].
const ALIAS: &str = "libcudapool_driver.so";
const EMPTY_ALIAS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libcudapool_driver.so"));

pub fn is_python(program: &OsStr) -> bool {
    let name = Path::new(program).file_name().unwrap_or_default().to_string_lossy();
    PYTHON_LAUNCHERS.iter().any(|launcher| name.starts_with(launcher))
}

/// Puts the library beside `own_file` first on the command's search path, as `libcuda.so`.
///
/// Standing in for `libcuda.so.1` too fixes the driver's file for the whole job, so that is done only where it is needed.
pub fn put_first(command: &mut Command, own_file: &Path) -> Result<()> {
    if is_python(command.get_program()) {
        return Ok(());
    }
    let library = own_file.with_file_name(LIBRARY);
    anyhow::ensure!(library.exists(), "{} is missing, which is built with the command", library.display());
    let driver = asks_for_driver(command).then(drivers_file).flatten();
    let folder =
        folder_for(&library, driver.as_deref()).context("cannot make a folder for the interposer")?;

    let inherited = env::var_os("LD_LIBRARY_PATH").filter(|path| !path.is_empty());
    let folders = iter::once(folder).chain(inherited.iter().flat_map(env::split_paths));
    command.env("LD_LIBRARY_PATH", env::join_paths(folders)?).env(FORWARDING_VARIABLE, "1");
    // A driver that is preloaded would be found before any search.
    if let (Some(_), Some(preloaded)) = (driver, env::var_os("LD_PRELOAD"))
        && preloaded.to_string_lossy().contains("libcuda.so")
    {
        command.env("LD_PRELOAD", OsString::from_iter([DRIVER.as_ref(), ":".as_ref(), &*preloaded]));
    }
    Ok(())
}

/// Whether the command is an executable that names [`DRIVER`], or shows by its arguments or its script that it starts
/// one, or cargo, on this machine and with no Python beside it.
fn asks_for_driver(command: &Command) -> bool {
    let Some(program) = executable(command.get_program()) else { return false };
    if mentions(&program, DRIVER) {
        return true;
    }
    let line = || iter::once(command.get_program()).chain(command.get_args());
    let scripts: Vec<_> = line().filter_map(script).collect();
    let texts: Vec<_> = line().map(OsStr::to_string_lossy).collect();
    let texts = texts.iter().map(|text| &**text).chain(scripts.iter().map(|(_, text)| &**text));
    let words =
        texts.flat_map(|text| text.split(|it: char| it.is_whitespace() || "\"'`=;&|(){}".contains(it)));
    let words: BTreeSet<&OsStr> = words.map(OsStr::new).chain(line()).collect();

    let is_among = |word: &OsStr, names: &[&str]| names.iter().any(|name| Path::new(word).ends_with(name));
    let leads_to_driver = |word: &&OsStr| {
        // As in `"$(dirname "$0")/server"`.
        let below = word.to_str().and_then(|word| word.split_once('/')).map(|(_, below)| below);
        let beside = scripts.iter().filter_map(|(file, _)| Some(file.with_file_name(below?)));
        is_among(word, &["cargo"]) || beside.chain(executable(word)).any(|file| mentions(&file, DRIVER))
    };
    !words.iter().any(|word| is_python(word) || is_among(word, &REMOTE_LAUNCHERS))
        && words.iter().any(leads_to_driver)
}

/// The script that a word names, and its lines but for comments.
fn script(word: &OsStr) -> Option<(PathBuf, String)> {
    let (file, mut start) = (executable(word).unwrap_or(word.into()), Vec::new());
    open_regular(&file)?.take(SCRIPT_BYTES_MAX).read_to_end(&mut start).ok()?;
    let text = String::from_utf8_lossy(&start);
    let lines = text.lines().filter(|line| line.starts_with("#!") || !line.trim_start().starts_with('#'));
    (text.starts_with("#!") || file.extension() == Some("sh".as_ref()))
        .then(|| (file, lines.collect::<Vec<_>>().join("\n")))
}

/// Reading a pipe or a device would block, or take the job's input.
fn open_regular(file: &Path) -> Option<File> {
    file.is_file().then(|| File::open(file).ok())?
}

/// Whether a file is machine code with this text in it.
pub fn mentions(file: &Path, text: &str) -> bool {
    let search = || {
        let (mut file, mut magic) = (open_regular(file)?, [0; 4]);
        file.read_exact(&mut magic).ok().filter(|()| &magic == b"\x7fELF")?;
        AhoCorasick::new([text]).ok()?.stream_find_iter(file).next()?.ok()
    };
    search().is_some()
}

fn executable(program: &OsStr) -> Option<PathBuf> {
    let folders = if program.as_bytes().contains(&b'/') { OsString::new() } else { env::var_os("PATH")? };
    let is_executable =
        |file: &PathBuf| file.metadata().is_ok_and(|it| it.is_file() && it.mode() & 0o111 != 0);
    env::split_paths(&folders).map(|folder| folder.join(program)).find(is_executable)
}

/// The file that has `cuInit`, which inside another run is not the one that is opened.
fn drivers_file() -> Option<PathBuf> {
    // SAFETY: the names are C strings, all zeros is a valid `Dl_info`, and the library is never closed.
    unsafe {
        let (driver, mut found) =
            (libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY), std::mem::zeroed());
        let is_found =
            !driver.is_null() && libc::dladdr(libc::dlsym(driver, c"cuInit".as_ptr()), &mut found) != 0;
        fs::canonicalize(OsStr::from_bytes(is_found.then(|| CStr::from_ptr(found.dli_fname))?.to_bytes()))
            .ok()
    }
}

/// It lies in the user's cache, and is named for its contents. With no cache to write to, each run makes its own.
fn folder_for(library: &Path, driver: Option<&Path>) -> io::Result<PathBuf> {
    let fill = |parent: &Path| -> io::Result<_> {
        let new = tempfile::Builder::new().prefix("cudapool-").tempdir_in(parent)?;
        symlink(library, new.path().join("libcuda.so"))?;
        match driver {
            Some(driver) => {
                symlink(library, new.path().join(DRIVER)).and(symlink(driver, new.path().join(ALIAS)))?
            }
            None => fs::write(new.path().join(ALIAS), EMPTY_ALIAS)?,
        }
        Ok(new)
    };
    let in_cache = || {
        let cache = path::absolute(cache_folder()?).ok()?;
        let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one((library, driver));
        let folder = cache.join(format!("interposer-{hash:016x}"));
        if !folder.exists() {
            // Of several jobs that start at once, one wins.
            _ = fs::rename(fs::create_dir_all(&cache).and_then(|()| fill(&cache)).ok()?.path(), &folder);
        }
        folder.join(ALIAS).exists().then_some(folder)
    };
    in_cache().map_or_else(|| Ok(fill(&env::temp_dir())?.keep()), Ok)
}

fn cache_folder() -> Option<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let of_user = || variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    variable("CUDAPOOL_CACHE_DIR").or_else(|| Some(of_user()?.join("cudapool")))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn the_drivers_own_name_is_taken_for_what_starts_a_program_that_names_it() {
        let folder = tempfile::tempdir().unwrap();
        for (name, contents) in [
            ("server", "\x7fELF libcuda.so.1"),
            ("other", "\x7fELF libcuda.so"),
            ("cargo", "\x7fELF"),
            ("start", "#!/bin/sh\n# Once in python\nexec \"$(dirname \"$0\")/server\" --port 80"),
            ("build.sh", "cd /src && cargo run --release"),
            ("train", "#!/bin/sh\n./server; python3 train.py"),
            ("tool", "#!/usr/bin/python3\nrun('cargo')"),
        ] {
            let file = folder.path().join(name);
            fs::write(&file, contents).unwrap();
            fs::set_permissions(file, fs::Permissions::from_mode(0o755)).unwrap();
        }
        for (line, expected) in [
            ("@server train.py python", true),
            ("@other", false),
            ("@cargo run", true),
            ("@start", true),
            ("sh @build.sh", true),
            ("env A=1 @server", true),
            ("env A=1 @other", false),
            ("env srun @server", false),
            ("@train", false),
            ("@tool", false),
        ] {
            let mut words =
                line.split(' ').map(|word| word.replace('@', &format!("{}/", folder.path().display())));
            let mut command = Command::new(words.next().unwrap());
            assert_eq!(asks_for_driver(command.args(words)), expected, "{line}");
        }
    }
}

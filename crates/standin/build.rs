//! Names the library, and gives `absent.rs` each function of `functions.txt` that the source does not define.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::{env, fs};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // With -Bsymbolic, calls between exported functions stay here even when an interposer is loaded.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcuda.so.1,-Bsymbolic");
    println!("cargo::rerun-if-changed=functions.txt");
    println!("cargo::rerun-if-changed=src");

    let mut source = String::new();
    for entry in fs::read_dir("src")? {
        source += &fs::read_to_string(entry?.path())?;
    }
    // Outside comments and strings, a function is named only if it is defined.
    let code = source.lines().flat_map(|line| line.split("//").next().unwrap_or("").split('"').step_by(2));
    let defined: BTreeSet<&str> =
        code.flat_map(|text| text.split(|c: char| !c.is_alphanumeric() && c != '_')).collect();

    let (list, mut out, mut lacking) = (fs::read_to_string("functions.txt")?, String::new(), BTreeSet::new());
    for (kind, names) in
        list.lines().filter(|line| !line.starts_with('#')).filter_map(|line| line.split_once(": "))
    {
        for name in names.split(' ').filter(|name| !defined.contains(name)) {
            match kind.split(' ').collect::<Vec<_>>()[..] {
                ["lacking", code] => {
                    lacking.insert(name);
                    writeln!(out, "lacking!({code}: {name});")
                }
                ["sizing", skipped, size] => {
                    let sizes = match size {
                        "int" => "count: i32",
                        "size" => "bytes: usize",
                        _ => "device: usize, host: usize",
                    };
                    writeln!(out, "sizing!({name}({}) {sizes});", "_ ".repeat(skipped.parse()?))
                }
                _ if name.starts_with("cublas") && !name.starts_with("cublasSet") => {
                    writeln!(out, "blas!({name});")
                }
                _ => writeln!(out, "computing!({name});"),
            }?;
        }
    }
    writeln!(out, "const LACKING: &[&str] = &{:?};", Vec::from_iter(lacking))?;
    Ok(fs::write(env::var("OUT_DIR")? + "/absent.rs", out)?)
}

//! The `cudapool` command. Each subcommand has a file; they translate and print, and hold no policy.

mod compare;
mod estimate;
mod evidence;
mod explain;
#[cfg(unix)]
mod forwarding;
mod gpu_check;
mod input;
mod output;
mod progress;
mod replay_options;
mod report;
#[cfg(unix)]
mod run;
mod run_summary;
mod simulate;
mod supervisor;
mod tune;

use std::ffi::OsString;
use std::io::{self, Write};

use clap::{Parser, Subcommand};

/// How a command ended. Its value is the exit code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Exit {
    Success = 0,
    /// The command worked, and the answer is no: the trace does not fit, or nothing cures it.
    No = 1,
    /// The arguments or a file are at fault. A command reports this by returning an error.
    BadInput = 2,
}

impl Exit {
    fn success_if(condition: bool) -> Self {
        if condition { Self::Success } else { Self::No }
    }
}

/// A CUDA caching allocator's simulator: replays allocation traces with no GPU, to say why a job ran out of
/// memory and which setting cures it.
#[derive(Parser)]
#[command(
    name = "cudapool",
    version,
    after_help = "Exit codes: 0 success, 1 the answer is no (such as: it does not fit), 2 bad arguments or input."
)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    #[cfg(unix)]
    Run(run::Arguments),
    Explain(explain::Arguments),
    Report(report::Arguments),
    Estimate(estimate::Arguments),
    Simulate(simulate::Arguments),
    Compare(compare::Arguments),
    Tune(tune::Arguments),
    GpuCheck(gpu_check::Arguments),
}

impl Command {
    fn run(self) -> anyhow::Result<Exit> {
        match self {
            #[cfg(unix)]
            Self::Run(arguments) => run::run(&arguments),
            Self::Explain(arguments) => explain::run(&arguments),
            Self::Report(arguments) => report::run(&arguments),
            Self::Estimate(arguments) => arguments.run(),
            Self::Simulate(arguments) => simulate::run(&arguments),
            Self::Compare(arguments) => compare::run(&arguments),
            Self::Tune(arguments) => tune::run(&arguments),
            Self::GpuCheck(arguments) => gpu_check::run(&arguments),
        }
    }
}

/// Runs the command line, whose first item is the program's name, and returns the exit code.
pub fn run(command_line: impl IntoIterator<Item = OsString>) -> u8 {
    let arguments = match Arguments::try_parse_from(command_line) {
        Ok(arguments) => arguments,
        Err(help_or_error) => {
            let _ = help_or_error.print();
            return if help_or_error.use_stderr() { Exit::BadInput } else { Exit::Success } as u8;
        }
    };
    let exit = arguments.command.run().unwrap_or_else(|error| {
        let _ = writeln!(io::stderr(), "error: {error:#}");
        Exit::BadInput
    });
    exit as u8
}

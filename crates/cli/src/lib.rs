//! The `anabranch` command: only wiring, flags and output. It is a library so that the end-to-end tests can have Cargo
//! build it for them.

mod client;
mod restore;
mod server;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use crate::client::Failure;

/// The exit code for a mistake in the flags, as clap has it.
const BAD_USAGE: u8 = 2;

/// A partitioned event log with consumer groups.
#[derive(Debug, Parser)]
#[command(name = "anabranch", version)]
enum Command {
    #[command(flatten)]
    Server(server::Command),
    #[command(flatten)]
    Client(client::Command),
    /// Print a script that completes commands and flags in a shell
    Completions {
        /// The shell that will run it
        shell: clap_complete::Shell,
    },
}

/// Runs the command that this process was given.
pub fn main() -> ExitCode {
    let outcome = match Command::try_parse() {
        Ok(Command::Server(command)) => command.run().map_err(Failure::from),
        Ok(Command::Client(command)) => command.run(),
        Ok(Command::Completions { shell }) => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "anabranch", &mut script);
            client::print(script)
        }
        Err(error) => return refuse(&error),
    };
    match outcome {
        Ok(()) | Err(Failure::OutputClosed) => ExitCode::SUCCESS,
        Err(Failure::Error(message)) => {
            client::note(format_args!("error: {message}"));
            ExitCode::FAILURE
        }
    }
}

/// Prints the help that was asked for, or what is wrong with the flags.
fn refuse(error: &clap::Error) -> ExitCode {
    let arguments: Vec<_> =
        std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()).collect();
    if let Some(origin) = arguments.first().and_then(|name| server::variables::blame(name, &arguments, error))
    {
        client::note(format_args!("error: {origin}"));
        return ExitCode::from(BAD_USAGE);
    }
    if !error.use_stderr() || !arguments.first().is_some_and(|name| client::Command::has_subcommand(name)) {
        error.exit();
    }
    client::note(format_args!("error: {}", client::usage::explain(&Command::command(), &arguments, error)));
    ExitCode::from(BAD_USAGE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_flags_are_consistent() {
        Command::command().debug_assert();
    }
}

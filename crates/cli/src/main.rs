//! The `anabranch` binary: only wiring, flags and output.

mod server;

use std::process::ExitCode;

use clap::Parser;

/// A partitioned event log with consumer groups.
#[derive(Debug, Parser)]
#[command(name = "anabranch", version)]
enum Command {
    #[command(flatten)]
    Server(server::Command),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Server(command) => command.run(),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

//! Ctrl-C and SIGTERM: the first asks a command to finish, and the second ends the process.

use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use super::failure::{Context, Result};
use super::output::note;

/// What a shell reports for a process that SIGINT ended.
const INTERRUPTED: i32 = 130;

pub(super) fn stop_requests() -> Result<CancellationToken> {
    let mut interrupt = signal(SignalKind::interrupt()).context("cannot listen for signals")?;
    let mut terminate = signal(SignalKind::terminate()).context("cannot listen for signals")?;
    let stop = CancellationToken::new();
    let requested = stop.clone();
    tokio::spawn(async move {
        loop {
            tokio::select! {
                _ = interrupt.recv() => {}
                _ = terminate.recv() => {}
            }
            if requested.is_cancelled() {
                note("error: interrupted again before it could finish");
                std::process::exit(INTERRUPTED);
            }
            requested.cancel();
        }
    });
    Ok(stop)
}

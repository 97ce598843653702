//! What every server process does around its services: health, the ready line, signals and stopping.

use std::sync::Arc;

use anabranch_api::{Error, ErrorCode, Result};
use anabranch_node::Services;
use anabranch_server::tls::Tls;
use anabranch_server::{HostCheck, Pages, Readiness, bind, serve_http};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};

use super::addresses::local_address;
pub(super) use super::logging::Logging;

/// What a server's start-up adds to.
#[derive(Debug, Default)]
pub(super) struct Process {
    pub(super) services: Services,
    /// Where health and metrics are served.
    pub(super) http_address: Option<String>,
    pub(super) pages: Pages,
}

/// Runs a server. `start` starts its services, and returns the line to print once they are ready.
pub(super) fn serve(
    http_listen: Option<&str>,
    http_tls: Option<Arc<Tls>>,
    is_expected_host: HostCheck,
    start: impl AsyncFnOnce(&mut Process) -> Result<String>,
) -> Result<()> {
    let failed = |error| Error::new(ErrorCode::Internal, format!("cannot start: {error}"));
    // The soft limit is low only for the sake of programs that use `select`.
    let limit = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit, maximum: limit });

    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build().map_err(failed)?;
    let outcome = runtime.block_on(async {
        let mut interrupt = signal(SignalKind::interrupt()).map_err(failed)?;
        let mut terminate = signal(SignalKind::terminate()).map_err(failed)?;
        let mut signalled = async || drop(futures_util::future::select(Box::pin(interrupt.recv()), Box::pin(terminate.recv())).await);
        let mut process = Process::default();
        let readiness = Readiness::default();
        if let Some(address) = http_listen {
            let socket = bind(address, "--http-listen").await?;
            process.http_address = Some(local_address(&socket)?.to_string());
            tokio::spawn(serve_http(socket, http_tls, readiness.clone(), process.pages.clone(), is_expected_host));
        }
        let run = async {
            let ready_line = start(&mut process).await?;
            readiness.set(true);
            super::logging::announce(&ready_line);
            process.services.one_failed().await;
            Ok(())
        };
        let outcome: Result<()> = tokio::select! {
            outcome = run => outcome,
            () = signalled() => Ok(()),
        };
        readiness.set(false);
        tokio::select! {
            stopped = process.services.stop() => outcome.and(stopped),
            () = signalled() => Err(Error::new(ErrorCode::Closed, "stopped without cleaning up, at a second signal")),
        }
    });
    // Recovery may still be running on a blocking thread, and is safe to cut short.
    runtime.shutdown_background();
    outcome
}

//! What every server process does around its services: health, the ready line, signals and stopping.

use anabranch_api::{Error, ErrorCode, Result};
use anabranch_service::{HostCheck, Pages, Readiness, Running, bind, serve_http};
use futures_util::future::select_all;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use super::addresses::local_address;
pub(super) use super::logging::Logging;

/// The services of this process, in the order in which they started.
#[derive(Debug, Default)]
pub(super) struct Services {
    running: Vec<Running>,
    /// Where health and metrics are served.
    pub(super) http_address: Option<String>,
    pub(super) pages: Pages,
}

impl Services {
    pub(super) async fn start<F: Future<Output = Result<Running>>>(
        &mut self,
        start: impl FnOnce(CancellationToken) -> F,
    ) -> Result<()> {
        self.running.push(start(CancellationToken::new()).await?);
        Ok(())
    }

    /// Returns when a service has begun to stop by itself.
    async fn one_failed(&self) {
        select_all(self.running.iter().map(|service| Box::pin(service.shutdown().cancelled()))).await;
    }

    /// Stops the last one first, since it may need the others to say goodbye to.
    async fn stop(&mut self) -> Result<()> {
        let mut outcome = Ok(());
        for service in self.running.iter_mut().rev() {
            service.shutdown().cancel();
            outcome = outcome.and(service.wait().await);
        }
        outcome
    }
}

/// Runs a server. `start` starts its services, and returns the line to print once they are ready.
pub(super) fn serve(
    http_listen: Option<&str>,
    is_expected_host: HostCheck,
    start: impl AsyncFnOnce(&mut Services) -> Result<String>,
) -> Result<()> {
    let failed = |error| Error::new(ErrorCode::Internal, format!("cannot start: {error}"));
    // The soft limit is low only for the sake of programs that use `select`.
    let limit = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit, maximum: limit });

    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build().map_err(failed)?;
    let outcome = runtime.block_on(async {
        let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt()).map_err(failed)?, signal(SignalKind::terminate()).map_err(failed)?);
        let mut signalled = async || drop(futures_util::future::select(Box::pin(interrupt.recv()), Box::pin(terminate.recv())).await);
        let (mut services, readiness) = (Services::default(), Readiness::default());
        if let Some(address) = http_listen {
            let socket = bind(address, "--http-listen").await?;
            services.http_address = Some(local_address(&socket)?.to_string());
            tokio::spawn(serve_http(socket, readiness.clone(), services.pages.clone(), is_expected_host));
        }
        let run = async {
            let ready_line = start(&mut services).await?;
            readiness.set(true);
            super::logging::announce(&ready_line);
            services.one_failed().await;
            Ok(())
        };
        let outcome: Result<()> = tokio::select! {
            outcome = run => outcome,
            () = signalled() => Ok(()),
        };
        readiness.set(false);
        tokio::select! {
            stopped = services.stop() => outcome.and(stopped),
            () = signalled() => Err(Error::new(ErrorCode::Closed, "stopped without cleaning up, at a second signal")),
        }
    });
    // Recovery may still be running on a blocking thread, and is safe to cut short.
    runtime.shutdown_background();
    outcome
}

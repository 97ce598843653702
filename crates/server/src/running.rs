//! A started service: its long-lived tasks, which stop together.

use anabranch_api::{Error, ErrorCode, Result};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

/// The tasks of one service. Each watches the shutdown token, and one that fails cancels it.
/// Dropping this aborts them.
#[derive(Debug)]
pub struct Running {
    tasks: JoinSet<Result<()>>,
    shutdown: CancellationToken,
}

impl Running {
    pub fn new(shutdown: CancellationToken) -> Self {
        Self { tasks: JoinSet::new(), shutdown }
    }

    pub fn shutdown(&self) -> &CancellationToken {
        &self.shutdown
    }

    /// Runs a task that ends by itself, after cleaning up, once the shutdown token is cancelled.
    pub fn spawn(&mut self, task: impl Future<Output = Result<()>> + Send + 'static) {
        let shutdown = self.shutdown.clone();
        self.tasks.spawn(async move { task.await.inspect_err(|_| shutdown.cancel()) });
    }

    /// As [`spawn`](Self::spawn), on a thread and runtime of its own, where no other task can keep it waiting. The task
    /// is made on that thread, so it need not be `Send`.
    pub fn spawn_apart(&mut self, name: &str, task: impl AsyncFnOnce() -> Result<()> + Send + 'static) {
        let (mut sender, outcome) = tokio::sync::oneshot::channel();
        let failed = |error: std::io::Error| {
            Error::new(ErrorCode::Internal, format!("cannot start a thread: {error}"))
        };
        let run = move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(failed);
            let outcome = runtime.and_then(|runtime| {
                let outcome = runtime.block_on(async {
                    tokio::select! {
                        outcome = task() => outcome,
                        () = sender.closed() => Ok(()),
                    }
                });
                // A name lookup that hangs must not hold up the end.
                runtime.shutdown_background();
                outcome
            });
            let _ = sender.send(outcome);
        };
        let started = std::thread::Builder::new().name(name.to_owned()).spawn(run).map_err(failed);
        self.spawn(async move {
            started?;
            outcome.await.unwrap_or_else(|_| Err(Error::new(ErrorCode::Internal, "a thread has panicked")))
        });
    }

    /// Runs a task that has nothing to clean up, and is dropped at shutdown.
    pub fn spawn_until_shutdown(&mut self, task: impl Future<Output = Result<()>> + Send + 'static) {
        let shutdown = self.shutdown.clone();
        self.spawn(async move { shutdown.run_until_cancelled_owned(task).await.unwrap_or(Ok(())) });
    }

    /// Waits for every task to end, and returns the first failure. It is cancel-safe until one has failed.
    pub async fn wait(&mut self) -> Result<()> {
        let mut outcome = Ok(());
        while let Some(joined) = self.tasks.join_next().await {
            let result = joined.unwrap_or_else(|panic| {
                self.shutdown.cancel();
                Err(Error::new(ErrorCode::Internal, panic.to_string()))
            });
            outcome = outcome.and(result);
        }
        outcome
    }
}

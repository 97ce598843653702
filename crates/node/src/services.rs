//! The services of one process, which stop in order.

use anabranch_api::Result;
use anabranch_server::Running;
use futures_util::future::select_all;
use tokio_util::sync::CancellationToken;

/// They are kept in the order in which they started.
#[derive(Debug, Default)]
pub struct Services(Vec<Running>);

impl Services {
    pub async fn start<F: Future<Output = Result<Running>>>(
        &mut self,
        start: impl FnOnce(CancellationToken) -> F,
    ) -> Result<()> {
        self.0.push(start(CancellationToken::new()).await?);
        Ok(())
    }

    /// Returns when a service has begun to stop by itself.
    pub async fn one_failed(&self) {
        select_all(self.0.iter().map(|service| Box::pin(service.shutdown().cancelled()))).await;
    }

    /// Stops the last one first, since it may need the others to say goodbye to.
    pub async fn stop(&mut self) -> Result<()> {
        let mut outcome = Ok(());
        for service in self.0.iter_mut().rev() {
            service.shutdown().cancel();
            outcome = outcome.and(service.wait().await);
        }
        outcome
    }
}

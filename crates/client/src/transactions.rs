//! The admin calls on transactions, and what a consumer hands to a transaction.

use anabranch_api::v1::transaction_service_client::TransactionServiceClient;
use anabranch_api::v1::{self, CommitOffsetsRequest};
use anabranch_api::{Error, ErrorCode, Result, message};
use anabranch_transport::sized;

use crate::{Client, ProducerState, TransactionDescription, TransactionState};

/// Makes one call on any broker, with retries.
macro_rules! call {
    ($client:expr, $method:ident, $request:expr) => {{
        let request = &$request;
        let call = |channel| async move {
            sized!(TransactionServiceClient::new(channel)).$method($client.request(request.clone())).await
        };
        $client.call(call).await
    }};
}

/// How far a consumer has read, and as which member of its group. The consumer SDK makes one, and the producer SDK
/// adds it to a transaction.
#[derive(Clone, Debug)]
#[must_use]
pub struct GroupOffsets(#[doc(hidden)] pub CommitOffsetsRequest);

impl Client {
    /// Every transactional id with its latest transaction, in order of id, and without their partitions and groups.
    pub async fn list_transactions(&self) -> Result<Vec<TransactionDescription>> {
        Ok(call!(self, list_transactions, message!(v1::ListTransactionsRequest {}))?.transactions)
    }

    /// One transactional id, and its latest transaction.
    pub async fn describe_transaction(&self, transactional_id: &str) -> Result<TransactionDescription> {
        let request =
            message!(v1::DescribeTransactionRequest { transactional_id: transactional_id.to_owned() });
        Ok(call!(self, describe_transaction, request)?.transaction.unwrap_or_default())
    }

    /// Aborts an id's open transaction, as its timeout would. Its producer can go on with another.
    pub async fn abort_transaction(&self, transactional_id: &str) -> Result<()> {
        let transaction = self.describe_transaction(transactional_id).await?;
        if transaction.state() != TransactionState::Ongoing {
            let message = format!(
                "transactional id {transactional_id:?} has no transaction that is open and undecided"
            );
            return Err(Error::new(ErrorCode::InvalidTransactionState, message));
        }
        call!(
            self,
            abort_transaction,
            message!(v1::AbortTransactionRequest { producer: transaction.producer })
        )
        .map(drop)
    }

    /// The idempotent and transactional producers that a partition remembers, in order of producer id.
    pub async fn list_producers(&self, topic: &str, partition: i32) -> Result<Vec<ProducerState>> {
        let request = message!(v1::ListProducersRequest { topic: topic.to_owned(), partition });
        Ok(call!(self, list_producers, request)?.producers)
    }

    /// Aborts the transaction that begins at this offset of one partition, if no coordinator will ever end it.
    pub async fn abort_hanging_transaction(
        &self,
        topic: &str,
        partition: i32,
        start_offset: i64,
    ) -> Result<()> {
        let topic = topic.to_owned();
        let transaction_start_offset = start_offset;
        let request =
            message!(v1::AbortHangingTransactionRequest { topic, partition, transaction_start_offset });
        call!(self, abort_hanging_transaction, request).map(drop)
    }
}

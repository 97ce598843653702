//! `TransactionService`.

use anabranch_api::Result;
use anabranch_api::internal::hold_offsets_request::Commit;
use anabranch_api::internal::{EndRequest, Ending, ProducerIdentity};
use anabranch_api::v1::transaction_service_server::TransactionService;
use anabranch_api::v1::*;
use tonic::{Request, Response, Status};

use super::{Api, invalid, split};
use crate::produce::TransactionFlow;

const DEFAULT_TIMEOUT_MS: i32 = 60_000;

type Answer<T> = Result<Response<T>, Status>;

fn required(producer: Option<TransactionalProducer>) -> Result<TransactionalProducer> {
    producer.ok_or_else(|| {
        invalid("the request needs the `producer` that InitTransactions or EndTransaction gave")
    })
}

fn named(transactional_id: String, identity: ProducerIdentity) -> Option<TransactionalProducer> {
    Some(TransactionalProducer { transactional_id, producer_id: identity.id, producer_epoch: identity.epoch })
}

#[tonic::async_trait]
impl TransactionService for Api {
    async fn init_transactions(
        &self,
        request: Request<InitTransactionsRequest>,
    ) -> Answer<InitTransactionsResponse> {
        let (caller, InitTransactionsRequest { transactional_id: id, timeout_ms }) = split(request);
        let timeout_ms = if timeout_ms == 0 { DEFAULT_TIMEOUT_MS } else { timeout_ms };
        let identity = self.gateway.init_transactions(&caller, &id, timeout_ms, None).await?;
        Ok(Response::new(InitTransactionsResponse { producer: named(id, identity) }))
    }

    async fn add_offsets(&self, request: Request<AddOffsetsRequest>) -> Answer<AddOffsetsResponse> {
        let (caller, AddOffsetsRequest { producer, offsets }) = split(request);
        let commit = Commit::Native(offsets.ok_or_else(|| invalid("the request has no `offsets`"))?);
        self.gateway
            .commit_transactional_offsets(
                &caller,
                &required(producer)?,
                commit,
                TransactionFlow::AddPartition,
            )
            .await?;
        Ok(Response::new(AddOffsetsResponse {}))
    }

    async fn end_transaction(
        &self,
        request: Request<EndTransactionRequest>,
    ) -> Answer<EndTransactionResponse> {
        let (caller, EndTransactionRequest { producer, commit }) = split(request);
        let TransactionalProducer { transactional_id, producer_id: id, producer_epoch: epoch } =
            required(producer)?;
        let request = EndRequest {
            transactional_id: transactional_id.clone(),
            producer: Some(ProducerIdentity { id, epoch }),
            commit,
            ending: Ending::NewEpoch.into(),
            spare_producer_id: None,
            awaits_markers: true,
        };
        let next = self.gateway.end_transaction(&caller, request).await?;
        Ok(Response::new(EndTransactionResponse { producer: named(transactional_id, next) }))
    }

    async fn list_transactions(
        &self,
        request: Request<ListTransactionsRequest>,
    ) -> Answer<ListTransactionsResponse> {
        let transactions = self.gateway.list_transactions(&split(request).0, None).await?;
        Ok(Response::new(ListTransactionsResponse { transactions }))
    }

    async fn describe_transaction(
        &self,
        request: Request<DescribeTransactionRequest>,
    ) -> Answer<DescribeTransactionResponse> {
        let (caller, request) = split(request);
        let transaction = self.gateway.describe_transaction(&caller, &request.transactional_id).await?;
        Ok(Response::new(DescribeTransactionResponse { transaction: Some(transaction) }))
    }

    async fn abort_transaction(
        &self,
        request: Request<AbortTransactionRequest>,
    ) -> Answer<AbortTransactionResponse> {
        let (caller, request) = split(request);
        self.gateway.abort_transaction(&caller, required(request.producer)?).await?;
        Ok(Response::new(AbortTransactionResponse {}))
    }

    async fn list_producers(&self, request: Request<ListProducersRequest>) -> Answer<ListProducersResponse> {
        let (caller, request) = split(request);
        let producers = self.gateway.list_producers(&caller, &request.topic, request.partition).await?;
        Ok(Response::new(ListProducersResponse { producers }))
    }

    async fn abort_hanging_transaction(
        &self,
        request: Request<AbortHangingTransactionRequest>,
    ) -> Answer<AbortHangingTransactionResponse> {
        let (caller, AbortHangingTransactionRequest { topic, partition, transaction_start_offset }) =
            split(request);
        let begins_there =
            |one: &ProducerState| one.transaction_start_offset == Some(transaction_start_offset);
        self.gateway.abort_hanging_transaction(&caller, (&topic, partition), begins_there).await?;
        Ok(Response::new(AbortHangingTransactionResponse {}))
    }
}

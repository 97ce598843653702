//! What operators ask about transactions and producers.

use std::collections::BTreeMap;

use anabranch_api::internal::inspection::Query;
use anabranch_api::internal::{
    DescribeRequest, EndRequest, Ending, InspectRequest, Inspection, ListShardsRequest, PartitionKey,
    TransactionMarker, WriteMarkersRequest,
};
use anabranch_api::v1::{ProducerState, Transaction, TransactionalProducer};
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::security::{Operation, Resource};
use anabranch_cluster::{Caller, PartitionId};
use anabranch_server::GrpcCaller;
use anabranch_transport::sized;
use futures_util::future::try_join_all;

use super::groups::advertised_coordinator;
use super::offsets::{INSPECT_TIMEOUT, WRITE_TIMEOUT};
use super::transactions::{Stub, identity_of};
use super::{Gateway, Network};
use crate::audit::Action;

fn id_of(transaction: &Transaction) -> &str {
    transaction.producer.as_ref().map_or("", |producer| &producer.transactional_id)
}

impl Gateway {
    /// With a network, only the ids for which this broker stands in as coordinator there.
    pub async fn list_transactions(
        &self,
        caller: &Caller,
        only_here: Option<&Network>,
    ) -> Result<Vec<Transaction>> {
        let image = self.broker.image();
        image.check_caller(caller)?;
        let mut transactions = self.transactions_in(caller, only_here).await?;
        transactions
            .retain(|one| image.allows(caller, Operation::Describe, Resource::TransactionalId(id_of(one))));
        transactions.sort_by(|a, b| id_of(a).cmp(id_of(b)));
        Ok(transactions)
    }

    /// Fails unless every shard answers: a short list would look like the truth.
    async fn transactions_in(
        &self,
        caller: &Caller,
        only_here: Option<&Network>,
    ) -> Result<Vec<Transaction>> {
        let image = self.broker.image();
        let me = self.broker.id().0;
        let topic = image.transactions_topic()?;
        let mut by_coordinator = BTreeMap::<_, Vec<i32>>::new();
        for shard in topic.indexed().map(|(index, _)| PartitionId::new(topic.id, index)) {
            if only_here.is_none_or(|network| {
                advertised_coordinator(&image, network, shard).is_some_and(|broker| broker.id == me)
            }) {
                by_coordinator.entry(image.coordinator_of(shard)?.0).or_default().push(shard.index);
            }
        }
        let calls = by_coordinator.into_values().map(|shards| {
            let first = PartitionId::new(topic.id, shards[0]);
            let request = caller.request(ListShardsRequest { shards });
            self.call_shard(&image, first, |channel| async move {
                sized!(Stub::new(channel)).list_shards(request).await
            })
        });
        Ok(try_join_all(calls).await?.into_iter().flat_map(|response| response.transactions).collect())
    }

    pub async fn describe_transaction(&self, caller: &Caller, id: &str) -> Result<Transaction> {
        self.authorize(caller, Operation::Describe, Resource::TransactionalId(id))?;
        let mut transaction = self.transaction(caller, id).await?;
        self.keep_visible(caller, &mut transaction.partitions, |held| &held.topic);
        transaction.groups.retain(|group| self.allows(caller, Operation::Describe, Resource::Group(group)));
        Ok(transaction)
    }

    async fn transaction(&self, caller: &Caller, id: &str) -> Result<Transaction> {
        let request = caller.request(DescribeRequest { transactional_id: id.to_owned() });
        let call = |mut stub: Stub, request| async move { stub.describe(request).await };
        Ok(self.ask_about(id, request, call).await?.transaction.unwrap_or_default())
    }

    pub(crate) async fn abort_transaction(
        &self,
        caller: &Caller,
        producer: TransactionalProducer,
    ) -> Result<()> {
        let action = Action::on("AbortTransaction", Resource::TransactionalId(&producer.transactional_id));
        let attempt = self.attempt(caller, action);
        let request = EndRequest {
            producer: identity_of(&producer),
            transactional_id: producer.transactional_id,
            ending: Ending::Forced.into(),
            awaits_markers: true,
            ..EndRequest::default()
        };
        attempt.finish(self.end_transaction(caller, request).await).map(drop)
    }

    pub async fn list_producers(
        &self,
        caller: &Caller,
        topic: &str,
        partition: i32,
    ) -> Result<Vec<ProducerState>> {
        self.authorize(caller, Operation::Read, Resource::Topic(topic))?;
        self.producers_of(caller, topic, partition).await
    }

    async fn producers_of(&self, caller: &Caller, topic: &str, partition: i32) -> Result<Vec<ProducerState>> {
        let image = self.broker.image();
        let topic = image.require_topic(topic)?;
        topic.check_partition(partition)?;
        let key = Some(PartitionKey { topic_id: topic.id.to_bytes(), partition });
        let inspections =
            vec![Inspection { partition: key, lane: None, query: Some(Query::Producers(true)) }];
        let leader = image.leader_of(topic, partition)?;
        let request = caller.request(InspectRequest { inspections });
        let answer =
            self.call_leader(leader, INSPECT_TIMEOUT, |mut stub| async move { stub.inspect(request).await });
        let inspected = answer.await?.results.pop().unwrap_or_default();
        inspected.error.map_or(Ok(inspected.producers), |error| Err(error.into()))
    }

    /// Aborts, in one partition, the open transaction of the first producer that `is_meant`.
    pub async fn abort_hanging_transaction(
        &self,
        caller: &Caller,
        (name, partition): (&str, i32),
        is_meant: impl Fn(&ProducerState) -> bool,
    ) -> Result<()> {
        self.authorize(caller, Operation::Alter, Resource::Cluster)?;
        let image = self.broker.image();
        let topic = image.require_topic(name)?;
        image.refuse_lanes(topic, "abort a transaction in")?;
        let producers = self.producers_of(caller, name, partition).await?;
        let open = producers.iter().find(|one| one.transaction_start_offset.is_some() && is_meant(one)).ok_or_else(|| {
            let message = format!("{name}-{partition} has no such open transaction; see `anabranch transactions describe-producers`");
            Error::new(ErrorCode::InvalidTransactionState, message)
        })?;
        let is_its =
            |one: &&Transaction| one.producer.as_ref().is_some_and(|its| its.producer_id == open.producer_id);
        if let Some(id) = self.transactions_in(caller, None).await?.iter().find(is_its).map(id_of) {
            let held = self.transaction(caller, id).await?.partitions;
            if held.iter().any(|held| held.topic == name && held.partitions.contains(&partition)) {
                let message =
                    format!("the transaction is not hanging: abort it whole, by its transactional id {id:?}");
                return Err(Error::new(ErrorCode::InvalidTransactionState, message));
            }
        }
        // It may have ended in good order since the first look, and then the marker would hit the next one.
        let is_same = |now: &ProducerState| now.transaction_start_offset == open.transaction_start_offset;
        if !self.producers_of(caller, name, partition).await?.iter().any(is_same) {
            return Err(Error::new(
                ErrorCode::InvalidTransactionState,
                "the transaction has ended meanwhile",
            ));
        }
        let marker = TransactionMarker {
            producer_id: open.producer_id,
            producer_epoch: open.producer_epoch,
            number: None,
            commit: false,
            coordinator_epoch: open.coordinator_epoch.unwrap_or(-1),
        };
        let partitions = vec![PartitionKey { topic_id: topic.id.to_bytes(), partition }];
        let request = caller.request(WriteMarkersRequest { marker: Some(marker), partitions });
        let leader = image.leader_of(topic, partition)?;
        let action =
            Action::on("AbortHangingTransaction", Resource::Topic(name)).with("partition", partition);
        let attempt = self.attempt(caller, action.with("producer-id", open.producer_id));
        let written = self
            .call_leader(leader, WRITE_TIMEOUT, |mut stub| async move { stub.write_markers(request).await });
        let failure = written.await.map(|written| written.failed.into_values().next());
        attempt.finish(failure.and_then(|failure| failure.map_or(Ok(()), |error| Err(error.into()))))
    }
}

//! A transactional producer on one connection, which writes to partition 0.

use anabranch_record::{Compression, ProducerEpoch, ProducerId, ProducerStamp};
use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use kafka_protocol::messages::txn_offset_commit_request::{
    TxnOffsetCommitRequestPartition, TxnOffsetCommitRequestTopic,
};
use kafka_protocol::protocol::{Request, StrBytes};

use super::*;

/// What a client retries: a coordinator that is loading, missing or elsewhere, too few replicas, and a transaction that
/// is still ending.
const PASSING: [i16; 5] = [14, 15, 16, 19, 51];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TransactionFlow {
    Old,
    New,
}

pub(crate) struct Transactor {
    wire: Wire,
    flow: TransactionFlow,
    pub(super) name: TransactionalId,
    pub(super) id: i64,
    pub(super) epoch: i16,
    pub(super) sequence: i32,
}

impl Transactor {
    pub(super) async fn start(target: &Target, flow: TransactionFlow) -> Self {
        Self::named(target, flow, text(&target.name("txn")).into(), 60_000).await
    }

    pub(crate) async fn in_each_flow(target: &Target) -> [Self; 2] {
        [Self::start(target, TransactionFlow::Old).await, Self::start(target, TransactionFlow::New).await]
    }

    pub(super) async fn named(
        target: &Target,
        flow: TransactionFlow,
        name: TransactionalId,
        timeout_ms: i32,
    ) -> Self {
        let mut this = Self { wire: target.wire().await, flow, name, id: -1, epoch: -1, sequence: 0 };
        let find = FindCoordinatorRequest::default().with_key(this.name.0.clone()).with_key_type(1);
        assert_eq!(this.call([3, 3], &find, |found| found.error_code).await.error_code, 0);
        assert_eq!(this.init(timeout_ms).await, 0);
        this
    }

    /// Makes a call in its flow's version, until the answer is a final one.
    async fn call<R: Request>(
        &mut self,
        versions: [i16; 2],
        request: &R,
        code: fn(&R::Response) -> i16,
    ) -> R::Response
    where
        R::Response: std::fmt::Debug,
    {
        let call = async || self.wire.call(versions[self.flow as usize], request).await;
        eventually("a final answer", call, |response| !PASSING.contains(&code(response))).await
    }

    pub(super) async fn init(&mut self, timeout_ms: i32) -> i16 {
        let request = InitProducerIdRequest::default()
            .with_transactional_id(Some(self.name.clone()))
            .with_transaction_timeout_ms(timeout_ms)
            .with_producer_id(self.id.into())
            .with_producer_epoch(self.epoch);
        let given = self.call([4, 5], &request, |given| given.error_code).await;
        if given.error_code == 0 {
            self.id = given.producer_id.0;
            self.epoch = given.producer_epoch;
            self.sequence = 0;
        }
        given.error_code
    }

    pub(super) async fn add(&mut self, topic: &Topic, partitions: &[i32]) -> Vec<i16> {
        let topic = AddPartitionsToTxnTopic::default()
            .with_name(topic.name.clone())
            .with_partitions(partitions.to_vec());
        let request = AddPartitionsToTxnRequest::default()
            .with_v3_and_below_transactional_id(self.name.clone())
            .with_v3_and_below_producer_id(self.id.into())
            .with_v3_and_below_producer_epoch(self.epoch)
            .with_v3_and_below_topics(vec![topic]);
        let first = |added: &AddPartitionsToTxnResponse| {
            added.results_by_topic_v3_and_below[0].results_by_partition[0].partition_error_code
        };
        let mut results = self
            .call([3, 3], &request, first)
            .await
            .results_by_topic_v3_and_below
            .remove(0)
            .results_by_partition;
        results.sort_by_key(|result| result.partition_index);
        results.iter().map(|result| result.partition_error_code).collect()
    }

    pub(super) fn produce(&self, topic: &Topic, values: &[&str]) -> ProduceRequest {
        let stamp = ProducerStamp {
            id: ProducerId(self.id),
            epoch: ProducerEpoch(self.epoch),
            base_sequence: self.sequence,
        };
        let mut batch = builder(values);
        batch.set_transactional();
        topic
            .produce(0, batch.finish(Compression::None, Some(stamp)))
            .with_transactional_id(Some(self.name.clone()))
    }

    pub(super) async fn write(&mut self, topic: &Topic, values: &[&str]) -> i16 {
        let code = |response: &ProduceResponse| response.responses[0].partition_responses[0].error_code;
        let code = code(&self.call([9, 12], &self.produce(topic, values), code).await);
        self.sequence += if code == 0 { values.len() as i32 } else { 0 };
        code
    }

    /// Only the older flow has anything to add.
    pub(super) async fn add_and_write(&mut self, topic: &Topic, values: &[&str]) -> i16 {
        if self.flow == TransactionFlow::Old {
            assert_eq!(self.add(topic, &[0]).await, [0]);
        }
        self.write(topic, values).await
    }

    /// Adds the group if its flow needs that, and then an offset for partition 0.
    pub(crate) async fn commit_offset(
        &mut self,
        (group, member, generation): (&GroupId, StrBytes, i32),
        topic: &Topic,
        offset: i64,
    ) -> i16 {
        let name = self.name.clone();
        let id = self.id.into();
        let epoch = self.epoch;
        if self.flow == TransactionFlow::Old {
            let add = AddOffsetsToTxnRequest::default()
                .with_transactional_id(name.clone())
                .with_group_id(group.clone());
            let add = add.with_producer_id(id).with_producer_epoch(epoch);
            assert_eq!(self.call([3, 3], &add, |added| added.error_code).await.error_code, 0);
        }
        let partitions = vec![TxnOffsetCommitRequestPartition::default().with_committed_offset(offset)];
        let request = TxnOffsetCommitRequest::default()
            .with_transactional_id(name)
            .with_producer_id(id)
            .with_producer_epoch(epoch)
            .with_group_id(group.clone())
            .with_member_id(member)
            .with_generation_id_or_member_epoch(generation)
            .with_topics(vec![
                TxnOffsetCommitRequestTopic::default()
                    .with_name(topic.name.clone())
                    .with_partitions(partitions),
            ]);
        let code = |response: &TxnOffsetCommitResponse| response.topics[0].partitions[0].error_code;
        code(&self.call([3, 5], &request, code).await)
    }

    pub(super) fn end_request(&self, commits: bool) -> EndTxnRequest {
        let request =
            EndTxnRequest::default().with_transactional_id(self.name.clone()).with_committed(commits);
        request.with_producer_id(self.id.into()).with_producer_epoch(self.epoch)
    }

    pub(crate) async fn end(&mut self, commits: bool) -> i16 {
        let ended = self.call([3, 5], &self.end_request(commits), |ended| ended.error_code).await;
        if ended.error_code == 0 && self.flow == TransactionFlow::New {
            self.id = ended.producer_id.0;
            self.epoch = ended.producer_epoch;
            self.sequence = 0;
        }
        ended.error_code
    }
}

//! The steps of transactional producers.

use anabranch_record::{ProducerEpoch, ProducerStamp};
use anabranch_testkit::eventually;
use anabranch_testkit::wire::requests::written;
use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use kafka_protocol::messages::describe_transactions_response::TransactionState;
use kafka_protocol::messages::txn_offset_commit_request::{
    TxnOffsetCommitRequestPartition, TxnOffsetCommitRequestTopic,
};
use kafka_protocol::messages::*;

use super::side::{Answer, Producer, Side, answer, sorted};
use super::step::{At, Batch, Group, Transactional};

/// The coordinator is loading or not there yet, or it is still ending the last transaction.
const TRY_AGAIN: [i16; 4] = [14, 15, 16, 51];

fn uses_older_flow(producer: Transactional) -> bool {
    producer == 0
}

impl Side<'_> {
    fn identity(&self, producer: Transactional) -> (ProducerId, i16) {
        let Producer { id, epoch, .. } = self.transactional[&producer];
        (ProducerId(id), epoch)
    }

    /// Once the markers of a transaction that has ended are written.
    async fn state(&mut self, producer: Transactional) -> TransactionState {
        let request = DescribeTransactionsRequest::default()
            .with_transactional_ids(vec![self.transactional_id(producer)]);
        let describe = async || self.wire.call(0, &request).await.transaction_states.remove(0);
        eventually("a transaction to end", describe, |state| !state.transaction_state.starts_with("Prepare"))
            .await
    }

    pub(super) async fn init_transactions(&mut self, producer: Transactional, timeout_ms: i32) -> Answer {
        let name = self.transactional_id(producer);
        let find = FindCoordinatorRequest::default().with_key(name.0.clone()).with_key_type(1);
        eventually("a coordinator", async || self.wire.call(3, &find).await.error_code, |code| *code == 0)
            .await;
        let request = InitProducerIdRequest::default()
            .with_transactional_id(Some(name))
            .with_transaction_timeout_ms(timeout_ms);
        let version = if uses_older_flow(producer) { 4 } else { 5 };
        let init = async || self.wire.call(version, &request).await;
        let given = eventually("a producer id", init, |given| !TRY_AGAIN.contains(&given.error_code)).await;
        if given.error_code == 0 {
            let identity =
                Producer { id: given.producer_id.0, epoch: given.producer_epoch, ..Producer::default() };
            self.transactional.insert(producer, identity);
        }
        answer! { "error": given.error_code, "epoch": given.producer_epoch }
    }

    pub(super) async fn transactional_write(
        &mut self,
        producer: Transactional,
        at: At,
        batch: &Batch,
        adds: bool,
    ) -> Answer {
        let (id, epoch) = self.identity(producer);
        let topic = self.topic(at.topic);
        if uses_older_flow(producer) && adds {
            let added = AddPartitionsToTxnTopic::default()
                .with_name(topic.name.clone())
                .with_partitions(vec![at.partition]);
            let request = AddPartitionsToTxnRequest::default()
                .with_v3_and_below_transactional_id(self.transactional_id(producer))
                .with_v3_and_below_producer_id(id)
                .with_v3_and_below_producer_epoch(epoch)
                .with_v3_and_below_topics(vec![added]);
            let response = self.wire.call(3, &request).await;
            let error =
                response.results_by_topic_v3_and_below[0].results_by_partition[0].partition_error_code;
            if error != 0 {
                return answer! { "error": ("adding", error) };
            }
        }
        let base_sequence =
            self.transactional[&producer].next_sequences.get(&(at, epoch)).copied().unwrap_or(0);
        let stamp = ProducerStamp {
            id: anabranch_record::ProducerId(id.0),
            epoch: ProducerEpoch(epoch),
            base_sequence,
        };
        let request = topic.produce(at.partition, self.encode(batch, Some(stamp), true));
        let request = request.with_transactional_id(Some(self.transactional_id(producer)));
        let result = written(self.wire.call(if uses_older_flow(producer) { 11 } else { 12 }, &request).await);
        if result.error_code == 0 {
            let next_sequences = &mut self.transactional.get_mut(&producer).unwrap().next_sequences;
            next_sequences.insert((at, epoch), base_sequence + batch.records.len() as i32);
        }
        self.show_written(&result, false)
    }

    pub(super) async fn transactional_commit(
        &mut self,
        producer: Transactional,
        group: Group,
        at: At,
        offset: i64,
    ) -> Answer {
        let (id, epoch) = self.identity(producer);
        let name = self.transactional_id(producer);
        let group = self.group_id(group);
        if uses_older_flow(producer) {
            let request = AddOffsetsToTxnRequest::default()
                .with_transactional_id(name.clone())
                .with_group_id(group.clone());
            let error =
                self.wire.call(4, &request.with_producer_id(id).with_producer_epoch(epoch)).await.error_code;
            if error != 0 {
                return answer! { "error": ("adding", error) };
            }
        }
        let partition = TxnOffsetCommitRequestPartition::default()
            .with_partition_index(at.partition)
            .with_committed_offset(offset);
        let topic = TxnOffsetCommitRequestTopic::default()
            .with_name(self.topic(at.topic).name)
            .with_partitions(vec![partition]);
        let request = TxnOffsetCommitRequest::default()
            .with_transactional_id(name)
            .with_group_id(group)
            .with_producer_id(id)
            .with_producer_epoch(epoch)
            .with_topics(vec![topic]);
        let response = self.wire.call(if uses_older_flow(producer) { 4 } else { 5 }, &request).await;
        answer! { "error": response.topics[0].partitions[0].error_code }
    }

    pub(super) async fn end_transaction(&mut self, producer: Transactional, commits: bool) -> Answer {
        let (id, epoch) = self.identity(producer);
        let request = EndTxnRequest::default()
            .with_transactional_id(self.transactional_id(producer))
            .with_committed(commits);
        let request = request.with_producer_id(id).with_producer_epoch(epoch);
        let response = self.wire.call(if uses_older_flow(producer) { 4 } else { 5 }, &request).await;
        if response.error_code == 0 && !uses_older_flow(producer) {
            self.transactional.get_mut(&producer).unwrap().epoch = response.producer_epoch;
        }
        self.state(producer).await;
        answer! { "error": response.error_code, "epoch": response.producer_epoch }
    }

    pub(super) async fn describe_transaction(&mut self, producer: Transactional) -> Answer {
        let state = self.state(producer).await;
        // Each server spreads groups over the offsets topic in its own way.
        let topics = state.topics.iter().filter(|topic| topic.topic.starts_with(&self.names.prefix));
        answer! {
            "error": state.error_code,
            "state": (&state.transaction_state, state.producer_epoch, state.transaction_timeout_ms),
            "partitions": sorted(topics.map(|topic| (&topic.topic, sorted(&topic.partitions)))),
        }
    }
}

//! What a transactional producer asks. Each call goes to the coordinator of its id's shard, and offsets go on from
//! there to their group's.

use anabranch_api::Result;
use anabranch_api::internal::coordinator_service_client::CoordinatorServiceClient;
use anabranch_api::internal::hold_offsets_request::Commit;
use anabranch_api::internal::transaction_coordinator_service_client::TransactionCoordinatorServiceClient;
use anabranch_api::internal::{
    EndRequest, EnlistRequest, HoldOffsetsRequest, HoldOffsetsResponse, InitRequest, ProducerIdentity,
    StoredPartition,
};
use anabranch_api::v1::{self, TransactionalProducer};
use anabranch_cluster::security::{Operation, Resource};
use anabranch_cluster::{Caller, Image, PartitionId};
use anabranch_record::TransactionNumber;
use anabranch_server::GrpcCaller;
use anabranch_transport::sized;
use tonic::transport::Channel;
use tonic::{Request, Response, Status};

use super::groups::{answer_of, require_advertised_coordinator};
use super::groups_kafka::merge_refusals;
use super::{Gateway, Network};
use crate::produce::TransactionFlow;

/// From this epoch on, ending a transaction may take a new producer id.
const NEARLY_LAST_EPOCH: i32 = i16::MAX as i32 - 2;

pub(super) type Stub = TransactionCoordinatorServiceClient<Channel>;

pub(super) fn identity_of(producer: &TransactionalProducer) -> Option<ProducerIdentity> {
    Some(ProducerIdentity { id: producer.producer_id, epoch: producer.producer_epoch })
}

impl Gateway {
    /// As [`find_coordinator`](Self::find_coordinator), for a transactional id.
    pub fn find_transaction_coordinator(
        &self,
        caller: &Caller,
        network: &Network,
        id: &str,
    ) -> Result<v1::Broker> {
        self.authorize(caller, Operation::Describe, Resource::TransactionalId(id))?;
        let image = self.broker.image();
        require_advertised_coordinator(&image, network, image.shard_of_transaction(id)?)
    }

    /// `current` is given by a producer that wants a new epoch, and must not fence a successor.
    pub async fn init_transactions(
        &self,
        caller: &Caller,
        id: &str,
        timeout_ms: i32,
        current: Option<ProducerIdentity>,
    ) -> Result<ProducerIdentity> {
        self.authorize(caller, Operation::Write, Resource::TransactionalId(id))?;
        let spare_producer_id = self.take_producer_id().await?.0;
        let request = InitRequest { transactional_id: id.to_owned(), timeout_ms, current, spare_producer_id };
        let call = |mut stub: Stub, request| async move { stub.init(request).await };
        Ok(self.ask_about(id, caller.request(request), call).await?.producer.unwrap_or_default())
    }

    /// Puts partitions and groups in the producer's transaction, or checks that they are in it.
    /// The right to write to each partition is for the protocol to check, as it resolves them.
    pub async fn add_to_transaction(
        &self,
        caller: &Caller,
        producer: &TransactionalProducer,
        partitions: &[PartitionId],
        group: Option<&str>,
        flow: TransactionFlow,
    ) -> Result<TransactionNumber> {
        let id = &producer.transactional_id;
        self.authorize(caller, Operation::Write, Resource::TransactionalId(id))?;
        group
            .into_iter()
            .try_for_each(|group| self.authorize(caller, Operation::Read, Resource::Group(group)))?;
        let stored =
            |one: &PartitionId| StoredPartition { topic_id: one.topic.to_bytes(), partition: one.index };
        let request = EnlistRequest {
            transactional_id: id.clone(),
            producer: identity_of(producer),
            partitions: partitions.iter().map(stored).collect(),
            groups: group.into_iter().map(str::to_owned).collect(),
            only_checks: flow == TransactionFlow::VerifyOnly,
        };
        let call = |mut stub: Stub, request| async move { stub.enlist(request).await };
        Ok(TransactionNumber(self.ask_about(id, caller.request(request), call).await?.number))
    }

    /// Gives a group offsets that take effect if the producer's transaction commits.
    pub async fn commit_transactional_offsets(
        &self,
        caller: &Caller,
        producer: &TransactionalProducer,
        mut commit: Commit,
        flow: TransactionFlow,
    ) -> Result<HoldOffsetsResponse> {
        let (group, denied) = match &mut commit {
            Commit::Native(commit) => {
                self.authorize_topics(
                    caller,
                    Operation::Read,
                    commit.offsets.iter().map(|offset| &offset.topic),
                )?;
                (commit.group.clone(), Vec::new())
            }
            Commit::Kafka(commit) => {
                let denied =
                    self.take_refused(caller, Operation::Read, &mut commit.offsets, |offset| &offset.topic);
                (commit.group.clone(), denied)
            }
        };
        let transaction = self.add_to_transaction(caller, producer, &[], Some(&group), flow).await?.0;
        let request =
            HoldOffsetsRequest { producer_id: producer.producer_id, transaction, commit: Some(commit) };
        let image = self.broker.image();
        let request = caller.request(request);
        let call = async |channel| sized!(CoordinatorServiceClient::new(channel)).hold_offsets(request).await;
        let refused = self.call_shard(&image, image.shard_of_group(&group)?, call).await?.refused;
        let denied = denied.into_iter().map(|(place, _, error)| (place as u32, error.code()));
        Ok(HoldOffsetsResponse { refused: merge_refusals(refused, denied.collect()) })
    }

    /// Returns the identity for the next transaction. The spare producer id is filled in here.
    pub async fn end_transaction(
        &self,
        caller: &Caller,
        mut request: EndRequest,
    ) -> Result<ProducerIdentity> {
        let id = request.transactional_id.clone();
        self.authorize(caller, Operation::Write, Resource::TransactionalId(&id))?;
        if request.producer.is_some_and(|producer| producer.epoch >= NEARLY_LAST_EPOCH) {
            request.spare_producer_id = Some(self.take_producer_id().await?.0);
        }
        let call = |mut stub: Stub, request| async move { stub.end(request).await };
        Ok(self.ask_about(&id, caller.request(request), call).await?.producer.unwrap_or_default())
    }

    /// Makes a call on the coordinator of a transactional id.
    pub(super) async fn ask_about<Req, Res, F>(
        &self,
        id: &str,
        request: Request<Req>,
        call: impl FnOnce(Stub, Request<Req>) -> F,
    ) -> Result<Res>
    where
        F: Future<Output = Result<Response<Res>, Status>>,
    {
        let image = self.broker.image();
        self.call_shard(&image, image.shard_of_transaction(id)?, |channel| {
            call(sized!(Stub::new(channel)), request)
        })
        .await
    }

    /// Makes a call on a shard's coordinator, and gives up if another takes its place.
    pub(super) async fn call_shard<Res, F>(
        &self,
        image: &Image,
        shard: PartitionId,
        call: impl FnOnce(Channel) -> F,
    ) -> Result<Res>
    where
        F: Future<Output = Result<Response<Res>, Status>>,
    {
        let (id, address) = image.coordinator_of(shard)?;
        tokio::select! {
            biased;
            answer = answer_of(id, call(self.peers.channel(address)?)) => answer,
            error = self.shard_moved(image, shard) => Err(error),
        }
    }
}

//! Questions to the brokers: where partitions begin and end, and who their clients are.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anabranch_api::internal::gateway_service_client::GatewayServiceClient;
use anabranch_api::internal::inspection::Query;
use anabranch_api::internal::partition_service_client::PartitionServiceClient;
use anabranch_api::internal::{InspectRequest, Inspected, Inspection, Role};
use anabranch_api::v1::CommittedOffset;
use anabranch_api::{Error, ErrorCode, Result, TopicId};
use anabranch_cluster::{Image, PartitionId};
use anabranch_server::Peers;
use anabranch_transport::sized;
use futures_util::future::join_all;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::model::PartitionOffsets;
use crate::shard::RuleCheck;

const INSPECT_TIMEOUT: Duration = Duration::from_secs(2);

/// The brokers, as one version of the metadata has them.
#[derive(Clone, Debug)]
pub(super) struct Brokers {
    pub(super) image: Arc<Image>,
    pub(super) peers: Peers,
}

impl Brokers {
    /// Moves each offset that has a question over the gap that follows it. One whose leader cannot be asked stays.
    pub(super) async fn move_past_gaps(
        &self,
        offsets: &mut [CommittedOffset],
        questions: Vec<Option<(Inspection, usize)>>,
    ) {
        let asked = questions.into_iter().zip(offsets).filter_map(|(question, committed)| {
            let (inspection, slice) = question?;
            Some((inspection, (committed, slice)))
        });
        let (inspections, offsets): (Vec<_>, Vec<_>) = asked.unzip();
        for ((committed, slice), answer) in offsets.into_iter().zip(self.inspect(inspections).await) {
            let moved = answer.map_or(committed.offset, |answer| answer.past_gap(committed.offset, slice));
            if moved != committed.offset {
                // With the epoch of the old place, a client would take the new one for a truncation.
                committed.offset = moved;
                committed.leader_epoch = None;
            }
        }
    }

    /// Puts `added` partitions among `offsets`, each at the start of its log: below that a client would fall back on its
    /// reset policy. One whose leader cannot be asked stays at 0.
    pub(super) async fn include_added(
        &self,
        offsets: &mut Vec<CommittedOffset>,
        added: Vec<CommittedOffset>,
    ) {
        let question = |committed: &CommittedOffset| {
            let topic = TopicId::try_from(&committed.topic_id).expect("a shard gives whole topic ids");
            let partition = Some(PartitionId::new(topic, committed.partition).into());
            Inspection { partition, lane: None, query: Some(Query::Earliest(true)) }
        };
        let answers = self.inspect(added.iter().map(question).collect()).await;
        for (committed, answer) in added.into_iter().zip(answers) {
            offsets.push(CommittedOffset {
                offset: answer.map_or(0, |answer| answer.start),
                leader_epoch: None,
                ..committed
            });
        }
        offsets.sort_by(|a, b| (&a.topic, a.partition).cmp(&(&b.topic, b.partition)));
    }

    /// One call to each leader, all at once. The answers are in the order asked.
    pub(super) async fn inspect(&self, asked: Vec<Inspection>) -> Vec<Result<PartitionOffsets>> {
        let unanswered = Error::new(ErrorCode::Unavailable, "the partition's leader did not answer for it");
        let mut answers = vec![Err(unanswered); asked.len()];
        let mut by_leader = BTreeMap::<_, (Vec<usize>, Vec<Inspection>)>::new();
        for (place, inspection) in asked.into_iter().enumerate() {
            let id =
                PartitionId::try_from(inspection.partition.clone()).expect("an inspection names a partition");
            let deleted = || Error::new(ErrorCode::UnknownTopic, "the topic was deleted");
            let topic = self.image.topics.get(&id.topic).ok_or_else(deleted);
            match topic.and_then(|topic| self.image.leader_of(topic, id.index)) {
                Ok(leader) => {
                    let (places, inspections) = by_leader.entry(leader).or_default();
                    places.push(place);
                    inspections.push(inspection);
                }
                Err(error) => answers[place] = Err(error),
            }
        }
        let mut calls = JoinSet::new();
        for ((broker, address), (places, inspections)) in by_leader {
            let answer = ask(self.peers.clone(), address.to_owned(), inspections);
            calls.spawn(async move {
                (places, answer.await.map_err(|error| error.context(format!("broker {broker}"))))
            });
        }
        for (places, answer) in calls.join_all().await {
            match answer {
                Ok(results) => {
                    places.into_iter().zip(results).for_each(|(place, one)| answers[place] = one.try_into())
                }
                Err(error) => places.into_iter().for_each(|place| answers[place] = Err(error.clone())),
            }
        }
        answers
    }

    /// Fails unless every leader answers.
    pub(super) async fn inspect_all(&self, asked: Vec<Inspection>) -> Result<Vec<PartitionOffsets>> {
        self.inspect(asked).await.into_iter().collect()
    }

    /// It goes by the brokers that answer, since no guarantee rests on the rule.
    pub(super) async fn check_rule(&self, check: &RuleCheck) -> Result<()> {
        let live = self.image.brokers.keys().filter_map(|id| self.image.live_node(Role::Broker, *id));
        let calls = live.map(async |broker| {
            let mut stub =
                sized!(GatewayServiceClient::new(self.peers.channel(&broker.internal_address).ok()?));
            let listed = timeout(INSPECT_TIMEOUT, stub.list_recent_clients(check.request.clone())).await;
            Some(listed.ok()?.ok()?.into_inner().clients)
        });
        let calls: Vec<_> = calls.collect();
        let clients: Vec<_> = join_all(calls).await.into_iter().flatten().flatten().collect();
        check.judge(&clients)
    }
}

pub(super) async fn ask(
    peers: Peers,
    address: String,
    inspections: Vec<Inspection>,
) -> Result<Vec<Inspected>> {
    let mut stub = sized!(PartitionServiceClient::new(peers.channel(&address)?));
    let late = |_| Error::new(ErrorCode::TimedOut, format!("no answer in {INSPECT_TIMEOUT:?}"));
    let answer =
        timeout(INSPECT_TIMEOUT, stub.inspect(InspectRequest { inspections })).await.map_err(late)?;
    Ok(answer?.into_inner().results)
}

//! The source's brokers and topics, and where its partitions end.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use anabranch_api::Result;
use anabranch_record::Offset;
use bytes::Bytes;
use futures_util::future::join_all;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::{ListOffsetsRequest, MetadataRequest, MetadataResponse};
use tokio::time::timeout;
use uuid::Uuid;

use super::{Source, address_of, check, failed, topic_name};

/// A consumer's, as opposed to a follower's.
const NO_REPLICA: i32 = -1;
pub(crate) const READ_COMMITTED: i8 = 1;
/// How long each broker has to answer when all are asked. Some may be gone for good.
const POLL_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug, Default)]
pub(crate) struct Catalog {
    pub(crate) cluster_id: String,
    pub(crate) brokers: BTreeMap<i32, String>,
    pub(crate) topics: BTreeMap<String, SourceTopic>,
    /// The error code of each topic that was asked for by name, and is not described.
    pub(crate) refused: BTreeMap<String, i16>,
}

#[derive(Debug)]
pub(crate) struct SourceTopic {
    name: Arc<str>,
    /// Nil before Kafka 2.8.
    id: Uuid,
    pub(crate) is_internal: bool,
    /// By partition: the leader's id and epoch.
    pub(crate) leaders: Vec<Option<(i32, i32)>>,
}

/// One partition at the source, and its leader.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct SourcePartition {
    pub(crate) topic: Arc<str>,
    pub(crate) topic_id: Uuid,
    pub(crate) index: i32,
    pub(crate) leader: String,
    pub(crate) leader_epoch: i32,
}

/// Which offset of a partition is wanted.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Place {
    Start,
    LastStable,
    HighWatermark,
}

impl SourceTopic {
    /// As the metadata stores it: empty if there is none.
    pub(crate) fn id(&self) -> Bytes {
        if self.id.is_nil() { Bytes::new() } else { self.id.as_bytes().to_vec().into() }
    }

    /// Whether it is the topic that had this id, as far as ids can tell.
    pub(crate) fn may_be(&self, id: &[u8]) -> bool {
        id.is_empty() || self.id.is_nil() || self.id.as_bytes() == id
    }
}

impl Catalog {
    /// `known_id` is the id that the topic had when it was first copied, if any.
    pub(crate) fn topic(&self, name: &str, known_id: &[u8]) -> Result<&SourceTopic> {
        match self.topics.get(name) {
            Some(topic) if topic.may_be(known_id) => Ok(topic),
            Some(_) => Err(failed(format!("topic {name:?} was deleted at the source and created again"))),
            None => Err(failed(format!(
                "the source no longer has topic {name:?}, or the mirror's user lacks Describe on it"
            ))),
        }
    }

    /// Fails unless the partition's topic is still the one of that name.
    pub(crate) fn check_same(&self, partition: &SourcePartition) -> Result<()> {
        let known_id: &[u8] = if partition.topic_id.is_nil() { &[] } else { partition.topic_id.as_bytes() };
        self.topic(&partition.topic, known_id).map(drop)
    }

    pub(crate) fn partition(&self, topic: &SourceTopic, index: i32) -> Result<SourcePartition> {
        let leader = topic.leaders.get(index as usize).copied().flatten();
        let (leader, leader_epoch) = leader
            .and_then(|(id, epoch)| Some((self.brokers.get(&id)?.clone(), epoch)))
            .ok_or_else(|| failed(format!("{}-{index} has no leader at the source", topic.name)))?;
        Ok(SourcePartition { topic: topic.name.clone(), topic_id: topic.id, index, leader, leader_epoch })
    }
}

impl From<MetadataResponse> for Catalog {
    fn from(response: MetadataResponse) -> Self {
        let brokers =
            response.brokers.iter().map(|broker| (broker.node_id.0, address_of(&broker.host, broker.port)));
        let mut catalog = Self {
            cluster_id: response.cluster_id.unwrap_or_default().to_string(),
            brokers: brokers.collect(),
            ..Self::default()
        };
        for topic in response.topics {
            let name = topic.name.unwrap_or_default().to_string();
            if topic.partitions.is_empty() {
                catalog.refused.insert(name, topic.error_code);
                continue;
            }
            let mut leaders = vec![None; topic.partitions.len()];
            for partition in topic.partitions.iter().filter(|partition| partition.leader_id.0 >= 0) {
                if let Some(leader) = leaders.get_mut(partition.partition_index as usize) {
                    *leader = Some((partition.leader_id.0, partition.leader_epoch));
                }
            }
            let described = SourceTopic {
                name: name.as_str().into(),
                id: topic.topic_id,
                is_internal: topic.is_internal,
                leaders,
            };
            catalog.topics.insert(name, described);
        }
        catalog
    }
}

fn metadata_request(names: Option<Vec<&str>>) -> MetadataRequest {
    let named = |name| MetadataRequestTopic::default().with_name(Some(topic_name(name)));
    MetadataRequest::default()
        .with_topics(names.map(|names| names.into_iter().map(named).collect()))
        .with_allow_auto_topic_creation(false)
}

impl Source {
    /// Of the topics named, or of all that the mirror's user may describe.
    pub(crate) async fn catalog(&self, names: Option<Vec<&str>>) -> Result<Catalog> {
        let catalog = Catalog::from(self.call_any(&metadata_request(names)).await?);
        self.learn(&catalog.brokers);
        Ok(catalog)
    }

    /// Asks every broker, and fails if one knows of a later leader. That broker is asked first from then on.
    pub(crate) async fn check_leader(&self, partition: &SourcePartition) -> Result<()> {
        let SourcePartition { topic, index, leader, leader_epoch, .. } = partition;
        let request = &metadata_request(Some(vec![topic]));
        let epoch_at = async |address: String| {
            let catalog =
                Catalog::from(timeout(POLL_TIMEOUT, self.call(&address, request)).await.ok()?.ok()?);
            catalog.check_same(partition).ok()?;
            let (_, epoch) = (*catalog.topics[&**topic].leaders.get(*index as usize)?)?;
            Some((epoch, address))
        };
        let addresses = self.addresses.lock().clone();
        match join_all(addresses.into_iter().map(epoch_at)).await.into_iter().flatten().max() {
            Some((epoch, address)) if epoch > *leader_epoch => {
                self.prefer(&address);
                Err(failed(format!("the source at {leader} no longer leads {topic}-{index}")))
            }
            _ => Ok(()),
        }
    }

    /// One result for each partition, in order.
    pub(crate) async fn list_offsets(
        &self,
        partitions: &[SourcePartition],
        place: Place,
    ) -> Vec<Result<Offset>> {
        let by_leader = by_leader(partitions);
        let calls = by_leader
            .iter()
            .map(|(leader, led)| async move { (*leader, self.list_offsets_at(leader, led, place).await) });
        let answers: HashMap<_, _> = join_all(calls).await.into_iter().collect();
        let offset_of = |partition: &SourcePartition| {
            let SourcePartition { topic, index, leader, .. } = partition;
            let found =
                answers[leader.as_str()].as_ref().map_err(Clone::clone)?.get(&(topic.to_string(), *index));
            let (code, offset) =
                found.ok_or_else(|| failed(format!("the source gave no offset for {topic}-{index}")))?;
            check(*code, "Describe", format_args!("topic {topic:?}")).map(|()| Offset(*offset))
        };
        partitions.iter().map(offset_of).collect()
    }

    /// Each partition's error code and offset.
    async fn list_offsets_at(
        &self,
        leader: &str,
        partitions: &[&SourcePartition],
        place: Place,
    ) -> Result<HashMap<(String, i32), (i16, i64)>> {
        let (timestamp, isolation_level) = match place {
            Place::Start => (-2, 0),
            Place::LastStable => (-1, READ_COMMITTED),
            Place::HighWatermark => (-1, 0),
        };
        let asked = |partition: &&SourcePartition| {
            ListOffsetsPartition::default()
                .with_partition_index(partition.index)
                .with_current_leader_epoch(partition.leader_epoch)
                .with_timestamp(timestamp)
        };
        let topics = partitions.chunk_by(|a, b| a.topic == b.topic).map(|run| {
            ListOffsetsTopic::default()
                .with_name(topic_name(&run[0].topic))
                .with_partitions(run.iter().map(asked).collect())
        });
        let request = ListOffsetsRequest::default()
            .with_replica_id(NO_REPLICA.into())
            .with_isolation_level(isolation_level)
            .with_topics(topics.collect());
        let mut offsets = HashMap::new();
        for topic in self.call(leader, &request).await?.topics {
            for one in topic.partitions {
                offsets.insert((topic.name.to_string(), one.partition_index), (one.error_code, one.offset));
            }
        }
        Ok(offsets)
    }
}

/// Each leader's partitions keep their order.
pub(crate) fn by_leader(partitions: &[SourcePartition]) -> BTreeMap<&str, Vec<&SourcePartition>> {
    let mut led = BTreeMap::<_, Vec<_>>::new();
    partitions.iter().for_each(|partition| led.entry(partition.leader.as_str()).or_default().push(partition));
    led
}

#[cfg(test)]
mod tests {
    use anabranch_api::v1::MirrorSource;
    use bytes::BytesMut;
    use kafka_protocol::messages::api_versions_response::ApiVersion;
    use kafka_protocol::messages::metadata_response::{MetadataResponsePartition, MetadataResponseTopic};
    use kafka_protocol::messages::{ApiKey, ApiVersionsResponse};
    use kafka_protocol::protocol::Encodable;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::{TcpListener, TcpStream};

    use super::*;

    const VERSION: i16 = 7;

    /// A broker that believes `orders-0` to be in this leader epoch. Ours cannot be kept from hearing that they
    /// were replaced, as Kafka's can.
    async fn broker(leader_epoch: i32) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                tokio::spawn(serve(socket, leader_epoch));
            }
        });
        address
    }

    async fn serve(mut socket: TcpStream, leader_epoch: i32) -> std::io::Result<()> {
        loop {
            let mut request = vec![0; socket.read_u32().await? as usize];
            socket.read_exact(&mut request).await?;
            let correlation_id = &request[4..8];
            let mut response = BytesMut::from(correlation_id);
            if request[1] == ApiKey::ApiVersions as u8 {
                let api =
                    ApiVersion::default().with_api_key(ApiKey::Metadata as i16).with_max_version(VERSION);
                ApiVersionsResponse::default().with_api_keys(vec![api]).encode(&mut response, 0).unwrap();
            } else {
                let partition = MetadataResponsePartition::default().with_leader_epoch(leader_epoch);
                let topic = MetadataResponseTopic::default()
                    .with_name(Some(topic_name("orders")))
                    .with_partitions(vec![partition]);
                MetadataResponse::default().with_topics(vec![topic]).encode(&mut response, VERSION).unwrap();
            }
            socket.write_u32(response.len() as u32).await?;
            socket.write_all(&response).await?;
        }
    }

    #[tokio::test]
    async fn a_leader_that_was_replaced_unawares_is_found_out_and_no_longer_asked_first() {
        let replaced = broker(4).await;
        let bootstrap_servers = format!("{replaced},{}", broker(5).await);
        let source =
            Source::new(MirrorSource { bootstrap_servers, ..MirrorSource::default() }, String::new());
        let epoch = async || source.catalog(None).await.unwrap().topics["orders"].leaders[0].unwrap().1;
        let led_in = |leader_epoch| SourcePartition {
            topic: "orders".into(),
            topic_id: Uuid::nil(),
            index: 0,
            leader: replaced.clone(),
            leader_epoch,
        };
        assert_eq!(epoch().await, 4);
        let error = source.check_leader(&led_in(4)).await.unwrap_err();
        assert!(error.message().contains("no longer leads orders-0"), "{error}");
        assert_eq!(epoch().await, 5);
        assert_eq!(source.check_leader(&led_in(5)).await, Ok(()));
    }
}

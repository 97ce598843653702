//! Finding partition leaders and opening streams to them. This is for the two SDKs, and promises nothing.

use std::time::{Duration, Instant};

use anabranch_api::v1::admin_service_client::AdminServiceClient;
use anabranch_api::v1::{DescribeTopicRequest, DescribeTopicResponse};
use anabranch_api::{Error, ErrorCode, NodeId, Result, TopicId, message};
use anabranch_transport::bulk::{self, Bulk, Message, Messages};
use anabranch_transport::{BROKER_ID_HEADER, sized};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;

use crate::Client;

/// How long a broker gets to answer a call that needs no disk.
pub const QUICK_CALL_TIMEOUT: Duration = Duration::from_secs(5);

/// Where a topic's partitions are led.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Route {
    pub id: TopicId,
    pub max_batch_bytes: usize,
    /// By partition. There is at least one.
    pub leaders: Vec<Option<Leader>>,
    /// The live brokers.
    pub brokers: Vec<BrokerAddress>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Leader {
    pub broker: BrokerAddress,
    pub epoch: i32,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct BrokerAddress {
    pub id: NodeId,
    pub address: String,
}

impl Route {
    /// The partition's leader, or why there is none.
    pub fn leader(&self, topic: &str, partition: i32) -> Result<&Leader> {
        match usize::try_from(partition).ok().and_then(|index| self.leaders.get(index)) {
            Some(Some(leader)) => Ok(leader),
            Some(None) => {
                let message = format!(
                    "{topic}-{partition} has no leader, as when its broker is down; `anabranch cluster` says why"
                );
                Err(Error::new(ErrorCode::LeaderNotAvailable, message))
            }
            None => {
                let last = self.leaders.len() - 1;
                let message = format!("topic {topic:?} has no partition {partition}; it has 0 to {last}");
                Err(Error::new(ErrorCode::UnknownPartition, message))
            }
        }
    }
}

impl TryFrom<DescribeTopicResponse> for Route {
    type Error = Error;

    fn try_from(response: DescribeTopicResponse) -> Result<Self> {
        let topic = response.topic.filter(|topic| !topic.partitions.is_empty()).ok_or_else(missing_topic)?;
        let brokers = response.brokers.into_iter();
        let brokers: Vec<_> =
            brokers.map(|one| BrokerAddress { id: NodeId(one.id), address: one.address }).collect();
        let leader = |partition: &anabranch_api::v1::Partition| {
            let broker = brokers.iter().find(|broker| Some(broker.id.0) == partition.leader)?;
            Some(Leader { broker: broker.clone(), epoch: partition.leader_epoch })
        };
        Ok(Self {
            id: TopicId::try_from(&topic.id)?,
            max_batch_bytes: usize::try_from(topic.max_batch_bytes).unwrap_or(0),
            leaders: topic.partitions.iter().map(leader).collect(),
            brokers,
        })
    }
}

pub(crate) fn missing_topic() -> Error {
    Error::new(ErrorCode::Internal, "the broker's answer holds no topic")
}

/// The requests of a streaming call, as they are sent to the paired channel.
pub type Outbox<T> = ReceiverStream<T>;

/// A channel whose receiving end is the request stream of a call.
pub fn outbox<T: Send + 'static>(capacity: usize) -> (mpsc::Sender<T>, Outbox<T>) {
    let (sender, receiver) = mpsc::channel(capacity);
    (sender, ReceiverStream::new(receiver))
}

impl Client {
    /// Looks a topic's route up, with one try.
    #[doc(hidden)]
    pub async fn route_once(&self, topic: &str, create_if_missing: bool) -> Result<Route> {
        self.describe_once(topic, create_if_missing, QUICK_CALL_TIMEOUT).await?.try_into()
    }

    /// Looks a topic's route up, with retries.
    #[doc(hidden)]
    pub async fn route(&self, topic: &str, create_if_missing: bool) -> Result<Route> {
        self.retrying(|time_limit| self.describe_once(topic, create_if_missing, time_limit)).await?.try_into()
    }

    pub(crate) async fn describe_once(
        &self,
        topic: &str,
        create_if_missing: bool,
        time_limit: Duration,
    ) -> Result<DescribeTopicResponse> {
        let request =
            self.request(message!(DescribeTopicRequest { name: topic.to_owned(), create_if_missing }));
        let call = async |channel| sized!(AdminServiceClient::new(channel)).describe_topic(request).await;
        let response = self.call_once(time_limit, call).await?;
        self.learn(&response.brokers);
        Ok(response)
    }

    /// Opens a batch stream to one broker: at its advertised address or, if that fails and the client
    /// allows it, by relay.
    #[doc(hidden)]
    pub async fn open_stream<Req: Bulk, Res: Message + Default>(
        &self,
        broker: &BrokerAddress,
        path: &'static str,
        capacity: usize,
    ) -> Result<(mpsc::Sender<Req>, Messages<Res>)> {
        let open = |address: String| {
            let (sender, requests) = outbox(capacity);
            let began = tokio::time::Instant::now();
            let mut request = self.request(requests);
            request.metadata_mut().insert(BROKER_ID_HEADER, broker.id.0.into());
            let opening = self.channel(&address, true).map(|channel| bulk::call(channel, path, request));
            async move {
                let opened = timeout(QUICK_CALL_TIMEOUT, opening?).await;
                let opened = opened.map_err(|_| Error::new(ErrorCode::TimedOut, "no answer"))?;
                Ok::<_, Error>((sender, opened.map_err(|error| self.judge(error, began))?))
            }
        };
        if self.shared.addresses.lock().relayed.contains(&broker.address) {
            return open(self.current_address()).await;
        }
        let BrokerAddress { id, address } = broker;
        let failure = match open(address.clone()).await {
            Ok(stream) => return Ok(stream),
            Err(error) => {
                error.context(format_args!("cannot reach broker {id} at its advertised address {address}"))
            }
        };
        let through = self.current_address();
        if !self.shared.settings.relay || through == *address {
            return Err(failure);
        }
        let stream = open(through.clone()).await.map_err(|_| failure.clone())?;
        tracing::warn!("{failure}; going through {through} instead (see the broker's --advertise)");
        self.shared.addresses.lock().relayed.insert(address.clone());
        Ok(stream)
    }
}

/// Logs a failure that is being retried: at once if it is unlikely to pass, else once it has lasted a while,
/// and then only now and then.
#[derive(Debug, Default)]
pub struct RetryLog {
    next_warning: Option<Instant>,
}

impl RetryLog {
    const QUIET_AT_FIRST: Duration = Duration::from_secs(2);
    const INTERVAL: Duration = Duration::from_secs(15);

    pub fn report(&mut self, error: &Error) {
        let now = Instant::now();
        let quiet = if error.code() == ErrorCode::DiskFull { Duration::ZERO } else { Self::QUIET_AT_FIRST };
        if now >= *self.next_warning.get_or_insert(now + quiet) {
            tracing::warn!("still trying: {error}");
            self.next_warning = Some(now + Self::INTERVAL);
        } else {
            tracing::debug!("trying again: {error}");
        }
    }

    pub fn clear(&mut self) {
        self.next_warning = None;
    }
}

/// A random id for a request or a member.
pub fn unique_id() -> String {
    uuid::Uuid::new_v4().to_string()
}

/// Cuts a timeout to a length that can be added to the present.
pub fn bounded(timeout: Duration) -> Duration {
    timeout.min(crate::builder::LONGEST_TIMEOUT)
}

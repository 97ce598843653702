//! Share groups (KIP-932).

mod dead_letters;
mod delivery;
mod locks;
mod member;
mod mirroring;
mod tools;
mod waiting;

use std::sync::Arc;

use anabranch_testkit::eventually;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::incremental_alter_configs_request::{AlterConfigsResource, AlterableConfig};
use kafka_protocol::messages::{DescribeConfigsRequest, IncrementalAlterConfigsRequest};

use self::member::{Delivery, Kind, Member};
use super::driver::{Driver, Handle};
use super::libraries::{Client, Library};
use super::record::Record;
use super::stage::{Stage, name};
use crate::queues::widen_timer_bounds;
use crate::support::Target;

const TOPIC_RESOURCE: i8 = 2;
const GROUP_RESOURCE: i8 = 32;
/// The value of the record that [`Queue::is_drained`] sends.
const LAST: i32 = 1_000_000;

/// A topic of one partition, and a share group that reads it from the start.
struct Queue {
    stage: Stage,
    client: Client,
    driver: Arc<Driver>,
    /// It is Java's, whose batches and transactions are the same in every case.
    producer: Handle,
    java: Arc<Driver>,
}

impl Queue {
    /// `configs` are the group's, as `NAME=VALUE`.
    async fn start(client: Client, configs: &[&str]) -> Self {
        Self::on(Target::start(1).await, client, configs).await
    }

    async fn on(target: Target, client: Client, configs: &[&str]) -> Self {
        if !target.is_kafka() {
            widen_timer_bounds(&target.client().await).await;
        }
        let stage = Stage::on(target).create_topic(1).await;
        let driver = stage.driver(client);
        let java =
            if client.library == Library::Java4 { driver.clone() } else { stage.driver(Client::java4()) };
        let producer = java.producer(&["linger.ms=50"]).await;
        let queue = Self { stage, client, driver, producer, java };
        let usual = ["share.auto.offset.reset=earliest", "share.heartbeat.interval.ms=300"];
        queue.configure(GROUP_RESOURCE, &queue.stage.group, &[&usual, configs].concat()).await;
        queue
    }

    /// Returns once the broker has the values, since Kafka answers before it does.
    async fn configure(&self, resource_type: i8, resource: &str, configs: &[&str]) {
        let pairs: Vec<_> = configs.iter().map(|pair| pair.split_once('=').unwrap()).collect();
        let changes = pairs.iter().map(|(key, value)| {
            AlterableConfig::default().with_name(name(key)).with_value(Some(name(value)))
        });
        let altered = AlterConfigsResource::default()
            .with_resource_type(resource_type)
            .with_resource_name(name(resource))
            .with_configs(changes.collect());
        let mut wire = self.stage.target.wire().await;
        let answer =
            wire.call(1, &IncrementalAlterConfigsRequest::default().with_resources(vec![altered])).await;
        assert_eq!(answer.responses[0].error_code, 0, "{answer:?}");

        let described = DescribeConfigsResource::default()
            .with_resource_type(resource_type)
            .with_resource_name(name(resource))
            .with_configuration_keys(Some(pairs.iter().map(|(key, _)| name(key)).collect()));
        let request = DescribeConfigsRequest::default().with_resources(vec![described]);
        let applied = async || {
            let found = wire.call(4, &request).await.results.remove(0).configs;
            let values =
                found.iter().map(|config| (config.name.as_str(), config.value.as_deref().unwrap_or("")));
            values.filter(|pair| pairs.contains(pair)).count()
        };
        eventually("the configs", applied, |count| *count == pairs.len()).await;
    }

    async fn send(&self, records: &[Record]) {
        self.producer.send(&self.stage.topic, records).await;
    }

    async fn send_numbers(&self, numbers: impl IntoIterator<Item = i32>) {
        self.send(&Record::numbered(numbers, 1)).await;
    }

    async fn join(&self) -> Member {
        self.join_with(&[]).await
    }

    async fn join_with(&self, properties: &[&str]) -> Member {
        // franz-go waits five seconds, and sends acknowledgements only between fetches.
        let wait: &[_] =
            if self.client.library == Library::FranzGo { &["fetch.max.wait.ms=300"] } else { &[] };
        let Stage { topic, group, .. } = &self.stage;
        Member::new(self.driver.share(topic, group, &[wait, properties].concat()).await)
    }

    /// A member that does not keep fetching while it holds records, as franz-go would. Java may still have sent one more
    /// fetch, if it polled just as the records arrived.
    async fn join_without_prefetch(&self) -> Member {
        match self.client.library {
            Library::FranzGo => self.join_with(&["share.acquire.mode=record_limit"]).await,
            _ => self.join().await,
        }
    }

    /// Checks that nothing is left to deliver: a new record is all that the members get.
    async fn is_drained(&self, members: &[&Member]) {
        self.send_numbers([LAST]).await;
        assert_eq!(attempts(&work(members, 1, |_| Kind::Accept).await), [(LAST, 1)]);
    }
}

/// Has the members poll and acknowledge until they have had `count` deliveries between them. In each round all of
/// them poll before any acknowledges.
async fn rounds(members: &[&Member], count: usize, decide: impl Fn(&Delivery) -> Kind) -> Vec<Vec<Delivery>> {
    let mut rounds = Vec::new();
    let round = async || {
        let mut polls = Vec::new();
        for member in members {
            polls.push(member.poll().await);
        }
        for (member, deliveries) in members.iter().zip(&polls) {
            member.try_acknowledge(deliveries, &decide).await.unwrap();
        }
        rounds.push(polls.concat());
        attempts(&rounds.concat())
    };
    eventually(&format!("{count} deliveries"), round, |all| all.len() >= count).await;
    rounds
}

async fn work(members: &[&Member], count: usize, decide: impl Fn(&Delivery) -> Kind) -> Vec<Delivery> {
    rounds(members, count, decide).await.concat()
}

/// Each delivery's number and delivery count, sorted.
fn attempts(deliveries: &[Delivery]) -> Vec<(i32, u16)> {
    let mut attempts: Vec<_> = deliveries.iter().map(|each| (each.number(), each.count)).collect();
    attempts.sort_unstable();
    attempts
}

fn first_attempts(numbers: impl IntoIterator<Item = i32>) -> Vec<(i32, u16)> {
    numbers.into_iter().map(|number| (number, 1)).collect()
}

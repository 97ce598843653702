//! The steps about topics and configs.

use anabranch_testkit::eventually;
use anabranch_testkit::wire::requests::{creatable, text};
use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::delete_topics_request::DeleteTopicState;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::StrBytes;

use super::side::{Answer, Side, answer, sorted};
use super::step::{Config, Edit, Resource};
use crate::configs::{self, GROUP, TOPIC};

impl Side<'_> {
    /// Kafka answers before its broker has acted on a change. It has, once it shows the second change after it.
    async fn until_applied(&mut self, error: i16) {
        const NAME: &str = "consumer.session.timeout.ms";
        let group = format!("{}-barrier", self.names.prefix);
        for _ in 0..if self.is_kafka && error == 0 { 2 } else { 0 } {
            self.barriers += 1;
            let value = (20_000 + self.barriers).to_string();
            assert_eq!(configs::edit(&mut self.wire, GROUP, &group, &[(NAME, 0, &value)]).await, 0);
            let shown =
                async || configs::described(&mut self.wire, GROUP, &group).await.remove(NAME).unwrap().0;
            eventually("Kafka to apply a change", shown, |shown| *shown == value).await;
        }
    }

    pub(super) async fn create_topic(
        &mut self,
        number: u8,
        partitions: i32,
        factor: i16,
        configs: &[Config],
        validate_only: bool,
    ) -> Answer {
        let topic = creatable(&self.topic(number).name, partitions, configs).with_replication_factor(factor);
        let request =
            CreateTopicsRequest::default().with_topics(vec![topic]).with_validate_only(validate_only);
        let created = self.wire.call(7, &request).await.topics.remove(0);
        if created.error_code == 0 && !validate_only {
            self.topic_ids.insert(number, created.topic_id);
            self.until_applied(0).await;
        }
        let set = created.configs.iter().flatten().filter(|config| config.config_source == 1);
        answer! {
            "error": created.error_code,
            "size": (created.num_partitions, created.replication_factor),
            "configs that are set": sorted(set.map(|config| config.name.to_string())),
        }
    }

    pub(super) async fn delete_topic(&mut self, number: u8, version: i16) -> Answer {
        let topic = self.topic(number);
        let request = DeleteTopicsRequest::default().with_timeout_ms(30_000);
        let request = match version {
            6 => request.with_topics(vec![DeleteTopicState::default().with_topic_id(topic.id)]),
            _ => request.with_topic_names(vec![topic.name]),
        };
        let error = self.wire.call(version, &request).await.responses[0].error_code;
        self.until_applied(error).await;
        answer! { "error": error }
    }

    pub(super) async fn add_partitions(&mut self, number: u8, count: i32) -> Answer {
        let topic = CreatePartitionsTopic::default().with_name(self.topic(number).name).with_count(count);
        let request = CreatePartitionsRequest::default().with_topics(vec![topic.with_assignments(None)]);
        let error = self.wire.call(3, &request.with_timeout_ms(30_000)).await.results[0].error_code;
        self.until_applied(error).await;
        answer! { "error": error }
    }

    pub(super) async fn metadata(&mut self, number: u8, creates: bool, version: i16) -> Answer {
        let request = self.topic(number).metadata().with_allow_auto_topic_creation(creates);
        let topic = self.wire.call(version, &request).await.topics.remove(0);
        if creates {
            self.until_applied(0).await;
        }
        let partitions = topic.partitions.iter().map(|one| {
            (
                one.partition_index,
                one.error_code,
                one.leader_id,
                one.leader_epoch,
                &one.replica_nodes,
                &one.isr_nodes,
            )
        });
        answer! { "error": topic.error_code, "internal": topic.is_internal, "partitions": sorted(partitions) }
    }

    fn resource(&mut self, resource: Resource) -> (i8, StrBytes) {
        match resource {
            Resource::Topic(number) => (TOPIC, self.topic(number).name.0),
            Resource::Group(group) => (GROUP, self.group_id(group).0),
        }
    }

    pub(super) async fn edit_configs(&mut self, resource: Resource, edits: &[Edit]) -> Answer {
        let (kind, name) = self.resource(resource);
        let edits = edits.iter().map(|edit| match *edit {
            Edit::Set((name, value)) => (name, 0, value),
            Edit::Delete(name) => (name, 1, ""),
            Edit::Append((name, value)) => (name, 2, value),
            Edit::Subtract((name, value)) => (name, 3, value),
        });
        let error = configs::edit(&mut self.wire, kind, &name, &Vec::from_iter(edits)).await;
        self.until_applied(error).await;
        answer! { "error": error }
    }

    pub(super) async fn replace_configs(&mut self, resource: Resource, configs: &[Config]) -> Answer {
        use alter_configs_request::{AlterConfigsResource, AlterableConfig};
        let (kind, name) = self.resource(resource);
        let config = |(name, value): &Config| {
            AlterableConfig::default().with_name(text(name)).with_value(Some(text(value)))
        };
        let resource = AlterConfigsResource::default().with_resource_type(kind).with_resource_name(name);
        let resources = vec![resource.with_configs(configs.iter().map(config).collect())];
        let error =
            self.wire.call(2, &AlterConfigsRequest::default().with_resources(resources)).await.responses[0]
                .error_code;
        self.until_applied(error).await;
        answer! { "error": error }
    }

    pub(super) async fn describe_configs(&mut self, resource: Resource) -> Answer {
        let (kind, name) = self.resource(resource);
        let described = self.wire.call(4, &configs::describe_request(kind, &name)).await.results.remove(0);
        let mut answer = answer! { "error": described.error_code };
        for config in described.configs {
            // Each server's defaults come from the settings that the tests give it, in its own way.
            let is_own = matches!(config.config_source, 1 | 8);
            let value = config.value.filter(|_| is_own || &*config.name != "segment.index.bytes");
            answer.insert(
                config.name.to_string(),
                format!("{value:?}, type {}, own {is_own}", config.config_type),
            );
        }
        answer
    }
}

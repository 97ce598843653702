//! Who subscribes to each topic, and which of them would be shown its lanes.

use std::collections::{BTreeMap, BTreeSet};

use anabranch_api::TopicId;
use anabranch_cluster::{Image, LaneRule};

use crate::model::MemberId;
use crate::shard::group::Group;

/// Kafka Connect names the consumers of its sink tasks so. Connectors keep state by partition number.
const SINK_TASK_PREFIX: &str = "connector-consumer-";

/// A member of a group of either type.
#[derive(Clone, Copy, Debug)]
pub(in crate::shard) struct Reader<'a> {
    pub(in crate::shard) id: &'a MemberId,
    pub(in crate::shard) instance_id: &'a str,
    pub(in crate::shard) principal: &'a str,
    pub(in crate::shard) client_id: &'a str,
    pub(in crate::shard) rack: &'a str,
    /// It learns of lanes from its assignment, and needs no rule.
    pub(in crate::shard) is_native: bool,
}

/// The subscribers of one topic.
#[derive(Debug, Default)]
pub(super) struct Audience {
    pub(super) count: usize,
    /// Those that `lanes.client.ids` does not match.
    pub(super) unmatched: BTreeSet<MemberId>,
    /// Those that it matches only by their instance ids, which the brokers must be told.
    pub(super) by_instance: BTreeMap<String, MemberId>,
}

impl Group {
    /// Calls `visit` with each member and each existing topic that it subscribes to.
    pub(in crate::shard) fn for_each_reader<'a>(
        &'a self,
        image: &Image,
        mut visit: impl FnMut(Reader<'a>, TopicId),
    ) {
        for subscribers in self.subscribers_by_subscription.values() {
            for id in &subscribers.members {
                let profile = &self.members[id].profile;
                let reader = Reader {
                    id,
                    instance_id: &profile.instance_id,
                    principal: &profile.principal,
                    client_id: &profile.client_id,
                    rack: &profile.rack,
                    is_native: !profile.uses_kafka_protocol,
                };
                subscribers
                    .matches
                    .iter()
                    .flat_map(|matches| &matches.topics)
                    .for_each(|topic| visit(reader, *topic));
            }
        }
        for (id, member) in &self.classic.members {
            let reader = Reader {
                id,
                instance_id: &member.instance_id,
                principal: &member.principal,
                client_id: &member.client_id,
                rack: self.rack_of(member),
                is_native: false,
            };
            let names = BTreeSet::from_iter(self.topics_of(member).unwrap_or_default());
            names
                .into_iter()
                .filter_map(|name| image.topic_ids.get(name))
                .for_each(|topic| visit(reader, *topic));
        }
    }

    pub(in crate::shard) fn readers_of(
        &self,
        image: &Image,
        is_wanted: impl Fn(TopicId) -> bool,
    ) -> BTreeMap<TopicId, Vec<Reader<'_>>> {
        let mut readers = BTreeMap::<_, Vec<_>>::new();
        self.for_each_reader(image, |reader, topic| {
            if is_wanted(topic) {
                readers.entry(topic).or_default().push(reader);
            }
        });
        readers
    }

    pub(super) fn audiences(&self, image: &Image, group: &str) -> BTreeMap<TopicId, Audience> {
        let rule = LaneRule { group, client_ids: image.lane_client_ids(group), instance_ids: &[] };
        let mut audiences = BTreeMap::<TopicId, Audience>::new();
        self.for_each_reader(image, |reader, topic| {
            let audience = audiences.entry(topic).or_default();
            audience.count += 1;
            if reader.is_native || rule.matches(reader.principal, reader.client_id) {
                return;
            }
            let own = [reader.instance_id.to_owned()];
            if !own[0].is_empty()
                && (LaneRule { instance_ids: &own, ..rule }).matches(reader.principal, reader.client_id)
            {
                audience.by_instance.insert(reader.instance_id.to_owned(), reader.id.clone());
            } else {
                audience.unmatched.insert(reader.id.clone());
            }
        });
        audiences
    }

    /// Why the coordinator must leave this group's assignments as its leader makes them, if it must.
    pub(in crate::shard) fn reason_not_to_steer(&self) -> Option<&'static str> {
        let members = &self.classic.members;
        if members.is_empty() {
            None
        } else if !self.has_classic_consumers() {
            Some("its members are not consumers, as Kafka Connect's workers are not")
        } else if self.classic.support.contains_key(crate::model::STREAMS_PROTOCOL) {
            Some("it is a Kafka Streams application, whose tasks are tied to their partitions")
        } else if members.values().any(|member| self.topics_of(member).is_none()) {
            Some("its members' subscriptions cannot be read")
        } else {
            None
        }
    }

    pub(in crate::shard) fn reason_against_lanes(&self) -> Option<&'static str> {
        if self.is_share() {
            return Some("it is a share group, which keeps each key in order with share.order=key");
        }
        let classic = self.classic.members.values().map(|member| &member.client_id);
        let mut client_ids = self.members.values().map(|member| &member.profile.client_id).chain(classic);
        let is_sink = client_ids.any(|client_id| client_id.starts_with(SINK_TASK_PREFIX));
        self.reason_not_to_steer()
            .or(is_sink.then_some("it is a Kafka Connect sink, which may keep state by partition"))
    }
}

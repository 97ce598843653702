//! Alters the configs of topics, groups, brokers and the cluster.

use anabranch_api::internal::change::Change as Kind;
use anabranch_api::internal::{BrokerConfigs, GroupConfigs, Settings, TopicInfo};
use anabranch_api::v1::AlterConfigsRequest;
use anabranch_api::v1::config_resource::Resource;
use anabranch_api::{Error, ErrorCode, NodeId, Result, TopicId};
use anabranch_cluster::config::{
    LANE_COMPRESSION, LANES_OF, REMOTE_STORAGE_ENABLE, Scope, Values, follows_source,
};
use anabranch_cluster::image::Topic;
use anabranch_cluster::{Image, PartitionId, names};

use super::leaders::change_partition;
use super::operations::refused;
use super::{Draft, bucket, invalid, lanes, topics};

/// Every node holds them all in memory, and a group's outlive the group. A group with a long id counts as several.
const MAX_GROUPS_WITH_CONFIGS: usize = 10_000;

pub(super) fn alter(draft: &mut Draft, request: &AlterConfigsRequest) -> Result<()> {
    match request.resource.as_ref().and_then(|resource| resource.resource.as_ref()) {
        Some(Resource::Topic(name)) => alter_topic(draft, name, request),
        Some(Resource::Group(name)) => alter_group(draft, name, request),
        Some(Resource::Broker(id)) => alter_broker(draft, NodeId(*id), request),
        Some(Resource::Cluster(_)) => alter_cluster(draft, request),
        None => Err(invalid("the request must name a topic, a group, a broker or the cluster")),
    }
}

fn edited(image: &Image, scope: Scope, present: &Values, request: &AlterConfigsRequest) -> Result<Values> {
    let kept = if request.unset_others { Values::new() } else { present.clone() };
    scope.edit(image, kept, request.set.clone(), &request.unset)
}

fn alter_topic(draft: &mut Draft, name: &str, request: &AlterConfigsRequest) -> Result<()> {
    let image = draft.image();
    // As in Kafka, a bad value is reported before an unknown topic.
    let topic = image
        .require_topic(name)
        .or_else(|unknown| Scope::Topic.check(image, &request.set).and(Err(unknown)))?;
    if topic.view.is_some() {
        let configs = edited_lane_configs(image, topic, request)?;
        if configs != topic.configs {
            draft.push(Kind::Topic(TopicInfo { configs, ..topic.to_info() }));
        }
        return Ok(());
    }
    if topic.is_audit_topic() {
        let mut names = request.set.keys().chain(&request.unset);
        if request.unset_others
            || !names.all(|name| matches!(name.as_str(), "retention.ms" | "retention.bytes"))
        {
            let message = format!("only retention.ms and retention.bytes of {name} can be changed");
            return Err(Error::new(ErrorCode::NotAllowed, message));
        }
    } else if topic.internal {
        let message = format!("the configs of {name} are fixed, since the cluster keeps its own state there");
        return Err(Error::new(ErrorCode::NotAllowed, message));
    }
    let id = topic.id;
    let info =
        TopicInfo { configs: edited(image, Scope::Topic, &topic.configs, request)?, ..topic.to_info() };
    let names = info.configs.keys().chain(topic.configs.keys());
    let mut changed = names.filter(|name| info.configs.get(*name) != topic.configs.get(*name));
    if let Some(name) = changed.find(|name| follows_source(name)) {
        topic.refuse_mirrored(&format!("has its source's {name}"))?;
    }
    let before = image.clone();
    draft.push(Kind::Topic(info));
    // A topic that was tiered before its cluster lost the bucket can still be given other configs.
    if before.bucket.is_some() || request.set.contains_key(REMOTE_STORAGE_ENABLE) {
        bucket::check_tiering(draft.image(), id)?;
    }
    bucket::review_history(draft, &before, id)?;
    recheck_partitions(draft, id);
    Ok(())
}

fn edited_lane_configs(image: &Image, topic: &Topic, request: &AlterConfigsRequest) -> Result<Values> {
    let source = image.source_of(topic);
    let mut set = request.set.clone();
    // Tools that keep configs as declared send back what they were shown.
    set.retain(|name, value| name != LANES_OF || *value != source.name);
    if set.keys().chain(&request.unset).any(|name| name != LANE_COMPRESSION) {
        image.refuse_lanes(topic, "change the configs of")?;
    }
    lanes::check_configs(image, source, &set)?;
    edited(image, Scope::Topic, &topic.configs, &AlterConfigsRequest { set, ..request.clone() })
}

fn alter_group(draft: &mut Draft, group: &str, request: &AlterConfigsRequest) -> Result<()> {
    names::check_group(group)?;
    let image = draft.image();
    let present = image.group_configs.get(group).cloned().unwrap_or_default();
    let values = edited(image, Scope::Group, &present, request)?;
    if values == *present {
        return Ok(());
    }
    let weight = |id: &str| id.len().div_ceil(names::LONG_ID_BYTES);
    let taken = || image.group_configs.keys().map(|id| weight(id)).sum::<usize>();
    if present.is_empty() && taken() + weight(group) > MAX_GROUPS_WITH_CONFIGS {
        return Err(refused(format!(
            "{MAX_GROUPS_WITH_CONFIGS} groups have configs, which is the most; delete the configs of unused groups"
        )));
    }
    let asked_ms = values.get("consumer.heartbeat.interval.ms").and_then(|ms| ms.trim().parse::<i32>().ok());
    draft.push(Kind::GroupConfigs(GroupConfigs { group: group.to_owned(), values }));
    let session_timeout_ms = draft.image().group_config(group).session_timeout_ms;
    if asked_ms.is_some_and(|interval_ms| interval_ms >= session_timeout_ms) {
        let message = format!(
            "consumer.heartbeat.interval.ms must be less than consumer.session.timeout.ms, {session_timeout_ms}"
        );
        return Err(Error::new(ErrorCode::InvalidConfig, message));
    }
    Ok(())
}

fn alter_broker(draft: &mut Draft, id: NodeId, request: &AlterConfigsRequest) -> Result<()> {
    let image = draft.image();
    if !image.brokers.contains_key(&id) {
        return Err(Error::new(ErrorCode::UnknownNode, format!("there is no broker {id}")));
    }
    let present = image.broker_configs.get(&id).cloned().unwrap_or_default();
    let values = edited(image, Scope::Broker, &present, request)?;
    if values != *present {
        draft.push(Kind::BrokerConfigs(BrokerConfigs { broker: id.0, values }));
    }
    Ok(())
}

fn alter_cluster(draft: &mut Draft, request: &AlterConfigsRequest) -> Result<()> {
    let values = edited(draft.image(), Scope::Cluster, &draft.image().settings, request)?;
    let before = draft.image().clone();
    draft.push(Kind::Settings(Settings { values }));
    bucket::follow_url(draft)?;
    for &id in before.topics.keys() {
        bucket::review_history(draft, &before, id)?;
        recheck_partitions(draft, id);
    }
    let settings = draft.image().cluster_settings();
    if settings.classic_session_timeouts_ms.is_empty() {
        let message = "group.min.session.timeout.ms may not be above group.max.session.timeout.ms";
        return Err(Error::new(ErrorCode::InvalidConfig, message));
    }
    // A default that cannot be met would stop every topic from being created on first use.
    match settings.default_replication_factor {
        Some(factor) if request.set.contains_key("default.replication.factor") => {
            topics::check_replication_factor(draft.image(), factor).map(drop)
        }
        _ => Ok(()),
    }
}

/// A lower `min.insync.replicas` lets high watermarks move again, past replicas that were eligible to lead. And
/// `unclean.leader.election.enable` may give a partition a leader.
pub(super) fn recheck_partitions(draft: &mut Draft, topic: TopicId) {
    let present = draft.image().topics[&topic].clone();
    for (index, partition) in present.indexed() {
        if partition.has_candidates_outside_isr() || partition.is_moving() || partition.leader.is_none() {
            change_partition(draft, PartitionId::new(topic, index), |_| false);
        }
    }
}

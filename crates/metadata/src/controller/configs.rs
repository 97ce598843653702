//! Alters topic configs and cluster settings.

use std::collections::BTreeMap;

use anabranch_api::internal::change::Change as Kind;
use anabranch_api::internal::{Settings, TopicInfo};
use anabranch_api::v1::AlterConfigsRequest;
use anabranch_api::v1::config_resource::Resource;
use anabranch_api::{Error, ErrorCode, Result, TopicId};
use anabranch_cluster::PartitionId;
use anabranch_cluster::config::{LANES_OF, check_cluster_setting, check_topic_config};

use super::leaders::change_partition;
use super::{Draft, invalid, topics};

type Values = BTreeMap<String, String>;
type Check = fn(&str, Option<&str>) -> Result<()>;

pub(super) fn alter(draft: &mut Draft, request: AlterConfigsRequest) -> Result<()> {
    let AlterConfigsRequest { resource, set, unset, unset_others, .. } = request;
    let sets_factor = set.contains_key("default.replication.factor");
    let kept = |present: &Values| if unset_others { Values::new() } else { present.clone() };
    match resource.and_then(|resource| resource.resource) {
        Some(Resource::Topic(name)) => {
            let topic = draft.image().require_topic(&name)?;
            // Tools that keep configs as declared send back what they were shown.
            let source = &draft.image().source_of(topic).name;
            let restates = |(name, value): (&String, &String)| name == LANES_OF && value == source;
            if topic.view.is_some() && unset.is_empty() && !set.is_empty() && set.iter().all(restates) {
                return Ok(());
            }
            draft.image().refuse_lanes(topic, "change the configs of")?;
            let info = topic.to_info();
            if info.internal {
                let message =
                    format!("the configs of {name} are fixed, since the cluster keeps its own state there");
                return Err(Error::new(ErrorCode::NotAllowed, message));
            }
            let configs = edit(kept(&info.configs), set, &unset, check_topic_config)?;
            let id = TopicId::try_from(&info.id)?;
            draft.push(Kind::Topic(TopicInfo { configs, ..info }));
            recheck_partitions(draft, id);
            Ok(())
        }
        Some(Resource::Cluster(_)) => {
            let values = edit(kept(&draft.image().settings), set, &unset, check_cluster_setting)?;
            draft.push(Kind::Settings(Settings { values }));
            draft
                .image()
                .topics
                .keys()
                .copied()
                .collect::<Vec<_>>()
                .into_iter()
                .for_each(|id| recheck_partitions(draft, id));
            // A default that cannot be met would stop every topic from being created on first use.
            let factor = draft.image().cluster_settings().default_replication_factor.filter(|_| sets_factor);
            factor.map_or(Ok(()), |factor| topics::check_replication_factor(draft.image(), factor).map(drop))
        }
        None => Err(invalid("the request must name a topic or the cluster")),
    }
}

/// A lower `min.insync.replicas` lets high watermarks move again, past replicas that were eligible to lead.
fn recheck_partitions(draft: &mut Draft, topic: TopicId) {
    let present = draft.image().topics[&topic].clone();
    for (index, _) in present
        .indexed()
        .filter(|(_, one)| one.leader_candidates().count() > one.in_sync_replicas.len() || one.is_moving())
    {
        change_partition(draft, PartitionId::new(topic, index), |_| false);
    }
}

fn edit(mut values: Values, set: Values, unset: &[String], check: Check) -> Result<Values> {
    check_values(&set, check)?;
    for name in unset {
        check(name, None)?;
        if set.contains_key(name) {
            return Err(Error::new(ErrorCode::InvalidConfig, format!("{name} cannot be both set and unset")));
        }
        values.remove(name);
    }
    values.extend(set);
    Ok(values)
}

pub(super) fn check_values(values: &Values, check: Check) -> Result<()> {
    values.iter().try_for_each(|(name, value)| check(name, Some(value)))
}

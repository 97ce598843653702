//! During a restore, takes a broker's copy of the metadata in place of an older backup or copy.

use anabranch_api::NodeId;
use anabranch_api::internal::change::Change as Kind;
use anabranch_api::internal::{
    BrokerConfigs, ClusterInfo, DeletedTopic, GroupConfigs, NodeKey, RestoreSource, UserInfo,
};
use anabranch_api::v1::Quota;
use anabranch_cluster::Image;

use super::restore::{EpochJump, load};
use super::{Controller, Draft};

impl Controller {
    /// Does nothing unless the copy is the newest so far. Every broker's session ends, so that each says again what
    /// it holds: some of its logs may be of topics that were unknown.
    pub fn adopt_copy(&self, draft: &mut Draft, broker: NodeId, copy: &Image, now_ms: i64) {
        let present = draft.image().clone();
        let Some((cluster, copied_cluster)) = present.cluster.as_ref().zip(copy.cluster.as_ref()) else {
            return;
        };
        if !present.is_restoring_older_than(copy.cluster_id(), copy.version) {
            return;
        }
        draft.push(Kind::Cluster(ClusterInfo {
            cluster_version: cluster.cluster_version.max(copied_cluster.cluster_version),
            restoring_since: cluster.restoring_since,
            restore_source: Some(RestoreSource { version: copy.version, broker: Some(broker.0) }),
            leaderships: cluster.leaderships.clone(),
            ..copied_cluster.clone()
        }));
        remove_security(draft, &present);
        remove_own_configs(draft, &present);
        remove_topics(draft, &present, copy);
        load(draft, copy, EpochJump::new(now_ms, now_ms));
        for removed in present.brokers.values().filter(|one| !copy.brokers.contains_key(&NodeId(one.id))) {
            draft.push(Kind::NodeRemoved(NodeKey { role: removed.role, id: removed.id }));
        }
        self.reconcile_cluster(draft);
    }
}

fn remove_security(draft: &mut Draft, present: &Image) {
    for name in present.security.users.keys() {
        draft.push(Kind::User(UserInfo { name: name.clone(), ..UserInfo::default() }));
    }
    for acl in present.security.acls.iter() {
        draft.push(Kind::AclRemoved(acl.clone()));
    }
    if present.security.oidc.is_some() {
        draft.push(Kind::Oidc(Default::default()));
    }
    for quota in present.security.quotas.iter() {
        draft.push(Kind::Quota(Quota { entity: quota.entity, ..Quota::default() }));
    }
}

fn remove_own_configs(draft: &mut Draft, present: &Image) {
    for id in present.broker_configs.keys() {
        draft.push(Kind::BrokerConfigs(BrokerConfigs { broker: id.0, ..BrokerConfigs::default() }));
    }
    for group in present.group_configs.keys() {
        draft.push(Kind::GroupConfigs(GroupConfigs { group: group.clone(), ..GroupConfigs::default() }));
    }
}

/// Removes the topics that the copy lacks. That deletes no record: only a deletion that the copy itself holds does.
fn remove_topics(draft: &mut Draft, present: &Image, copy: &Image) {
    let deleted: Vec<_> =
        present.sources_first().filter(|topic| !copy.topics.contains_key(&topic.id)).collect();
    for topic in deleted.into_iter().rev() {
        let id = topic.id.to_bytes();
        draft.push(Kind::TopicDeleted(DeletedTopic { id: id.clone(), ..DeletedTopic::default() }));
        draft.push(Kind::DeletionFinished(id));
    }
}

//! Mirrors: an operator's changes to them, and what the brokers that run them find at the source.

use std::collections::HashSet;
use std::sync::Arc;

use anabranch_api::internal::change::Change as Kind;
use anabranch_api::internal::mirror_edit::Edit;
use anabranch_api::internal::{
    ClusterInfo, FollowTopic, MirrorDefinition, MirrorEdit, MirrorInfo, MirrorPhase, PromoteTopic,
    SealTopics, TopicInfo, TopicMirror,
};
use anabranch_api::v1::{Acl, AddPartitionsRequest, CreateTopicRequest, DeleteTopicRequest};
use anabranch_api::{Error, ErrorCode, Result, TopicId};
use anabranch_cluster::Image;
use anabranch_cluster::config::{self, Scope};
use anabranch_cluster::image::{Mirror, Topic};
use bytes::Bytes;
use prost::Message;

use super::operations::refused;
use super::{Controller, Draft, configs, invalid, restore, security, topics};

const MAX_MIRRORS: usize = 100;
const MAX_SOURCE_BYTES: usize = 1 << 20;
/// Room for the ids that the source has given to producers which never wrote to the promoted topics.
const PRODUCER_ID_MARGIN: i64 = 1_000_000;
/// No cluster counts this far, so a higher id was made up by its client.
const MAX_IMPORTED_PRODUCER_ID: i64 = 1 << 62;

impl Controller {
    pub(super) fn edit_mirror(&mut self, draft: &mut Draft, request: MirrorEdit) -> Result<()> {
        let MirrorEdit { name, source_cluster_id, edit, .. } = request;
        restore::check_finished(draft.image())?;
        let edit =
            edit.ok_or_else(|| invalid("the request names no change to a mirror that is known here"))?;
        if let Edit::Create(definition) = edit {
            return create(draft, name, source_cluster_id, definition);
        }
        let mirror = draft.image().require_mirror(&name)?.clone();
        if !source_cluster_id.is_empty() && source_cluster_id != mirror.info.source_cluster_id {
            return Err(refused(format!("the mirror {name:?} is now of another cluster")));
        }
        match edit {
            Edit::Create(_) => unreachable!("it was handled above"),
            Edit::Alter(MirrorDefinition { source, settings }) => {
                put(draft, mirror.altered(source, settings.unwrap_or_default())?)?
            }
            Edit::Pause(_) => draft.push(Kind::Mirror(MirrorInfo { paused: true, ..mirror.info.clone() })),
            Edit::Resume(now_ms) => resume(draft, &mirror, now_ms),
            Edit::Delete(with_topics) => delete(draft, &mirror, with_topics)?,
            Edit::Follow(followed) => self.follow_topic(draft, &mirror, followed)?,
            Edit::Stop(stop) => {
                let topic = topic_of(draft.image(), &mirror, &stop.topic_id)?;
                if topic.followed().is_some_and(|link| link.stopped.is_empty()) {
                    change_link(draft, &topic, |link| link.stopped = stop.reason);
                }
            }
            Edit::Remember(seen) => {
                let topic = topic_of(draft.image(), &mirror, &seen.topic_id)?;
                if topic.mirrored().is_some() {
                    change_link(draft, &topic, |link| link.last_seen.extend(seen.partitions));
                }
            }
            Edit::Seal(sealed) => seal(draft, &mirror, &sealed)?,
            Edit::Promote(promoted) => promote(draft, &mirror, &promoted)?,
            Edit::Acls(followed) => follow_acls(draft, &mirror, followed.acls)?,
        }
        Ok(())
    }

    fn follow_topic(&mut self, draft: &mut Draft, mirror: &Mirror, followed: FollowTopic) -> Result<()> {
        let FollowTopic { name, source_topic_id, partitions, mut configs } = followed;
        configs.retain(|name, _| config::follows_source(name));
        Scope::Topic.check(draft.image(), &configs)?;
        let Some(topic) = draft.image().topic(&name).cloned() else {
            if !mirror.takes_topic(&name) {
                return Ok(());
            }
            let request = CreateTopicRequest {
                name: name.clone(),
                partitions: Some(partitions),
                replication_factor: mirror.settings().replication_factor.filter(|factor| *factor > 0),
                configs,
                ..CreateTopicRequest::default()
            };
            self.create_topic(draft, request)?;
            let link =
                TopicMirror { mirror: mirror.name().to_owned(), source_topic_id, ..TopicMirror::default() };
            let created = draft.image().require_topic(&name)?.to_info();
            draft.push(Kind::Topic(TopicInfo { mirror: Some(link), ..created }));
            return Ok(());
        };
        if topic.mirror.as_ref().is_none_or(|link| link.mirror != mirror.name()) {
            return Err(Error::new(ErrorCode::TopicExists, format!("topic {name:?} already exists")));
        }
        let Some(link) = topic.followed().filter(|link| link.stopped.is_empty()) else { return Ok(()) };
        if !link.source_topic_id.is_empty()
            && !source_topic_id.is_empty()
            && link.source_topic_id != source_topic_id
        {
            let reason = "it was deleted at the source and created again; delete it here to copy the new one, or \
                          promote it with --force to keep the old one";
            change_link(draft, &topic, |link| link.stopped = reason.to_owned());
            return Ok(());
        }

        configs.extend(topic.configs.clone().into_iter().filter(|(name, _)| !config::follows_source(name)));
        let mut link = link.clone();
        if link.source_topic_id.is_empty() {
            link.source_topic_id = source_topic_id;
        }
        let info = TopicInfo { configs, mirror: Some(link), ..topic.to_info() };
        if info != topic.to_info() {
            draft.push(Kind::Topic(info));
            configs::recheck_partitions(draft, topic.id);
        }
        if partitions as usize > topic.partitions.len() && topic.group_lanes.growth.is_none() {
            let request =
                AddPartitionsRequest { topic: name, total_partitions: partitions, ..Default::default() };
            self.add_partitions(draft, &request)?;
        }
        Ok(())
    }
}

/// A topic that a mirror would copy is never created by first use, since it would lack the source's settings.
pub(super) fn check_automatic_creation(image: &Image, name: &str) -> Result<()> {
    let mirror = image.mirrors.values().find(|mirror| mirror.takes_topic(name));
    let Some(mirror) = mirror.filter(|_| image.topic(name).is_none()) else { return Ok(()) };
    let message = format!(
        "topic {name:?} does not exist, and is not created automatically, since the mirror {:?} would copy it",
        mirror.name()
    );
    Err(Error::new(ErrorCode::UnknownTopic, message))
}

fn create(
    draft: &mut Draft,
    name: String,
    source_cluster_id: String,
    definition: MirrorDefinition,
) -> Result<()> {
    let image = draft.image();
    if image.cluster_version() < 2 {
        return Err(refused("mirrors need cluster version 2; run `anabranch cluster raise-version 2`"));
    }
    if image.mirrors.contains_key(&name) {
        return Err(Error::new(ErrorCode::MirrorExists, format!("the mirror {name:?} already exists")));
    }
    if image.mirrors.len() >= MAX_MIRRORS {
        return Err(refused(format!("a cluster may have at most {MAX_MIRRORS} mirrors; delete one first")));
    }
    let MirrorDefinition { source, settings } = definition;
    put(
        draft,
        Mirror::new(MirrorInfo { name, source, source_cluster_id, settings, ..MirrorInfo::default() })?,
    )
}

fn put(draft: &mut Draft, mirror: Mirror) -> Result<()> {
    if mirror.info.source.as_ref().map_or(0, Message::encoded_len) > MAX_SOURCE_BYTES {
        return Err(invalid("a source's addresses, certificates and login may have at most 1 MiB in all"));
    }
    if mirror.settings().replication_factor() > 0 {
        topics::check_replication_factor(draft.image(), mirror.settings().replication_factor())?;
    }
    draft.push(Kind::Mirror(mirror.info));
    Ok(())
}

fn topics_of(image: &Image, mirror: &Mirror) -> Vec<Arc<Topic>> {
    image.topics_of_mirror(mirror.name()).cloned().collect()
}

fn topic_of(image: &Image, mirror: &Mirror, id: &Bytes) -> Result<Arc<Topic>> {
    let id = TopicId::try_from(id)?;
    let is_ours =
        |topic: &&Arc<Topic>| topic.mirror.as_ref().is_some_and(|link| link.mirror == mirror.name());
    image.topics.get(&id).filter(is_ours).cloned().ok_or_else(|| {
        Error::new(
            ErrorCode::UnknownTopic,
            format!("the mirror {:?} has no topic with the id {id}", mirror.name()),
        )
    })
}

fn change_link(draft: &mut Draft, topic: &Topic, change: impl FnOnce(&mut TopicMirror)) {
    let mut info = topic.to_info();
    change(info.mirror.as_mut().expect("the topic is a mirror's"));
    draft.push(Kind::Topic(info));
}

fn resume(draft: &mut Draft, mirror: &Mirror, now_ms: i64) {
    draft.push(Kind::Mirror(MirrorInfo { paused: false, ..mirror.info.clone() }));
    for topic in topics_of(draft.image(), mirror) {
        if topic.followed().is_some_and(|link| !link.stopped.is_empty()) {
            change_link(draft, &topic, |link| {
                link.stopped.clear();
                link.resumed_ms = now_ms;
            });
        }
    }
}

fn delete(draft: &mut Draft, mirror: &Mirror, with_topics: bool) -> Result<()> {
    for topic in topics_of(draft.image(), mirror) {
        if topic.mirrored().is_none() {
            change_link(draft, &topic, |link| {
                let promoted_at = std::mem::take(&mut link.promoted_at);
                *link = TopicMirror { phase: link.phase, promoted_at, ..TopicMirror::default() };
            });
        } else if with_topics {
            topics::delete(draft, &DeleteTopicRequest { name: topic.name.clone(), ..Default::default() })?;
        } else {
            return Err(refused(format!(
                "the mirror {:?} still copies topic {:?}; promote its topics to keep them, or give --delete-topics",
                mirror.name(),
                topic.name
            )));
        }
    }
    draft.push(Kind::MirrorRemoved(mirror.name().to_owned()));
    Ok(())
}

fn seal(draft: &mut Draft, mirror: &Mirror, sealed: &SealTopics) -> Result<()> {
    for id in &sealed.topic_ids {
        let topic = topic_of(draft.image(), mirror, id)?;
        if topic.followed().is_some() {
            change_link(draft, &topic, |link| link.set_phase(MirrorPhase::Sealing));
        }
    }
    if sealed.promotes_mirror && !mirror.info.promoted {
        if let Some(new) = draft.image().topics_of_mirror(mirror.name()).find(|one| one.followed().is_some())
        {
            return Err(Error::new(
                ErrorCode::Unavailable,
                format!("topic {:?} has only just come", new.name),
            ));
        }
        draft.push(Kind::Mirror(MirrorInfo { promoted: true, paused: false, ..mirror.info.clone() }));
    }
    Ok(())
}

fn promote(draft: &mut Draft, mirror: &Mirror, promoted: &PromoteTopic) -> Result<()> {
    let PromoteTopic { topic_id, logs, last_seen } = promoted;
    let topic = topic_of(draft.image(), mirror, topic_id)?;
    if topic.mirrored().is_none() {
        return Ok(());
    }
    let epochs = topic.partitions.iter().map(|partition| partition.leader_epoch);
    if topic.followed().is_some() || !epochs.eq(logs.iter().map(|log| log.leader_epoch)) {
        return Err(Error::new(
            ErrorCode::Unavailable,
            format!("a leader of {:?} has just changed", topic.name),
        ));
    }
    change_link(draft, &topic, |link| {
        link.set_phase(MirrorPhase::Promoted);
        link.stopped.clear();
        link.last_seen.clone_from(last_seen);
        link.promoted_at = logs.iter().map(|log| log.end_offset).collect();
        link.copied_ends = logs.iter().map(|log| log.copied_end_offset).collect();
        link.aborted_from =
            (0..).zip(logs).filter_map(|(index, log)| Some((index, log.aborted_from?))).collect();
    });

    let imported = logs.iter().map(|log| log.max_producer_id);
    let Some(highest) = imported.filter(|id| (0..MAX_IMPORTED_PRODUCER_ID).contains(id)).max() else {
        return Ok(());
    };
    let cluster = draft.image().cluster.clone().expect("a cluster with a mirror is founded");
    let min_producer_id = highest + PRODUCER_ID_MARGIN;
    if min_producer_id > cluster.min_producer_id {
        draft.push(Kind::Cluster(ClusterInfo { min_producer_id, ..cluster }));
        draft.push(Kind::NextProducerId(min_producer_id.max(draft.image().next_producer_id)));
    }
    Ok(())
}

/// An ACL that was here first is not the mirror's to remove.
fn follow_acls(draft: &mut Draft, mirror: &Mirror, wanted: Vec<Acl>) -> Result<()> {
    if mirror.info.promoted || !mirror.settings().acls() {
        return Ok(());
    }
    let present = &draft.image().security.acls;
    let is_wanted: HashSet<_> = wanted.iter().collect();
    let (mut acls, remove): (Vec<_>, Vec<_>) =
        mirror.info.acls.iter().cloned().partition(|acl| is_wanted.contains(acl));
    let add: Vec<_> = wanted.iter().filter(|acl| !present.contains(acl)).cloned().collect();
    if add.is_empty() && remove.is_empty() {
        return Ok(());
    }
    acls.retain(|acl| present.contains(acl));
    acls.extend(add.iter().cloned());
    security::edit_acls(draft, anabranch_api::internal::AclEdit { add, remove, ..Default::default() })?;
    draft.push(Kind::Mirror(MirrorInfo { acls, ..mirror.info.clone() }));
    Ok(())
}

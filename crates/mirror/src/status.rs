//! A mirror as operators see it. Nothing here reads the source's TLS settings or login.

use std::collections::HashSet;

use anabranch_api::Result;
use anabranch_api::internal::{MirrorPhase, MirrorProgress};
use anabranch_api::v1::{self, MirrorState};
use anabranch_cluster::image::{Mirror, Topic};
use anabranch_cluster::{Image, PartitionId};

use crate::Link;
use crate::groups::ahead_at_source;
use crate::progress::Progress;
use crate::promotion::as_promoted;

/// The most problems, and the most notes, that are listed.
const MAX_LISTED: usize = 100;
/// A topic that was level with its source this recently has caught up, although more keeps coming.
const CAUGHT_UP_MS: i64 = 1000;

/// A loss is a problem for this long, so that it raises an alert. Afterwards it is a note.
const LOSS_IS_PROBLEM_MS: i64 = 3_600_000;

/// What the source deleted of a mirror's topics before it was copied: the recent losses, and the others.
pub(crate) fn losses(image: &Image, mirror: &str, now_ms: i64) -> [Vec<String>; 2] {
    let [mut recent, mut others] = [Vec::new(), Vec::new()];
    for topic in image.topics_of_mirror(mirror) {
        for (index, seen) in topic.mirror.iter().flat_map(|link| &link.last_seen) {
            let Some(loss) = seen.loss else { continue };
            let list = if now_ms - loss.noticed_ms < LOSS_IS_PROBLEM_MS { &mut recent } else { &mut others };
            let first = loss.first_offset;
            let last = loss.end_offset - 1;
            let name = &topic.name;
            list.push(format!(
                "the source deleted offsets {first} to {last} of {name}-{index} before they were copied"
            ));
        }
    }
    [recent, others]
}

pub(crate) fn summary(image: &Image, mirror: &Mirror) -> v1::Mirror {
    let source = mirror.info.source.as_ref();
    let has_tls = source.is_some_and(|source| source.tls.is_some());
    let security_protocol = match (source.is_some_and(|source| source.login.is_some()), has_tls) {
        (false, false) => "PLAINTEXT",
        (false, true) => "SSL",
        (true, false) => "SASL_PLAINTEXT",
        (true, true) => "SASL_SSL",
    };
    let states: Vec<_> = image.topics_of_mirror(mirror.name()).map(|topic| state_of(mirror, topic)).collect();
    let count = |state| states.iter().filter(|one| **one == state).count() as i32;
    let state = match (mirror.info.promoted, mirror.info.paused) {
        (true, _) if count(MirrorState::Promoting) > 0 => MirrorState::Promoting,
        (true, _) => MirrorState::Promoted,
        (false, true) => MirrorState::Paused,
        (false, false) => MirrorState::Copying,
    };
    v1::Mirror {
        name: mirror.name().to_owned(),
        bootstrap_servers: source.map(|source| source.bootstrap_servers.clone()).unwrap_or_default(),
        security_protocol: security_protocol.to_owned(),
        source_cluster_id: mirror.info.source_cluster_id.clone(),
        settings: Some(mirror.settings().clone()),
        state: state.into(),
        topics: states.len() as i32,
        promoted_topics: count(MirrorState::Promoted),
        stopped_topics: count(MirrorState::Stopped),
    }
}

pub(crate) fn state_of(mirror: &Mirror, topic: &Topic) -> MirrorState {
    match topic.mirrored() {
        None => MirrorState::Promoted,
        Some(link) if link.phase() == MirrorPhase::Sealing => MirrorState::Promoting,
        Some(link) if !link.stopped.is_empty() => MirrorState::Stopped,
        Some(_) if mirror.info.paused => MirrorState::Paused,
        Some(_) => MirrorState::Copying,
    }
}

/// How many offsets the source has that are not committed here, if that is known.
pub(crate) fn lag_records(progress: &MirrorProgress) -> Option<i64> {
    let source = progress.source?;
    Some((source.high_watermark - progress.high_watermark.max(source.log_start_offset)).max(0))
}

impl Link {
    pub(crate) async fn describe(&self, with_partitions: bool) -> Result<v1::DescribeMirrorResponse> {
        let (image, mirror) = self.current()?;
        let progress = self.progress(&image, false).await;
        let mut topics: Vec<_> = image
            .topics_of_mirror(&self.name)
            .map(|topic| describe_topic(&mirror, topic, &progress))
            .collect();
        topics.sort_by(|a, b| a.name.cmp(&b.name));

        let of_topics = topics.iter().map(|topic| match topic.state() {
            MirrorState::Stopped => format!("topic {:?} has stopped: {}", topic.name, topic.problem),
            _ => topic.problem.clone(),
        });
        let running = topics.iter().filter(|topic| topic.state() != MirrorState::Stopped);
        let of_partitions =
            running.flat_map(|topic| &topic.partitions).map(|partition| partition.problem.clone());
        let [recent_losses, other_losses] = losses(&image, &self.name, self.cluster.broker.now_ms());
        let problems =
            each_once(of_topics.chain(of_partitions).chain(recent_losses).chain(progress.report.problems));
        let of_logs = progress.partitions.into_values().map(|partition| partition.note);
        let of_groups = progress.report.groups.iter().filter_map(ahead_at_source);
        let notes = each_once(of_logs.chain(other_losses).chain(of_groups).chain(progress.report.notes));
        if !with_partitions {
            topics.iter_mut().for_each(|topic| topic.partitions.clear());
        }
        let groups = progress.report.groups;
        Ok(v1::DescribeMirrorResponse {
            mirror: Some(summary(&image, &mirror)),
            topics,
            groups,
            problems,
            notes,
        })
    }
}

fn describe_topic(mirror: &Mirror, topic: &Topic, progress: &Progress) -> v1::MirroredTopic {
    let name = &topic.name;
    let mut described = v1::MirroredTopic {
        name: name.clone(),
        state: state_of(mirror, topic).into(),
        partition_count: topic.partitions.len() as i32,
        ..v1::MirroredTopic::default()
    };
    let Some(link) = topic.mirrored() else {
        described.partitions = as_promoted(topic);
        described.caught_up = true;
        described.late_records = progress.report.late_records.get(name).copied().unwrap_or(0);
        if described.late_records > 0 {
            let late = described.late_records;
            described.problem = format!(
                "topic {name:?} is promoted, and the source has records of it that are not here ({late})"
            );
        }
        return described;
    };

    let mut is_verified = true;
    for (index, _) in topic.indexed() {
        let copied = progress.partitions.get(&PartitionId::new(topic.id, index));
        let source = copied.and_then(|copied| copied.source);
        is_verified &= copied.is_some_and(|copied| copied.verified);
        let silent = || format!("{name}-{index} has no leader here that answers");
        described.source_records +=
            source.map_or(0, |source| source.high_watermark - source.log_start_offset);
        described.partitions.push(v1::MirroredPartition {
            topic: name.clone(),
            partition: index,
            end_offset: copied.map(|copied| copied.high_watermark),
            source_end_offset: source.map(|source| source.high_watermark),
            heard_ms: source.map(|source| source.heard_ms),
            lag_records: copied.and_then(lag_records),
            lag_ms: copied.map(|copied| copied.lag_ms),
            problem: copied.map_or_else(silent, |copied| copied.problem.clone()),
            aborted_from_offset: None,
        });
    }
    let partitions = &described.partitions;
    described.lag_records = partitions.iter().map(|partition| partition.lag_records).sum();
    described.lag_ms = partitions.iter().try_fold(0, |most, partition| Some(partition.lag_ms?.max(most)));
    let stopped = topic.followed().map(|_| &link.stopped);
    let mut problems = stopped.into_iter().chain(partitions.iter().map(|partition| &partition.problem));
    described.problem = problems.find(|problem| !problem.is_empty()).cloned().unwrap_or_default();
    let is_paused = described.state() == MirrorState::Paused;
    // A source that has not been heard from lately may have grown.
    if described.lag_records == Some(0) && (is_paused || described.lag_ms != Some(0)) {
        described.lag_records = None;
    }
    // In the first second of a first copy the time says nothing yet.
    described.caught_up = is_verified
        && !is_paused
        && described.problem.is_empty()
        && described.lag_ms.is_some_and(|ms| ms <= CAUGHT_UP_MS)
        && described.lag_records.is_some_and(|lag| lag <= described.source_records / 100);
    described
}

fn each_once(texts: impl Iterator<Item = String>) -> Vec<String> {
    let mut seen = HashSet::new();
    let mut texts: Vec<_> = texts.filter(|text| !text.is_empty() && seen.insert(text.clone())).collect();
    if texts.len() > MAX_LISTED {
        let more = texts.len() - MAX_LISTED;
        texts.truncate(MAX_LISTED);
        texts.push(format!("and {more} more"));
    }
    texts
}

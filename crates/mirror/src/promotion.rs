//! Promotion: waits until the source is quiet and copied, has the leaders seal their logs, and opens them to writes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anabranch_api::internal::mirror_edit::Edit;
use anabranch_api::internal::{AuditRecord, MirrorProgress, PromoteTopic, SealTopics};
use anabranch_api::v1::{MirroredPartition, PromoteMirrorRequest, PromoteMirrorResponse};
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::image::Topic;
use anabranch_cluster::pattern::Pattern;
use anabranch_cluster::{Image, PartitionId};
use tokio::time::timeout;

use crate::Link;
use crate::copy::locate;
use crate::groups::{Import, ahead_at_source};
use crate::progress::Progress;
use crate::source::catalog::{Catalog, Place};

/// How long the source must have had no write and no commit. Kafka's consumers commit every 5 seconds.
const QUIET: Duration = Duration::from_secs(6);
/// How long a forced promotion tries to get the last commits.
const FORCED_IMPORT_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_OBSERVATIONS: usize = 100_000;

/// What earlier steps saw of topics' ends and of groups' offsets.
#[derive(Debug, Default)]
pub(crate) struct Observations(BTreeMap<Subject, Observation>);

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Subject {
    Topic(String),
    Group(String),
}

#[derive(Debug)]
struct Observation {
    offsets: Vec<i64>,
    since: Instant,
    has_moved: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Activity {
    Quiet,
    Moving,
    /// It has not been watched for long enough.
    Unsure,
}

impl Observations {
    fn observe(&mut self, subject: Subject, offsets: Vec<i64>) -> Activity {
        if self.0.len() > MAX_OBSERVATIONS {
            self.0.retain(|_, seen| seen.since.elapsed() < 10 * QUIET);
        }
        let first = || Observation { offsets: offsets.clone(), since: Instant::now(), has_moved: false };
        let seen = self.0.entry(subject).or_insert_with(first);
        if seen.offsets != offsets {
            *seen = Observation { offsets, since: Instant::now(), has_moved: true };
        }
        match seen.has_moved {
            _ if seen.since.elapsed() >= QUIET => Activity::Quiet,
            true => Activity::Moving,
            false => Activity::Unsure,
        }
    }
}

/// What a promotion waits for.
#[derive(Debug, Default)]
struct Obstacles {
    named: Vec<String>,
    is_unsure: bool,
}

impl Obstacles {
    fn note(&mut self, activity: Activity, if_moving: impl FnOnce() -> String) {
        self.named.extend((activity == Activity::Moving).then(if_moving));
        self.is_unsure |= activity == Activity::Unsure;
    }

    fn into_list(mut self) -> Vec<String> {
        if self.named.is_empty() && self.is_unsure {
            self.named.push(format!("{} seconds with no write and no commit at the source", QUIET.as_secs()));
        }
        self.named
    }
}

impl Link {
    pub(crate) async fn promote(
        &self,
        request: &PromoteMirrorRequest,
        audit_records: Vec<AuditRecord>,
    ) -> Result<PromoteMirrorResponse> {
        let is_whole = request.topics.is_empty();
        let pattern = Pattern::for_topics(if is_whole { ".*" } else { &request.topics })?;
        let chosen = |image: &Image| -> Vec<_> {
            image.topics_of_mirror(&self.name).filter(|topic| pattern.matches(&topic.name)).cloned().collect()
        };
        let followed = |image: &Image| {
            Vec::from_iter(chosen(image).into_iter().filter(|topic| topic.followed().is_some()))
        };
        let (image, mirror) = self.current()?;
        if !is_whole && chosen(&image).is_empty() {
            let message =
                format!("the mirror {:?} has no topic that matches {:?}", self.name, request.topics);
            return Err(Error::new(ErrorCode::UnknownTopic, message));
        }

        let mut waits_for = Vec::new();
        if !followed(&image).is_empty() || is_whole && !mirror.info.promoted {
            let topics = if request.force {
                let topics = followed(&image);
                let progress = self.progress(&image, false).await;
                let names = names_of(&topics);
                let _ =
                    timeout(FORCED_IMPORT_TIMEOUT, self.import_groups(&progress, Import::Last(&names))).await;
                topics
            } else {
                check_is_running(&self.name, mirror.info.paused, &followed(&image))?;
                let checked = self.check_source(request, &pattern, followed).await;
                let (topics, obstacles) = checked.unwrap_or_else(|error| {
                    let advice = if error.code() == ErrorCode::MirrorSourceFailed {
                        "; if it is gone, give --force"
                    } else {
                        ""
                    };
                    (Vec::new(), vec![format!("{error}{advice}")])
                });
                waits_for = obstacles;
                topics
            };
            if waits_for.is_empty() {
                let topic_ids = topics.iter().map(|topic| topic.id.to_bytes()).collect();
                self.edit_for_operator(
                    Edit::Seal(SealTopics { topic_ids, promotes_mirror: is_whole }),
                    audit_records,
                )
                .await?;
            }
        }
        if waits_for.is_empty() {
            let mut unsealed = self.finish_sealing().await;
            unsealed.retain(|name, _| pattern.matches(name));
            waits_for = unsealed.into_values().collect();
        }

        let mut topics = chosen(&self.cluster.image());
        topics.sort_by(|a, b| a.name.cmp(&b.name));
        let is_reported = request.force && waits_for.is_empty();
        let partitions = topics.iter().filter(|_| is_reported).flat_map(|topic| as_promoted(topic)).collect();
        Ok(PromoteMirrorResponse { waits_for, topics: names_of(&topics).into_iter().collect(), partitions })
    }

    /// Returns the topics to promote, and what they wait for. If that is nothing, the last commits have been copied.
    async fn check_source(
        &self,
        request: &PromoteMirrorRequest,
        pattern: &Pattern,
        followed: impl Fn(&Image) -> Vec<Arc<Topic>>,
    ) -> Result<(Vec<Arc<Topic>>, Vec<String>)> {
        let catalog = self.source.catalog(None).await?;
        let survey = self.follow_topics(&catalog).await?;
        self.follow_acls().await?;
        let mut obstacles = Obstacles::default();
        let problems = survey.problems.iter().filter(|(name, _)| pattern.matches(name));
        obstacles.named.extend(problems.map(|(_, error)| error.to_string()));

        let image = self.cluster.image();
        let topics = followed(&image);
        let progress = self.progress(&image, false).await;
        // The groups go first. One that has stopped has then written all that it will.
        self.check_groups(request, &progress, &names_of(&topics), &mut obstacles).await;
        for topic in &topics {
            if let Err(error) = self.check_topic(&image, &catalog, &progress, topic, &mut obstacles).await {
                let is_gone = !catalog.topics.contains_key(&topic.name);
                let remedy = if is_gone { "; delete it here, or promote it with --force" } else { "" };
                obstacles.named.push(format!("topic {:?}: {error}{remedy}", topic.name));
            }
        }
        Ok((topics, obstacles.into_list()))
    }

    async fn check_topic(
        &self,
        image: &Image,
        catalog: &Catalog,
        progress: &Progress,
        topic: &Topic,
        obstacles: &mut Obstacles,
    ) -> Result<()> {
        let name = &topic.name;
        let ids: Vec<_> = topic.indexed().map(|(index, _)| PartitionId::new(topic.id, index)).collect();
        let partitions = ids.iter().map(|id| locate(catalog, image, *id)).collect::<Result<Vec<_>>>()?;
        if catalog.topics[name].leaders.len() > ids.len() {
            obstacles.named.push(format!("the new partitions of topic {name:?}"));
        }
        let list = async |place| {
            self.source.list_offsets(&partitions, place).await.into_iter().collect::<Result<Vec<_>>>()
        };
        let ends = list(Place::HighWatermark).await?;
        let stable = list(Place::LastStable).await?;

        let offsets = ends.iter().map(|end| end.0).collect();
        let activity = self.observations.lock().observe(Subject::Topic(name.clone()), offsets);
        obstacles.note(activity, || format!("a writer: topic {name:?} has just grown at the source"));
        if let Some(index) = (0..ids.len()).find(|index| stable[*index] < ends[*index]) {
            let offset = stable[index];
            obstacles
                .named
                .push(format!("an open transaction at the source, from offset {offset} of {name}-{index}"));
            return Ok(());
        }
        let mut behind = 0;
        let mut unready = None;
        for (id, end) in ids.iter().zip(&ends) {
            let copied = progress.partitions.get(id);
            behind += copied.map_or(0, |copied| (end.0 - copied.high_watermark).max(0));
            unready =
                unready.or_else(|| Some(format!("{name}-{}: {}", id.index, unready_because(copied, end.0)?)));
        }
        let is_only_behind = behind > 0 && activity != Activity::Moving;
        obstacles.named.extend(
            is_only_behind.then(|| format!("the copy of topic {name:?}, which is {behind} offsets behind")),
        );
        obstacles.named.extend(unready);
        Ok(())
    }

    async fn check_groups(
        &self,
        request: &PromoteMirrorRequest,
        progress: &Progress,
        topics: &BTreeSet<String>,
        obstacles: &mut Obstacles,
    ) {
        let (imported, errors) = self.import_groups(progress, Import::Last(topics)).await;
        obstacles.named.extend(errors.iter().map(Error::to_string));
        for one in imported.into_iter().filter(|_| !request.ignore_live_groups) {
            let group = &one.group.group;
            let offsets = one.offsets.iter().map(|committed| committed.offset).collect();
            let activity = self.observations.lock().observe(Subject::Group(group.clone()), offsets);
            obstacles.named.extend(ahead_at_source(&one.group));
            if let Some(topic) = one.pending_topics.first() {
                obstacles.named.push(format!(
                    "an open transaction at the source, with offsets of group {group:?} for topic {topic:?}"
                ));
            } else if let Some(topic) =
                one.group.following_topics.first().filter(|_| one.group.live_at_source)
            {
                obstacles.named.push(format!(
                    "a live group: {group:?} has members at the source, and offsets for topic {topic:?}"
                ));
            } else {
                obstacles
                    .note(activity, || format!("a live group: {group:?} has just committed at the source"));
            }
        }
    }

    /// Opens the topics whose logs are all sealed. Returns the others, each with what it waits for.
    pub(crate) async fn finish_sealing(&self) -> BTreeMap<String, String> {
        let image = self.cluster.image();
        let is_sealing = |topic: &&Arc<Topic>| topic.mirrored().is_some() && topic.followed().is_none();
        let topics: Vec<_> = image.topics_of_mirror(&self.name).filter(is_sealing).collect();
        let mut waiting = BTreeMap::new();
        if topics.is_empty() {
            return waiting;
        }
        let progress = self.progress(&image, true).await;
        for topic in topics {
            let promoted = match sealed(topic, &progress) {
                Ok(sealed) => self.edit(Edit::Promote(sealed)).await.map_err(|error| error.to_string()),
                Err(awaited) => Err(awaited),
            };
            waiting.extend(promoted.err().map(|awaited| (topic.name.clone(), awaited)));
        }
        waiting
    }
}

fn names_of(topics: &[Arc<Topic>]) -> BTreeSet<String> {
    topics.iter().map(|topic| topic.name.clone()).collect()
}

/// Refuses what no waiting would mend.
fn check_is_running(mirror: &str, is_paused: bool, topics: &[Arc<Topic>]) -> Result<()> {
    let stopped = topics.iter().find_map(|topic| {
        Some((&topic.name, &topic.followed().filter(|link| !link.stopped.is_empty())?.stopped))
    });
    let message = match stopped {
        Some((topic, reason)) => format!("topic {topic:?} has stopped: {reason}"),
        None if is_paused => {
            format!("the mirror {mirror:?} is paused; resume it first, or give --force if its source is gone")
        }
        None => return Ok(()),
    };
    Err(Error::new(ErrorCode::ChangeRefused, message))
}

/// Why a partition is not ready, other than that it is behind.
fn unready_because(copied: Option<&MirrorProgress>, source_end: i64) -> Option<String> {
    let Some(copied) = copied else { return Some("its leader here does not answer".to_owned()) };
    let source_start = copied.source.map_or(0, |source| source.log_start_offset);
    if !copied.problem.is_empty() {
        Some(copied.problem.clone())
    } else if !copied.verified || copied.log_start_offset < source_start.min(copied.high_watermark) {
        Some("it is being compared with the source".to_owned())
    } else if copied.high_watermark > source_end {
        Some("it is longer here than at the source".to_owned())
    } else {
        None
    }
}

/// The request that opens a topic, or what that waits for.
fn sealed(topic: &Topic, progress: &Progress) -> Result<PromoteTopic, String> {
    let mut promoted = PromoteTopic { topic_id: topic.id.to_bytes(), ..PromoteTopic::default() };
    for (index, _) in topic.indexed() {
        let name = &topic.name;
        let copied = progress.partitions.get(&PartitionId::new(topic.id, index));
        let copied =
            copied.ok_or_else(|| format!("a leader for {name}-{index} here; see `anabranch cluster`"))?;
        let awaited = || {
            format!("the replicas of {name}-{index} here. {}", copied.problem)
                .trim_end_matches(['.', ' '])
                .to_owned()
        };
        promoted.logs.push(copied.sealed.ok_or_else(awaited)?);
        promoted.last_seen.extend(copied.source.map(|source| (index, source)));
    }
    Ok(promoted)
}

/// How far behind each partition of a promoted topic last was.
pub(crate) fn as_promoted(topic: &Topic) -> Vec<MirroredPartition> {
    let Some(link) = &topic.mirror else { return Vec::new() };
    let partition = |(&copied_end, index): (&i64, i32)| {
        let seen = link.last_seen.get(&index);
        MirroredPartition {
            topic: topic.name.clone(),
            partition: index,
            end_offset: Some(copied_end),
            source_end_offset: seen.map(|seen| seen.high_watermark),
            heard_ms: seen.map(|seen| seen.heard_ms),
            aborted_from_offset: link.aborted_from.get(&index).copied(),
            lag_records: seen.map(|seen| (seen.high_watermark - copied_end).max(0)),
            ..MirroredPartition::default()
        }
    };
    link.copied_ends.iter().zip(0..).map(partition).collect()
}

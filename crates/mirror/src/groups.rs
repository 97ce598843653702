//! Carries groups' offsets from the source to the coordinators, and back.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anabranch_api::internal::coordinator_service_client::CoordinatorServiceClient;
use anabranch_api::internal::{
    ExportOffsetsRequest, ExportOffsetsResponse, FetchCommitsRequest, ImportOffsetsRequest,
    ImportOffsetsResponse, MirrorProgress,
};
use anabranch_api::v1::{CommittedOffset, MirroredGroup, ReturnGroupResponse};
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::image::Mirror;
use anabranch_cluster::names::OFFSETS_TOPIC;
use anabranch_cluster::{Image, PartitionId};
use anabranch_transport::sized;
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use tokio::time::{sleep, timeout};
use tonic::transport::Channel;
use tonic::{Response, Status};

use crate::Link;
use crate::copy::locate;
use crate::progress::Progress;
use crate::source::catalog::Place;
use crate::source::groups::{Commits, SourceGroup};
use crate::source::{CALLS_AT_ONCE, failed};

/// From asking the source to the coordinator's answer. The coordinator counts on no import being much older.
const IMPORT_TIMEOUT: Duration = Duration::from_secs(15);
const GROUPS_PER_IMPORT: usize = 32;
/// How long one attempt to join waits. The client then tries again.
const JOIN_TIMEOUT: Duration = Duration::from_secs(3);
const JOIN_POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Which offsets an import is of.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Import<'a> {
    /// Those of all the mirror's topics, as they are now and then.
    Periodic,
    /// Those of the topics that are about to be promoted.
    Last(&'a BTreeSet<String>),
}

/// What an import found of one group.
#[derive(Debug)]
pub(crate) struct Imported {
    pub(crate) group: MirroredGroup,
    /// As the source has them, for the topics that follow it.
    pub(crate) offsets: Vec<CommittedOffset>,
    /// Those of them for which an open transaction holds an offset.
    pub(crate) pending_topics: BTreeSet<String>,
}

impl Link {
    /// Imports the offsets of every group that matches. Returns those that have any, and what went wrong.
    pub(crate) async fn import_groups(
        &self,
        progress: &Progress,
        import: Import<'_>,
    ) -> (Vec<Imported>, Vec<Error>) {
        let listed = async {
            let (image, mirror) = self.current()?;
            let (groups, errors) = self.list_groups(&mirror).await?;
            Result::<_>::Ok((image, groups, errors))
        };
        let (image, groups, mut errors) = match listed.await {
            Ok(listed) => listed,
            Err(error) => return (Vec::new(), vec![error]),
        };
        let mut imported = Vec::new();
        for groups in groups.chunks(GROUPS_PER_IMPORT) {
            let outcomes = timeout(IMPORT_TIMEOUT, self.import_some(&image, progress, groups, import)).await;
            let slow = |_| Err(Error::new(ErrorCode::TimedOut, "the groups' offsets took too long to copy"));
            for outcome in outcomes.unwrap_or_else(slow).unwrap_or_else(|error| vec![Err(error)]) {
                match outcome {
                    Ok(one) => imported.push(one),
                    Err(error) => errors.push(error),
                }
            }
        }
        imported.sort_by(|a, b| a.group.group.cmp(&b.group.group));
        (imported, errors)
    }

    /// The groups that match, and why there may be more.
    async fn list_groups(&self, mirror: &Mirror) -> Result<(Vec<SourceGroup>, Vec<Error>)> {
        let mut groups = Vec::new();
        let mut errors = Vec::new();
        if mirror.settings().groups().is_empty() {
            return Ok((groups, errors));
        }
        let catalog = self.source.catalog(Some(vec![OFFSETS_TOPIC])).await?;
        if catalog.topics.get(OFFSETS_TOPIC).is_some_and(|topic| topic.leaders.contains(&None)) {
            errors.push(failed(format!(
                "part of {OFFSETS_TOPIC} has no leader at the source, so some groups cannot be read"
            )));
        }
        for listed in join_all(catalog.brokers.values().map(|address| self.source.list_groups(address))).await
        {
            match listed {
                Ok(listed) => {
                    groups.extend(listed.into_iter().filter(|group| mirror.takes_group(&group.name)))
                }
                Err(error) => errors.push(error),
            }
        }
        Ok((groups, errors))
    }

    async fn import_some(
        &self,
        image: &Image,
        progress: &Progress,
        groups: &[SourceGroup],
        import: Import<'_>,
    ) -> Result<Vec<Result<Imported>>> {
        let is_last = matches!(import, Import::Last(_));
        let is_wanted = |topic: &String| match import {
            Import::Periodic => self.follows(image, topic),
            Import::Last(topics) => topics.contains(topic),
        };
        let fetches = Vec::from_iter(groups.iter().map(|one| async move {
            if one.is_share {
                self.start_offsets(image, progress, &one.coordinator, &one.name, is_wanted).await
            } else {
                self.source.commits(&one.coordinator, &one.name, is_last).await
            }
        }));
        let mut fetched: Vec<_> = stream::iter(fetches).buffered(CALLS_AT_ONCE).collect().await;
        for commits in fetched.iter_mut().flatten() {
            commits.offsets.retain(|committed| is_wanted(&committed.topic));
            commits.pending_topics.retain(is_wanted);
        }
        let all = Vec::from_iter(fetched.iter().flatten().flat_map(|commits| &commits.offsets));
        let replaced = self.replaced_topics(image, &all).await?;

        let mut outcomes = Vec::new();
        let mut stores = Vec::new();
        for (group, commits) in groups.iter().zip(fetched) {
            match commits {
                Ok(mut commits) => {
                    commits.offsets.retain(|committed| !replaced.contains_key(&committed.topic));
                    if !commits.offsets.is_empty() || !commits.pending_topics.is_empty() {
                        stores.push(self.store(image, progress, group, commits, is_last));
                    }
                }
                Err(error) => outcomes.push(Err(error)),
            }
        }
        outcomes.extend(stream::iter(stores).buffered(CALLS_AT_ONCE).collect::<Vec<_>>().await);
        Ok(outcomes)
    }

    /// Those of these offsets' topics whose logs at the source are not the ones that were copied, each with the reason.
    /// Ask after fetching the offsets, since a topic can be created again at any time.
    async fn replaced_topics(
        &self,
        image: &Image,
        offsets: &[&CommittedOffset],
    ) -> Result<BTreeMap<String, Error>> {
        let names = BTreeSet::from_iter(offsets.iter().map(|committed| committed.topic.as_str()));
        if names.is_empty() {
            return Ok(BTreeMap::new());
        }
        let catalog = self.source.catalog(Some(names.iter().copied().collect())).await?;
        let replaced = names.into_iter().filter_map(|name| {
            let link = image.topic(name)?.mirror.as_ref()?;
            let stopped = || {
                Error::new(ErrorCode::ChangeRefused, format!("topic {name:?} has stopped: {}", link.stopped))
            };
            let error = (!link.stopped.is_empty())
                .then(stopped)
                .or(catalog.topic(name, &link.source_topic_id).err())?;
            Some((name.to_owned(), error))
        });
        Ok(replaced.collect())
    }

    async fn check_same_topics(&self, offsets: &[CommittedOffset]) -> Result<()> {
        let replaced = self.replaced_topics(&self.cluster.image(), &Vec::from_iter(offsets)).await?;
        replaced.into_values().next().map_or(Ok(()), Err)
    }

    async fn store(
        &self,
        image: &Image,
        progress: &Progress,
        group: &SourceGroup,
        mut commits: Commits,
        is_last: bool,
    ) -> Result<Imported> {
        let name = &group.name;
        let mut offsets = Vec::new();
        for committed in &commits.offsets {
            match progress_of(image, progress, committed) {
                // Otherwise the source's log may have diverged, and these may be offsets of other records.
                Ok(copied) if is_last || copied.verified => {
                    offsets.push(no_further_than(committed, copied.high_watermark))
                }
                Err(error) if is_last => return Err(error),
                _ => {}
            }
        }
        let request = ImportOffsetsRequest {
            group: name.clone(),
            offsets,
            is_fresh: is_last,
            is_share: group.is_share,
        };
        let stored = self.call_coordinator(name, async |mut stub| stub.import_offsets(request).await).await;
        let ImportOffsetsResponse { mut own_topics, topics_ahead_at_source } =
            stored.map_err(|error| not_stored(name, &error))?;
        own_topics.retain(|topic| self.follows(image, topic));
        commits.offsets.retain(|committed| !own_topics.contains(&committed.topic));
        commits.pending_topics.retain(|topic| !own_topics.contains(topic));
        let mut following_topics: Vec<_> =
            commits.offsets.iter().map(|committed| committed.topic.clone()).collect();
        following_topics.dedup();
        let group = MirroredGroup {
            group: name.clone(),
            following_topics,
            own_topics,
            live_at_source: group.has_members,
            join_waits_for: String::new(),
            topics_ahead_at_source,
        };
        Ok(Imported { group, offsets: commits.offsets, pending_topics: commits.pending_topics })
    }

    /// Whether offsets are still copied for this topic.
    fn follows(&self, image: &Image, topic: &str) -> bool {
        image.topic(topic).and_then(|topic| topic.followed()).is_some_and(|link| link.mirror == self.name)
    }

    async fn call_coordinator<T, F: Future<Output = Result<Response<T>, Status>>>(
        &self,
        group: &str,
        call: impl FnOnce(CoordinatorServiceClient<Channel>) -> F,
    ) -> Result<T> {
        let image = self.cluster.image();
        let (_, address) = image.coordinator_of(image.shard_of_group(group)?)?;
        let stub = sized!(CoordinatorServiceClient::new(self.cluster.peers.channel(address)?));
        let answer = timeout(IMPORT_TIMEOUT, call(stub)).await;
        Ok(answer
            .map_err(|_| Error::new(ErrorCode::TimedOut, "the group's coordinator gave no answer"))??
            .into_inner())
    }

    /// What a group has committed at the source for these topics, once the records below that are here.
    pub(crate) async fn commits_for_join(
        &self,
        request: &FetchCommitsRequest,
    ) -> Result<Vec<CommittedOffset>> {
        let mut waits_for = "the source has not answered".to_owned();
        let outcome = timeout(JOIN_TIMEOUT, self.await_commits(request, &mut waits_for)).await;
        let outcome = outcome.unwrap_or_else(|_| Err(Error::new(ErrorCode::TimedOut, waits_for)));
        self.findings.lock().note_join(&request.group, outcome.as_ref().err());
        outcome
    }

    async fn await_commits(
        &self,
        request: &FetchCommitsRequest,
        waits_for: &mut String,
    ) -> Result<Vec<CommittedOffset>> {
        let FetchCommitsRequest { group, topics, .. } = request;
        let coordinator = self.source.find_coordinator(group).await?;
        let commits = if request.is_share {
            let image = self.cluster.image();
            let progress = self.progress(&image, false).await;
            self.start_offsets(&image, &progress, &coordinator, group, |topic| topics.contains(topic)).await?
        } else {
            self.source.commits(&coordinator, group, true).await?
        };
        if let Some(topic) = topics.iter().find(|topic| commits.pending_topics.contains(*topic)) {
            return Err(failed(format!(
                "an open transaction at the source holds an offset for topic {topic:?}"
            )));
        }
        let mut offsets = commits.offsets;
        offsets.retain(|committed| topics.contains(&committed.topic));
        self.check_same_topics(&offsets).await?;
        let mut has_checked_ends = false;
        loop {
            let image = self.cluster.image();
            let progress = self.progress(&image, false).await;
            let lacks = |committed: &CommittedOffset| match progress_of(&image, &progress, committed)
                .map(|copied| copied.high_watermark)
            {
                Ok(end) if end >= committed.offset => None,
                Ok(end) => Some(format!(
                    "{}-{} is copied up to offset {end}, and the group is at {}",
                    committed.topic, committed.partition, committed.offset
                )),
                Err(error) => Some(error.to_string()),
            };
            let Some(lack) = offsets.iter().find_map(lacks) else { return Ok(offsets) };
            *waits_for = lack;
            if !std::mem::replace(&mut has_checked_ends, true) {
                self.keep_within_source(&image, &mut offsets).await?;
            }
            sleep(JOIN_POLL_INTERVAL).await;
        }
    }

    /// Kafka takes a commit that is past a partition's end. No copy would ever reach it.
    async fn keep_within_source(&self, image: &Image, offsets: &mut [CommittedOffset]) -> Result<()> {
        let names: BTreeSet<_> = offsets.iter().map(|committed| committed.topic.as_str()).collect();
        let catalog = self.source.catalog(Some(names.into_iter().collect())).await?;
        let located = offsets.iter().map(|committed| {
            locate(
                &catalog,
                image,
                PartitionId::new(image.require_topic(&committed.topic)?.id, committed.partition),
            )
        });
        let partitions = located.collect::<Result<Vec<_>>>()?;
        for (committed, end) in
            offsets.iter_mut().zip(self.source.list_offsets(&partitions, Place::HighWatermark).await)
        {
            *committed = no_further_than(committed, end?.0);
        }
        Ok(())
    }

    /// Writes what a group has committed here to the source.
    pub(crate) async fn return_group(&self, group: &str) -> Result<ReturnGroupResponse> {
        let export = async |release| {
            let request =
                ExportOffsetsRequest { group: group.to_owned(), mirror: self.name.clone(), release };
            self.call_coordinator(group, async |mut stub| stub.export_offsets(request).await).await
        };
        let ExportOffsetsResponse { mut offsets, repeated_records } = export(false).await?;
        if offsets.is_empty() {
            let message = format!(
                "group {group:?} has no offsets of its own here for a topic of the mirror {:?} that is not promoted, so \
                 there is nothing to return",
                self.name
            );
            return Err(Error::new(ErrorCode::ChangeRefused, message));
        }
        offsets.sort_by(|a, b| (&a.topic, a.partition).cmp(&(&b.topic, b.partition)));
        self.check_same_topics(&offsets).await?;
        // It may have gone back already, and have read on there.
        let theirs =
            self.source.commits(&self.source.find_coordinator(group).await?, group, false).await?.offsets;
        for ours in &mut offsets {
            let place = theirs
                .binary_search_by_key(&(&ours.topic, ours.partition), |one| (&one.topic, one.partition));
            if let Some(further) =
                place.ok().map(|place| &theirs[place]).filter(|one| one.offset > ours.offset)
            {
                ours.clone_from(further);
            }
        }
        self.source.commit(group, &offsets).await?;
        export(true).await?;
        Ok(ReturnGroupResponse { offsets, repeated_records })
    }
}

fn not_stored(group: &str, error: &Error) -> Error {
    let is_of_other_type =
        matches!(error.code(), ErrorCode::UnknownGroup | ErrorCode::InconsistentGroupProtocol);
    let remedy = if is_of_other_type { "; `anabranch mirror alter --groups` can leave it out" } else { "" };
    Error::new(
        error.code(),
        format!("the offsets of group {group:?}, which cannot be stored: {error}{remedy}"),
    )
}

/// Says so if a group would read records again here, because its offsets no longer follow the source's.
pub(crate) fn ahead_at_source(group: &MirroredGroup) -> Option<String> {
    Some(format!(
        "group {:?}, which has read topic {:?} here, is further on at the source; stop it on both sides and run \
         `anabranch mirror return`, or it will read those records again here. For a share group, delete its offsets here",
        group.group,
        group.topics_ahead_at_source.first()?
    ))
}

/// Of the partition that an offset is for.
fn progress_of<'a>(
    image: &Image,
    progress: &'a Progress,
    committed: &CommittedOffset,
) -> Result<&'a MirrorProgress> {
    let CommittedOffset { topic, partition, .. } = committed;
    let known = progress.partitions.get(&PartitionId::new(image.require_topic(topic)?.id, *partition));
    let silent = || {
        Error::new(
            ErrorCode::LeaderNotAvailable,
            format!("{topic}-{partition} has no leader here that answers"),
        )
    };
    known.ok_or_else(silent)
}

/// An offset's metadata is about that offset, and so goes if the offset moves.
fn no_further_than(committed: &CommittedOffset, end: i64) -> CommittedOffset {
    if committed.offset <= end {
        return committed.clone();
    }
    CommittedOffset { offset: end, metadata: String::new(), ..committed.clone() }
}

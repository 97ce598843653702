//! What one broker does for a whole mirror: it follows the source's topics, ACLs and groups, sees promotions through,
//! and watches for writes at the source afterwards. Two may run for a moment, since all their changes can be repeated.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anabranch_api::internal::SupervisorReport;
use anabranch_api::v1::MirroredGroup;
use anabranch_api::{Error, Result};
use anabranch_cluster::image::Mirror;
use anabranch_cluster::{Image, PartitionId};
use tokio::time::{Instant, sleep};

use crate::Link;
use crate::copy::locate;
use crate::groups::Import;
use crate::source::catalog::{Catalog, Place};

const TOPICS_INTERVAL: Duration = Duration::from_secs(2);
const GROUPS_INTERVAL: Duration = Duration::from_secs(1);
const SEALING_INTERVAL: Duration = Duration::from_secs(1);
/// After a round that went well, the pause is at least this many times as long, so that a large source is not kept busy.
const PAUSE_PER_WORK: u32 = 5;
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// How long a failed join is shown, and for how many groups.
const JOIN_SHOWN_FOR: Duration = Duration::from_secs(15);
const MAX_JOINS_SHOWN: usize = 1000;

/// What the last rounds found.
#[derive(Debug, Default)]
pub(crate) struct Findings {
    topic_problems: Vec<String>,
    notes: Vec<String>,
    late_records: BTreeMap<String, i64>,
    group_problems: Vec<String>,
    groups: Vec<MirroredGroup>,
    /// By group: when a join last had to wait, and for what.
    joins: BTreeMap<String, (Instant, String)>,
}

impl Findings {
    pub(crate) fn note_join(&mut self, group: &str, failure: Option<&Error>) {
        self.joins.retain(|name, (at, _)| name != group && at.elapsed() < JOIN_SHOWN_FOR);
        if let Some(error) = failure.filter(|_| self.joins.len() < MAX_JOINS_SHOWN) {
            self.joins.insert(group.to_owned(), (Instant::now(), error.to_string()));
        }
    }

    pub(crate) fn report(&self) -> SupervisorReport {
        let mut groups: BTreeMap<_, _> =
            self.groups.iter().map(|one| (one.group.clone(), one.clone())).collect();
        for (name, (_, cause)) in self.joins.iter().filter(|(_, (at, _))| at.elapsed() < JOIN_SHOWN_FOR) {
            let unknown = || MirroredGroup { group: name.clone(), ..MirroredGroup::default() };
            groups.entry(name.clone()).or_insert_with(unknown).join_waits_for.clone_from(cause);
        }
        SupervisorReport {
            problems: [&self.topic_problems[..], &self.group_problems].concat(),
            notes: self.notes.clone(),
            groups: groups.into_values().collect(),
            late_records: self.late_records.clone(),
        }
    }
}

/// Runs until it is dropped, and does nothing while another broker supervises.
pub(crate) async fn run(link: Arc<Link>) {
    let link = &*link;
    tokio::join!(
        repeat(link, TOPICS_INTERVAL, |image, mirror| link.review_topics(image, mirror)),
        repeat(link, GROUPS_INTERVAL, |image, _| link.review_groups(image)),
        repeat(link, SEALING_INTERVAL, |_, _| async { link.finish_sealing().await.is_empty() }),
    );
}

/// `round` says whether it went well.
async fn repeat<F: Future<Output = bool>>(
    link: &Link,
    interval: Duration,
    round: impl Fn(Arc<Image>, Arc<Mirror>) -> F,
) {
    loop {
        let started = Instant::now();
        let mut pause = interval;
        match link.current() {
            Ok((image, mirror))
                if image.supervisor() == Some(link.cluster.broker.id()) && !image.is_restoring() =>
            {
                if round(image, mirror).await {
                    pause = (started.elapsed() * PAUSE_PER_WORK).clamp(interval, LONGEST_PAUSE);
                }
            }
            _ => *link.findings.lock() = Findings::default(),
        }
        sleep(pause).await;
    }
}

impl Link {
    async fn review_topics(&self, image: Arc<Image>, mirror: Arc<Mirror>) -> bool {
        let mut problems = Vec::new();
        let mut notes = Vec::new();
        let review = async {
            if mirror.info.paused
                && image.topics_of_mirror(&self.name).all(|topic| topic.mirrored().is_some())
            {
                return Ok(());
            }
            let catalog = self.source.catalog(None).await?;
            self.count_late_records(&image, &catalog).await;
            if !mirror.info.promoted && !mirror.info.paused {
                let survey = self.follow_topics(&catalog).await?;
                problems.extend(survey.problems.values().map(Error::to_string));
                notes.extend(survey.notes);
                notes.extend(self.follow_acls().await?);
            }
            Result::<()>::Ok(())
        };
        let outcome = review.await;
        match &outcome {
            // It may have been shut down for good.
            Err(error) if mirror.info.promoted => {
                notes.push(format!("later writes at the source would not be seen: {error}"))
            }
            Err(error) => problems.push(error.to_string()),
            Ok(()) => {}
        }
        let mut findings = self.findings.lock();
        for problem in problems.iter().filter(|problem| !findings.topic_problems.contains(problem)) {
            tracing::warn!("the mirror {:?} keeps trying: {problem}", self.name);
        }
        findings.topic_problems = problems;
        findings.notes = notes;
        outcome.is_ok()
    }

    /// A topic keeps its last count while some partition of it cannot be asked.
    async fn count_late_records(&self, image: &Image, catalog: &Catalog) {
        let mut partitions = Vec::new();
        let mut copied_ends = Vec::new();
        let mut counts = BTreeMap::new();
        for topic in image.topics_of_mirror(&self.name).filter(|topic| topic.mirrored().is_none()) {
            let link = topic.mirror.as_ref().expect("the topic is the mirror's");
            let Ok(at_source) = catalog.topic(&topic.name, &link.source_topic_id) else { continue };
            let count = counts.entry(topic.name.clone()).or_insert(Some(0));
            for index in 0..at_source.leaders.len() {
                match locate(catalog, image, PartitionId::new(topic.id, index as i32)) {
                    Ok(partition) => {
                        partitions.push(partition);
                        copied_ends.push(link.copied_ends.get(index).copied().unwrap_or(0));
                    }
                    Err(_) => *count = None,
                }
            }
        }
        let ends = self.source.list_offsets(&partitions, Place::HighWatermark).await;
        for ((partition, copied_end), end) in partitions.iter().zip(copied_ends).zip(ends) {
            let count = counts.get_mut(&*partition.topic).expect("each topic has a count");
            *count = count.zip(end.ok()).map(|(count, end)| count + (end.0 - copied_end).max(0));
        }

        let mut findings = self.findings.lock();
        let last = std::mem::take(&mut findings.late_records);
        for (topic, count) in counts {
            let before = last.get(&topic).copied().unwrap_or(0);
            if before == 0 && count > Some(0) {
                tracing::error!(
                    "the source of the mirror {:?} has records of {topic:?} that were never copied",
                    self.name
                );
            }
            findings.late_records.insert(topic, count.unwrap_or(before));
        }
    }

    async fn review_groups(&self, image: Arc<Image>) -> bool {
        let has_topics = image.topics_of_mirror(&self.name).any(|topic| topic.followed().is_some());
        let is_paused = image.mirrors.get(&self.name).is_some_and(|mirror| mirror.info.paused);
        if is_paused && has_topics {
            self.findings.lock().group_problems.clear();
            return true;
        }
        let (imported, errors) = match has_topics {
            true => self.import_groups(&self.progress(&image, false).await, Import::Periodic).await,
            false => Default::default(),
        };
        let mut findings = self.findings.lock();
        if errors.is_empty() || !imported.is_empty() {
            findings.groups = imported.into_iter().map(|imported| imported.group).collect();
        }
        findings.group_problems = errors.iter().map(Error::to_string).collect();
        errors.is_empty()
    }
}

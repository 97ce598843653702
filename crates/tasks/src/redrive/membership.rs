//! A run's place as the only member of its group. The coordinator refuses its commits once another has had a partition.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anabranch_api::message;
use anabranch_client::{Client, CommittedOffset, Error, ErrorCode, GroupOffsets, Result, Topic};
use anabranch_consumer::{Consumer, StartFrom};
use tokio_util::sync::CancellationToken;

use super::progress::Progress;
use super::{Redrive, TIMEOUT};

/// Above any that the consumer uses itself, so that its commit of a new partition's start cannot undo one of ours.
const FIRST_SEQUENCE: u64 = 1 << 32;
/// Two runs that start together each leave, and come back at a time of their own.
const POLL_INTERVAL_MS: std::ops::Range<u64> = 100..400;

pub(super) struct Membership {
    client: Client,
    /// It reads nothing.
    member: Consumer,
    /// The member's id and the epoch at which it had every partition, with the last commit's sequence.
    identity: GroupOffsets,
}

impl Membership {
    /// Waits for any other run to end. One that was killed stays a member for a while.
    pub(super) async fn join(
        client: &Client,
        settings: &Redrive,
        topic: &Topic,
        stop: &CancellationToken,
    ) -> Result<Self> {
        let group = &settings.group;
        let deadline = Instant::now() + TIMEOUT;
        let mut has_said_so = false;
        loop {
            if member_count(client, group).await? == 0
                && let Some(membership) = Self::join_alone(client, group, topic).await?
            {
                return Ok(membership);
            }
            if stop.is_cancelled() || Instant::now() > deadline {
                let message = format!("another run in group '{group}' has not ended");
                return Err(Error::new(ErrorCode::GroupNotEmpty, message));
            }
            if !std::mem::replace(&mut has_said_so, true) {
                (settings.note)(&format!("waiting for another run in group '{group}' to end"));
            }
            tokio::time::sleep(Duration::from_millis(fastrand::u64(POLL_INTERVAL_MS))).await;
        }
    }

    async fn join_alone(client: &Client, group: &str, topic: &Topic) -> Result<Option<Self>> {
        let builder = Consumer::builder(client).group(group).auto_commit(false);
        let mut member = builder.start_from(StartFrom::Earliest).subscribe([&topic.name]).await?;
        let mut identity = member.offsets()?;
        identity.0.sequence = FIRST_SEQUENCE;
        let mut owned = BTreeSet::new();
        for status in member.assignment() {
            if member.pause(&status.partition).is_ok() {
                owned.insert(status.partition.partition());
            }
        }
        let description = client.describe_group(group).await?;
        let has_lanes = description.widths.iter().any(|topic| topic.width.max(topic.wanted_width) > 1);
        let is_alone = description.members.len() == 1;
        if is_alone && !has_lanes && topic.partitions.iter().all(|one| owned.contains(&one.index)) {
            return Ok(Some(Self { client: client.clone(), member, identity }));
        }
        member.abandon().await?;
        if is_alone && has_lanes {
            let message =
                format!("group '{group}' reads in lanes, which a redrive cannot; give it lanes=off");
            return Err(Error::new(ErrorCode::InvalidGroup, message));
        }
        Ok(None)
    }

    pub(super) async fn commit(&mut self, topic: &Topic, partition: i32, progress: &Progress) -> Result<()> {
        self.identity.0.sequence += 1;
        self.identity.0.offsets = vec![message!(CommittedOffset {
            topic: topic.name.clone(),
            topic_id: topic.id.clone(),
            partition,
            offset: progress.next_offset(),
            metadata: progress.metadata(),
        })];
        let committed = self.client.commit_offsets(&self.identity).await;
        committed.map_err(|error| error.context("cannot record the progress; run it again for the rest"))
    }

    pub(super) async fn leave(self) -> Result<()> {
        self.member.abandon().await.map_err(|error| error.context("cannot leave the group"))
    }
}

async fn member_count(client: &Client, group: &str) -> Result<usize> {
    match client.describe_group(group).await {
        Err(error) if error.code() == ErrorCode::UnknownGroup => Ok(0),
        described => Ok(described?.members.len()),
    }
}

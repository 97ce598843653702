//! The plain consume call: a member of the consumer SDK that the broker runs for a client, which only acknowledges.

mod ack_tracker;
mod hooks;
mod pace;
mod revocation;

use std::collections::VecDeque;
use std::time::Duration;

use anabranch_api::v1::consume_request::{Ack, Start};
use anabranch_api::v1::{self, CommittedOffset, ConsumeResponse, TopicPartitions};
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::Caller;
use anabranch_cluster::security::{Operation, Resource};
use anabranch_consumer::{Consumer, Isolation, Record, StartFrom, TopicPartition};
use futures_util::future::{BoxFuture, OptionFuture};
use futures_util::{Stream, StreamExt};
use prost::Message;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use self::ack_tracker::AckTracker;
use self::hooks::{Event, Hooks, Kind};
use self::pace::Pace;
use self::revocation::{AckWait, RevokeTimeout};
use super::{Gateway, invalid};

const MAX_UNACKNOWLEDGED: i32 = 1_000_000;
const PROGRESS_TIMEOUT: Duration = Duration::from_secs(300);
pub(super) const RESPONSE_BYTES: usize = 1 << 20;
const RECORDS_PER_READ: usize = 1000;
const PREFETCH_BYTES: usize = 1 << 20;

type Refusals = Vec<(TopicPartition, Error)>;

pub(crate) struct Session {
    consumer: Consumer,
    events: mpsc::Receiver<Event>,
    ack_tracker: AckTracker,
    /// Absent if it follows the client's pace.
    max_unacknowledged: Option<usize>,
    pace: Pace,
    revoke_timeout: RevokeTimeout,
    progress_timeout: Duration,
    /// When the client last acknowledged something, or had nothing to acknowledge.
    progress_at: Instant,
    /// Records that were read, and wait for room in a response.
    unsent: VecDeque<Record>,
    /// Responses other than records, which go first. Committed offsets merge, so only rebalances add to it.
    notices: VecDeque<ConsumeResponse>,
    /// The revocation in progress. It waits for acks, and once that wait is gone for their commit.
    revoking: Option<(Event, Option<AckWait>)>,
    committing: Option<BoxFuture<'static, Result<Refusals>>>,
}

impl Gateway {
    /// Joins the group. The session then has to be [run](Session::run).
    pub(crate) async fn consume(&self, caller: &Caller, start: Start) -> Result<Session> {
        // The member's own calls are checked too, but it may make them only much later.
        self.authorize(caller, Operation::Read, Resource::Group(&start.group))?;
        self.authorize_topics(
            caller,
            Operation::Read,
            start.subscription.iter().flat_map(|one| &one.topics),
        )?;
        let setting = |name, value: i32, max: i32| match value {
            0 => Ok(None),
            1.. if value <= max => Ok(Some(value as u64)),
            _ => Err(invalid(format!("{name} must be from 0 to {max}, not {value}"))),
        };
        let max_unacknowledged = setting("max_unacknowledged", start.max_unacknowledged, MAX_UNACKNOWLEDGED)?
            .map(|records| records as usize);
        let progress_timeout = setting("progress_timeout_ms", start.progress_timeout_ms, 86_400_000)?
            .map_or(PROGRESS_TIMEOUT, Duration::from_millis);
        let revoke_timeout = match setting("revoke_timeout_ms", start.revoke_timeout_ms, 3_600_000)? {
            Some(millis) => RevokeTimeout::Total(Duration::from_millis(millis)),
            None => RevokeTimeout::WithoutProgress(progress_timeout),
        };
        let start_from = match v1::StartFrom::try_from(start.start_from) {
            Ok(v1::StartFrom::Earliest) => StartFrom::Earliest,
            Ok(v1::StartFrom::Latest | v1::StartFrom::Unspecified) => StartFrom::Latest,
            Err(_) => {
                return Err(invalid(format!(
                    "{} is not a StartFrom that this broker knows",
                    start.start_from
                )));
            }
        };
        let (hooks, events) = mpsc::channel(2);
        let consumer = Consumer::builder(&self.client_for(caller))
            .group(start.group)
            .instance_id(start.instance_id)
            // The records come to this broker first, wherever its client is.
            .rack(self.image().rack_of(self.broker_id()))
            .start_from(start_from)
            .isolation(if start.read_uncommitted {
                Isolation::ReadUncommitted
            } else {
                Isolation::ReadCommitted
            })
            .auto_commit(false)
            .commit_starting_positions(true)
            .prefetch_bytes(PREFETCH_BYTES)
            // Our own timers decide. The coordinator's would end a revocation through which the client is progressing.
            .progress_timeout(Duration::MAX)
            .hooks(Hooks(hooks))
            .join(start.subscription.unwrap_or_default())
            .await?;
        Ok(Session {
            consumer,
            events,
            ack_tracker: AckTracker::default(),
            max_unacknowledged,
            pace: Pace::new(progress_timeout),
            revoke_timeout,
            progress_timeout,
            progress_at: Instant::now(),
            unsent: VecDeque::new(),
            notices: VecDeque::new(),
            revoking: None,
            committing: None,
        })
    }
}

impl Session {
    /// Serves the client until it stops, then commits its acks and leaves the group.
    pub(crate) async fn run(
        mut self,
        acks: impl Stream<Item = Result<Ack>> + Unpin,
        responses: mpsc::Sender<Result<ConsumeResponse>>,
    ) {
        let served = self.serve(acks, &responses).await;
        let committed = self.commit_all().await;
        let Self { consumer, events, revoking, notices, progress_timeout, .. } = self;
        drop((events, revoking));
        let outcome = served.and(committed).and(consumer.close().await);
        let farewell = async {
            let commits = notices.into_iter().filter(|notice| !notice.committed.is_empty());
            for response in commits.map(Ok).chain(outcome.err().map(Err)) {
                let _ = responses.send(response).await;
            }
        };
        let _ = tokio::time::timeout(progress_timeout.max(Duration::from_secs(60)), farewell).await;
    }

    async fn serve(
        &mut self,
        mut acks: impl Stream<Item = Result<Ack>> + Unpin,
        responses: &mpsc::Sender<Result<ConsumeResponse>>,
    ) -> Result<()> {
        loop {
            self.start_commit();
            self.finish_revoking();
            if self.ack_tracker.unacknowledged() == 0 {
                self.progress_at = Instant::now();
            }
            let (room, more_room_at) = self.room();
            let has_response = !self.notices.is_empty() || !self.unsent.is_empty();
            let revoke_at = self.revoking.as_ref().and_then(|(_, wait)| wait.as_ref()).map(AckWait::deadline);
            tokio::select! {
                biased;
                Some(event) = self.events.recv(), if self.notices.len() < RECORDS_PER_READ => self.on_event(event),
                Some(outcome) = OptionFuture::from(self.committing.as_mut()) => match self.on_commit(outcome) {
                    // The hooks bring the news that those partitions are gone.
                    Err(error) if means_partitions_are_gone(&error) => {}
                    outcome => outcome?,
                },
                permit = responses.reserve(), if has_response => match permit {
                    Ok(permit) => permit.send(Ok(self.next_response())),
                    Err(_) => return Ok(()),
                },
                ack = acks.next() => match ack.transpose()? {
                    Some(ack) => self.on_ack(ack)?,
                    None => return Ok(()),
                },
                records = self.consumer.recv_batch(room), if room > 0 && self.unsent.is_empty() => {
                    self.unsent = records?.into();
                    if self.unsent.is_empty() {
                        return Err(Error::new(ErrorCode::Unavailable, "the member has stopped"));
                    }
                    // A partition's hook ran before its records came, though we may have looked in between.
                    while let Ok(event) = self.events.try_recv() {
                        self.on_event(event);
                    }
                    // The acks, and not the SDK, say when a partition may go.
                    self.consumer.mark_finished();
                }
                () = responses.closed() => return Ok(()),
                () = sleep_until(more_room_at.unwrap_or(self.progress_at)), if more_room_at.is_some() => {}
                () = sleep_until(revoke_at.unwrap_or(self.progress_at)), if revoke_at.is_some() => {}
                () = sleep_until(self.progress_at + self.progress_timeout), if self.ack_tracker.unacknowledged() > 0 => {
                    let message = format!("no ack came within {:?}, so the member has left its group", self.progress_timeout);
                    return Err(Error::new(ErrorCode::MemberFenced, message));
                }
            }
        }
    }

    /// How many more records may be sent and, if none, when that changes without an ack.
    fn room(&self) -> (usize, Option<Instant>) {
        let silence = self.progress_at.elapsed();
        let limit = self.max_unacknowledged.unwrap_or_else(|| self.pace.limit(silence));
        let room = limit.saturating_sub(self.ack_tracker.unacknowledged()).min(RECORDS_PER_READ);
        if room > 0 || self.max_unacknowledged.is_some() {
            return (room, None);
        }
        (0, self.pace.next_growth(silence).map(|silence| self.progress_at + silence))
    }

    fn on_ack(&mut self, Ack { topic, partition, offset }: Ack) -> Result<()> {
        let partition = TopicPartition::new(topic, partition);
        let held = self.ack_tracker.unacknowledged();
        let Some(acknowledged) = self.ack_tracker.acknowledge(partition, offset)? else { return Ok(()) };
        let now = Instant::now();
        self.progress_at = now;
        self.pace.note(&acknowledged, held, now);
        if let Some((_, Some(wait))) = &mut self.revoking {
            wait.note(&acknowledged, now);
        }
        Ok(())
    }

    fn on_event(&mut self, event: Event) {
        self.unsent.retain(|record| {
            matches!(event.kind, Kind::Assigned)
                || event.partitions.binary_search(record.topic_partition()).is_err()
        });
        match event.kind {
            Kind::Assigned => {
                event.partitions.iter().for_each(|partition| self.ack_tracker.open(partition.clone()));
                self.notices.push_back(ConsumeResponse {
                    assigned: by_topic(&event.partitions),
                    ..Default::default()
                });
            }
            Kind::Revoked => {
                self.revoking = Some((event, Some(AckWait::begin(self.revoke_timeout, Instant::now()))))
            }
            Kind::Lost => {
                event.partitions.iter().for_each(|partition| self.ack_tracker.lose(partition));
                self.tell_revoked(&event);
            }
        }
    }

    /// Stops taking a revocation's acks once all are in or its time is up, and lets it go ahead once those that came
    /// are committed. The other partitions' commits do not hold it up.
    fn finish_revoking(&mut self) {
        let Some((Event { partitions, .. }, ack_wait)) = &mut self.revoking else { return };
        let all_acknowledged =
            partitions.iter().all(|partition| self.ack_tracker.is_fully_acknowledged(partition));
        if ack_wait.take_if(|wait| all_acknowledged || Instant::now() >= wait.deadline()).is_some() {
            partitions.iter().for_each(|partition| self.ack_tracker.close(partition));
        }
        let done = ack_wait.is_none()
            && !partitions.iter().any(|partition| self.ack_tracker.has_uncommitted(partition));
        if let Some((event, _)) = self.revoking.take_if(|_| done) {
            self.tell_revoked(&event);
        }
    }

    fn tell_revoked(&mut self, event: &Event) {
        self.notices
            .push_back(ConsumeResponse { revoked: by_topic(&event.partitions), ..Default::default() });
    }

    fn start_commit(&mut self) {
        if self.committing.is_some() {
            return;
        }
        let offsets = self.ack_tracker.begin_commit();
        if !offsets.is_empty() {
            let handle = self.consumer.handle();
            self.committing = Some(Box::pin(async move { handle.commit_acknowledged(offsets).await }));
        }
    }

    /// Tells the client of the offsets that were stored, and fails if any was not.
    fn on_commit(&mut self, outcome: Result<Refusals>) -> Result<()> {
        self.committing = None;
        let mut stored = self.ack_tracker.end_commit();
        let refusals = outcome?;
        for (partition, _) in &refusals {
            stored.remove(partition);
        }
        if !stored.is_empty() {
            let mut notice =
                self.notices.pop_back_if(|notice| !notice.committed.is_empty()).unwrap_or_default();
            notice
                .committed
                .retain(|old| !stored.contains_key(&TopicPartition::new(&old.topic, old.partition)));
            notice.committed.extend(stored.into_iter().map(|(partition, offset)| CommittedOffset {
                topic: partition.topic().to_owned(),
                partition: partition.partition(),
                offset,
                ..Default::default()
            }));
            self.notices.push_back(notice);
        }
        refusals.into_iter().next().map_or(Ok(()), |(_, error)| Err(error))
    }

    /// Fails if an ack could not be committed, since a call that ends with OK says that all were.
    async fn commit_all(&mut self) -> Result<()> {
        let mut all_stored = Ok(());
        loop {
            self.start_commit();
            let Some(committing) = &mut self.committing else { return all_stored };
            let outcome = committing.await;
            all_stored = all_stored.and(self.on_commit(outcome));
        }
    }

    fn next_response(&mut self) -> ConsumeResponse {
        if let Some(notice) = self.notices.pop_front() {
            return notice;
        }
        let mut response = ConsumeResponse::default();
        let mut bytes = 0;
        let now = Instant::now();
        while let Some(next) = self.unsent.front() {
            let record = to_message(next);
            bytes += record.encoded_len();
            if bytes > RESPONSE_BYTES && !response.records.is_empty() {
                break;
            }
            if self.ack_tracker.send(next.topic_partition(), next.offset(), now) {
                response.records.push(record);
            }
            self.unsent.pop_front();
        }
        response
    }
}

fn means_partitions_are_gone(error: &Error) -> bool {
    matches!(error.code(), ErrorCode::PartitionNotOwned | ErrorCode::MemberFenced | ErrorCode::UnknownTopic)
}

pub(super) fn to_message(record: &Record) -> v1::Record {
    let header = |header: anabranch_consumer::Header<'_>| v1::Header {
        name: String::from_utf8_lossy(header.name).into_owned(),
        value: header.value.map(bytes::Bytes::copy_from_slice),
    };
    v1::Record {
        topic: record.topic().to_owned(),
        partition: record.partition(),
        offset: record.offset(),
        timestamp_ms: record.timestamp_ms(),
        key: record.key_bytes(),
        value: record.value_bytes(),
        headers: record.headers().map(header).collect(),
    }
}

/// `partitions` is in order.
fn by_topic(partitions: &[TopicPartition]) -> Vec<TopicPartitions> {
    let topic = |partitions: &[TopicPartition]| TopicPartitions {
        topic: partitions[0].topic().to_owned(),
        partitions: partitions.iter().map(TopicPartition::partition).collect(),
    };
    partitions.chunk_by(|a, b| a.topic() == b.topic()).map(topic).collect()
}

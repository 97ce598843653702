//! Sends dead letters back to where they came from.

mod destinations;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use anabranch_client::{OffsetSpec, REDRIVE_GROUP_PREFIX};
use anabranch_consumer::{
    Client, Consumer, DeadLetter, Error, ErrorCode, Record, Result, StartFrom, TopicPartition,
};
use anabranch_producer::{Delivery, Producer};
use tokio_util::sync::CancellationToken;

use self::destinations::{Destination, Destinations};

/// At most this many are sent again after a crash.
const RECORDS_PER_COMMIT: usize = 1000;
/// How long any one wait may take. It covers the session of an earlier run that was killed.
const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub struct Redrive {
    /// The dead-letter topic.
    pub topic: String,
    /// It remembers what has been sent.
    pub group: String,
    /// Count what would go where, and change nothing.
    pub dry_run: bool,
    /// Pass over a record that names no origin, or one that no longer exists. Otherwise such a record ends the run
    /// with [`ErrorCode::InvalidRecord`], and [`Report::met_invalid`] is set.
    pub skip_invalid: bool,
    /// Takes each line of news, such as a warning.
    pub note: fn(&str),
}

/// What a run did, up to its end or its failure.
#[derive(Debug, Default)]
pub struct Report {
    /// How many records went to each partition.
    pub sent: BTreeMap<TopicPartition, u64>,
    pub skipped: u64,
    pub met_invalid: bool,
    pub failure: Option<Error>,
}

impl Report {
    fn count(&mut self, destination: TopicPartition) {
        *self.sent.entry(destination).or_default() += 1;
    }
}

pub fn default_group(topic: &str) -> String {
    format!("{REDRIVE_GROUP_PREFIX}{topic}")
}

impl Redrive {
    /// Fails only if it cannot begin. Once `stop` is cancelled, it ends with [`ErrorCode::Closed`] in the report.
    pub async fn run(&self, client: &Client, stop: &CancellationToken) -> Result<Report> {
        let ends = client.list_offsets(&self.topic, &[], OffsetSpec::Latest).await?;

        let builder = Consumer::builder(client).group(&self.group).auto_commit(false);
        let builder = builder.start_from(StartFrom::Earliest).stop_at_end(true);
        let (consumer, producer) = if self.dry_run {
            (builder.assign_topic(&self.topic).await?, None)
        } else {
            until_empty(client, self, stop).await?;
            // As a member, so that two runs which start together do not both send everything.
            (builder.subscribe([&self.topic]).await?, Some(producer(client)?))
        };
        let mut pass = Pass {
            ends: ends.iter().filter_map(|end| Some((end.partition, end.offset?))).collect(),
            consumer,
            producer,
            destinations: Destinations::new(client.clone()),
            settings: self,
            report: Report::default(),
        };
        let outcome = pass.run(stop).await;
        let left = pass.consumer.abandon().await.map_err(|error| error.context("cannot leave the group"));
        Ok(Report { failure: outcome.and(left).err(), ..pass.report })
    }
}

/// An earlier run keeps its partitions for a while after it is killed, and this one would end without reading them.
async fn until_empty(
    client: &Client,
    Redrive { group, note, .. }: &Redrive,
    stop: &CancellationToken,
) -> Result<()> {
    const POLL_INTERVAL: Duration = Duration::from_millis(200);
    let has_members = async || match client.describe_group(group).await {
        Err(error) if error.code() == ErrorCode::UnknownGroup => Ok(false),
        described => described.map(|description| !description.members.is_empty()),
    };
    if !has_members().await? {
        return Ok(());
    }
    note(&format!("waiting for another run in group '{group}' to end"));
    let deadline = Instant::now() + TIMEOUT;
    while has_members().await? {
        if stop.is_cancelled() || Instant::now() > deadline {
            return Err(Error::new(
                ErrorCode::GroupNotEmpty,
                format!("another run in group '{group}' has not ended"),
            ));
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    Ok(())
}

fn producer(client: &Client) -> Result<Producer> {
    Producer::builder(client).create_topics(false).delivery_timeout(TIMEOUT).build()
}

/// One pass over the dead-letter topic.
struct Pass<'a> {
    /// Where each partition ended at the start. A record that fails again lands past it, and is left for another run.
    ends: BTreeMap<i32, i64>,
    consumer: Consumer,
    /// Absent in a dry run.
    producer: Option<Producer>,
    destinations: Destinations,
    settings: &'a Redrive,
    report: Report,
}

enum Disposition {
    Skipped,
    /// With no delivery in a dry run.
    Sent(TopicPartition, Option<Delivery>),
}

impl Pass<'_> {
    async fn run(&mut self, stop: &CancellationToken) -> Result<()> {
        loop {
            let mut records = tokio::select! {
                biased;
                () = stop.cancelled() => return Err(Error::new(ErrorCode::Closed, "interrupted; run it again for the rest")),
                records = self.consumer.recv_batch(RECORDS_PER_COMMIT) => records?,
                () = tokio::time::sleep(TIMEOUT) => {
                    let message = format!("no dead letter could be read for {TIMEOUT:?}; run it again for the rest");
                    return Err(Error::new(ErrorCode::TimedOut, message));
                }
            };
            if records.is_empty() {
                return Ok(());
            }
            records.retain(|record| {
                self.ends.get(&record.partition()).is_some_and(|end| record.offset() < *end)
            });
            self.send_and_commit(&records).await?;
        }
    }

    /// Sends records up to the first that cannot be sent, and commits each partition up to its first failure.
    async fn send_and_commit(&mut self, records: &[Record]) -> Result<()> {
        let mut dispositions = Vec::new();
        let mut outcome = Ok(());
        for record in records {
            match self.send(record).await {
                Ok(disposition) => dispositions.push(disposition),
                Err(failure) => {
                    outcome = Err(failure);
                    break;
                }
            }
        }
        let mut next_offsets = BTreeMap::new();
        let mut stuck = BTreeSet::new();
        for (record, disposition) in records.iter().zip(dispositions) {
            match disposition {
                Disposition::Skipped => self.report.skipped += 1,
                Disposition::Sent(origin, None) => self.report.count(origin),
                Disposition::Sent(origin, Some(delivery)) => match delivery.await {
                    Ok(_) => self.report.count(origin),
                    Err(error) => {
                        stuck.insert(record.partition());
                        outcome = outcome.and(Err(error.context(cannot_send(record, &origin))));
                    }
                },
            }
            if !stuck.contains(&record.partition()) {
                next_offsets.insert(record.topic_partition().clone(), record.offset() + 1);
            }
        }
        if self.producer.is_some() {
            let committed = self.consumer.commit_offsets(next_offsets).await;
            let context = "cannot commit, so another run will send some records again";
            outcome = outcome.and(committed.map_err(|error| error.context(context)));
        }
        outcome
    }

    async fn send(&mut self, record: &Record) -> Result<Disposition> {
        let letter = match DeadLetter::parse(record) {
            Ok(letter) => letter,
            Err(error) => return self.refuse(error.message()),
        };
        let Some(destination) = self.destinations.find(letter.origin()).await? else {
            let partition = record.topic_partition();
            let offset = record.offset();
            let origin = letter.origin();
            return self
                .refuse(&format!("{partition} offset {offset} came from {origin}, which does not exist"));
        };
        let origin = letter.origin().clone();
        let Some(producer) = &self.producer else { return Ok(Disposition::Sent(origin, None)) };
        let delivery = producer.send(restored(record, &letter, destination)).await;
        let delivery = delivery.map_err(|error| error.context(cannot_send(record, &origin)))?;
        Ok(Disposition::Sent(origin, Some(delivery)))
    }

    fn refuse(&mut self, why: &str) -> Result<Disposition> {
        if !self.settings.skip_invalid {
            self.report.met_invalid = true;
            return Err(Error::new(ErrorCode::InvalidRecord, why));
        }
        (self.settings.note)(&format!("warning: {why}"));
        Ok(Disposition::Skipped)
    }
}

fn cannot_send(record: &Record, destination: &TopicPartition) -> String {
    format!("cannot send {} offset {} to {destination}", record.topic_partition(), record.offset())
}

/// The record as it was before it failed. Its partition is named outright, since its producer may have had a
/// partitioner of its own.
fn restored<'a>(
    record: &'a Record,
    letter: &'a DeadLetter<'_>,
    destination: Destination,
) -> anabranch_producer::Record<'a> {
    let to = letter.origin();
    let mut restored = anabranch_producer::Record::new(to.topic())
        .partition(to.partition())
        .timestamp_ms(destination.timestamp_for(letter.original_timestamp_ms()));
    if let Some(key) = record.key() {
        restored = restored.key(key);
    }
    if let Some(value) = record.value() {
        restored = restored.value(value);
    }
    for header in letter.original_headers() {
        let name = String::from_utf8_lossy(header.name);
        restored = match header.value {
            Some(value) => restored.header(&name, value),
            None => restored.null_header(&name),
        };
    }
    restored
}

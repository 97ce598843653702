//! `anabranch redrive`, which sends dead letters back to where they came from.

mod destinations;
mod report;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use anabranch_client::OffsetSpec;
use anabranch_consumer::{Client, Consumer, DeadLetter, ErrorCode, Record, StartFrom, TopicPartition};
use anabranch_producer::{Delivery, Producer};
use tokio_util::sync::CancellationToken;

use self::destinations::{Destination, Destinations};
use self::report::Report;
use super::connection::Common;
use super::failure::{Context, Result, fail};
use super::output::note;
use super::signals;

/// At most this many are sent again after a crash.
const RECORDS_PER_COMMIT: usize = 1000;
/// How long any one wait may take. It covers the session of an earlier run that was killed.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Debug, clap::Args)]
pub(crate) struct Redrive {
    /// The dead-letter topic
    #[arg(long)]
    topic: String,
    /// The group that remembers what has been sent [default: redrive.TOPIC]
    #[arg(long)]
    group: Option<String>,
    /// Show what would go where, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Warn of and pass over a record that names no origin, or one that no longer exists
    #[arg(long)]
    skip_invalid: bool,

    #[command(flatten)]
    common: Common,
}

impl Redrive {
    pub(super) async fn run(self) -> Result<()> {
        let stop = signals::stop_requests()?;
        let client = self.common.connect(self.common.properties()?, "anabranch-redrive").await?;
        let group = self.group.clone().unwrap_or_else(|| format!("redrive.{}", self.topic));
        let ends = client.list_offsets(&self.topic, &[], OffsetSpec::Latest).await?;

        let builder = Consumer::builder(&client).group(&group).auto_commit(false);
        let builder = builder.start_from(StartFrom::Earliest).stop_at_end(true);
        let (consumer, producer) = if self.dry_run {
            (builder.assign_topic(&self.topic).await?, None)
        } else {
            until_empty(&client, &group, &stop).await?;
            // As a member, so that two runs which start together do not both send everything.
            (builder.subscribe([&self.topic]).await?, Some(producer(&client)?))
        };
        let mut pass = Pass {
            ends: ends.iter().filter_map(|end| Some((end.partition, end.offset?))).collect(),
            consumer,
            producer,
            destinations: Destinations::new(client),
            skip_invalid: self.skip_invalid,
            report: Report::default(),
        };
        let outcome = pass.run(&stop).await;
        let left = pass.consumer.abandon().await.context("cannot leave the group");
        let printed = pass.report.print(self.common.output, &self.topic, &group, self.dry_run);
        outcome.and(left).and(printed)
    }
}

/// An earlier run keeps its partitions for a while after it is killed, and this one would end without reading them.
async fn until_empty(client: &Client, group: &str, stop: &CancellationToken) -> Result<()> {
    const POLL_INTERVAL: Duration = Duration::from_millis(200);
    let has_members = async || match client.describe_group(group).await {
        Err(error) if error.code() == ErrorCode::UnknownGroup => Ok(false),
        described => described.map(|description| !description.members.is_empty()),
    };
    if !has_members().await? {
        return Ok(());
    }
    note(format_args!("waiting for another run in group '{group}' to end"));
    let deadline = Instant::now() + PATIENCE;
    while has_members().await? {
        if stop.is_cancelled() || Instant::now() > deadline {
            return fail(format!("another run in group '{group}' has not ended"));
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    Ok(())
}

fn producer(client: &Client) -> Result<Producer> {
    Ok(Producer::builder(client).create_topics(false).delivery_timeout(PATIENCE).build()?)
}

/// One pass over the dead-letter topic.
struct Pass {
    /// Where each partition ended at the start. A record that fails again lands past it, and is left for another run.
    ends: BTreeMap<i32, i64>,
    consumer: Consumer,
    /// Absent in a dry run.
    producer: Option<Producer>,
    destinations: Destinations,
    skip_invalid: bool,
    report: Report,
}

enum Fate {
    Skipped,
    /// With no delivery in a dry run.
    Sent(TopicPartition, Option<Delivery>),
}

impl Pass {
    async fn run(&mut self, stop: &CancellationToken) -> Result<()> {
        loop {
            let mut records = tokio::select! {
                biased;
                () = stop.cancelled() => return fail("interrupted; run it again for the rest"),
                records = self.consumer.recv_batch(RECORDS_PER_COMMIT) => records?,
                () = tokio::time::sleep(PATIENCE) => {
                    return fail(format!("no dead letter could be read for {PATIENCE:?}; run it again for the rest"));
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
        let (mut fates, mut outcome) = (Vec::new(), Ok(()));
        for record in records {
            match self.send(record).await {
                Ok(fate) => fates.push(fate),
                Err(failure) => {
                    outcome = Err(failure);
                    break;
                }
            }
        }
        let (mut next_offsets, mut stuck) = (BTreeMap::new(), BTreeSet::new());
        for (record, fate) in records.iter().zip(fates) {
            match fate {
                Fate::Skipped => self.report.skipped += 1,
                Fate::Sent(origin, None) => self.report.count(origin),
                Fate::Sent(origin, Some(delivery)) => match delivery.await {
                    Ok(_) => self.report.count(origin),
                    Err(error) => {
                        stuck.insert(record.partition());
                        outcome = outcome.and(Err(error).context(cannot_send(record, &origin)));
                    }
                },
            }
            if !stuck.contains(&record.partition()) {
                next_offsets.insert(record.topic_partition().clone(), record.offset() + 1);
            }
        }
        if self.producer.is_some() {
            let committed = self.consumer.commit_offsets(next_offsets).await;
            outcome =
                outcome.and(committed.context("cannot commit, so another run will send some records again"));
        }
        outcome
    }

    async fn send(&mut self, record: &Record) -> Result<Fate> {
        let letter = match DeadLetter::parse(record) {
            Ok(letter) => letter,
            Err(error) => return self.refuse(error.message()),
        };
        let Some(destination) = self.destinations.find(letter.origin()).await? else {
            let (partition, offset, origin) = (record.topic_partition(), record.offset(), letter.origin());
            return self
                .refuse(&format!("{partition} offset {offset} came from {origin}, which does not exist"));
        };
        let origin = letter.origin().clone();
        let Some(producer) = &self.producer else { return Ok(Fate::Sent(origin, None)) };
        let delivery = producer.send(restored(record, &letter, destination)).await;
        let delivery = delivery.context(cannot_send(record, &origin))?;
        Ok(Fate::Sent(origin, Some(delivery)))
    }

    fn refuse(&self, why: &str) -> Result<Fate> {
        if !self.skip_invalid {
            return fail(format!("{why} (--skip-invalid passes over it)"));
        }
        note(format_args!("warning: {why}"));
        Ok(Fate::Skipped)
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

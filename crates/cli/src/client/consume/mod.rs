//! `anabranch consume`, after `kafka-console-consumer.sh`.

mod decoding;
mod format;
mod growth;
mod share;

use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use std::time::Duration;

use anabranch_consumer::{
    Client, Consumer, ConsumerBuilder, ErrorCode, Isolation, Record, Seek, StartFrom, TopicPartition,
};
use anabranch_registry::codec::{DecodedRecord, Part};
use clap::ArgGroup;
use tokio_util::sync::CancellationToken;

use self::decoding::Decoding;
use self::format::TextFormat;
use self::growth::Source;
use super::connection::Common;
use super::failure::{Context, Failure, Result, fail};
use super::output::{Format, note, written};
use super::pattern::Pattern;
use super::properties::{Pair, Properties, pair};
use super::registry_flags::RegistryFlags;
use super::signals;

const RECORDS_PER_FLUSH: u64 = 4096;
const WRITE_BYTES: usize = 64 << 10;

#[derive(Debug, clap::Args)]
#[command(group(ArgGroup::new("source").required(true)))]
#[command(mut_arg("command_config", |flag| flag.visible_alias("consumer.config")))]
#[command(mut_arg("command_property", |flag| flag.visible_alias("consumer-property")))]
pub(crate) struct Consume {
    /// The topic to read
    #[arg(long, group = "source")]
    topic: Option<String>,
    /// Read every topic whose whole name matches
    #[arg(long, group = "source", value_name = "REGEX", alias = "whitelist")]
    include: Option<String>,
    /// Share the partitions with this group's other members, and commit what is printed
    #[arg(long)]
    group: Option<String>,
    /// Take records from a queue: --group is a share group, and each record is accepted once it is printed
    #[arg(long, conflicts_with_all = ["include", "partition", "exit_at_end", "isolation_level"])]
    share: bool,
    /// With --share, release each record for another delivery, and do not accept it
    #[arg(long, requires = "share")]
    release: bool,
    /// With --share, reject each record, and do not accept it
    #[arg(long, requires = "share", conflicts_with = "release")]
    reject: bool,
    /// Where there is no committed offset, start at the oldest record and not at the end
    #[arg(long)]
    from_beginning: bool,
    /// Read only this partition
    #[arg(long, value_name = "N", conflicts_with_all = ["include", "group"])]
    partition: Option<i32>,
    /// Where to start in --partition: a number, earliest or latest
    #[arg(long, requires = "partition", conflicts_with_all = ["from_beginning", "include", "group"])]
    #[arg(allow_negative_numbers = true, value_parser = offset)]
    offset: Option<Seek>,
    /// Stop after this many records; -1 for no limit
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = clap::value_parser!(i64).range(-1..))]
    max_messages: Option<i64>,
    /// Stop once no record has come for this long
    #[arg(long, value_name = "MS")]
    timeout_ms: Option<u64>,
    /// Stop where each partition ended when reading began
    #[arg(long)]
    exit_at_end: bool,
    /// read_committed, to leave out open and aborted transactions, or read_uncommitted, which is the default
    #[arg(long, value_name = "LEVEL", value_parser = isolation)]
    isolation_level: Option<Isolation>,
    /// How to print a record: print.timestamp, print.partition, print.offset, print.delivery, print.epoch,
    /// print.headers, print.key, print.value, key.separator, line.separator, headers.separator or null.literal; may repeat
    #[arg(long, visible_alias = "property", value_name = "NAME=VALUE", value_parser = pair)]
    formatter_property: Vec<Pair>,
    /// A properties file of the same
    #[arg(long, value_name = "FILE")]
    formatter_config: Option<PathBuf>,
    /// Print keys and values as they are, even those that name a schema
    #[arg(long)]
    raw: bool,

    #[command(flatten)]
    registry: RegistryFlags,
    #[command(flatten)]
    common: Common,
}

/// How reading ended, which decides what is committed.
enum Ending {
    /// Every record taken was printed.
    Printed(Result<()>),
    WriteFailed(Failure),
}

impl Consume {
    pub(super) async fn run(self) -> Result<()> {
        if self.share {
            return share::run(&self).await;
        }
        let format = self.text_format()?;
        let stop = signals::stop_requests()?;
        // A stop that comes while it starts takes effect once it has, so that its position is committed.
        let (mut consumer, schemas) = self.start().await?;
        let mut decoding = Decoding::new(schemas, self.decoded_parts(format.as_ref()));
        let mut count = 0;
        let ending =
            self.print_records(&mut consumer, format.as_ref(), &mut decoding, &stop, &mut count).await;
        decoding.report();
        match ending {
            Ending::Printed(outcome) => {
                let closed = consumer.close().await.context("the last commit failed");
                outcome.and(closed)?;
                note(format_args!("Processed a total of {count} messages"));
                Ok(())
            }
            Ending::WriteFailed(failure) => {
                // The records that may not have got through stay uncommitted, whatever becomes of this.
                let _ = consumer.abandon().await;
                Err(failure)
            }
        }
    }

    /// `None` for JSON.
    fn text_format(&self) -> Result<Option<TextFormat>> {
        let properties = Properties::load(self.formatter_config.as_deref(), &self.formatter_property)?;
        match self.common.output {
            Format::Text => TextFormat::new(properties).map(Some),
            Format::Json => match properties.into_pairs().first() {
                Some((name, _)) => fail(format!("the property '{name}' does not apply to --output json")),
                None => Ok(None),
            },
        }
    }

    fn decoded_parts(&self, format: Option<&TextFormat>) -> Vec<Part> {
        match format {
            _ if self.raw => Vec::new(),
            Some(format) => format.parts(),
            None => Part::BOTH.to_vec(),
        }
    }

    fn group(&self, properties: &mut Properties) -> Result<Option<String>> {
        match (self.group.clone(), properties.word("group.id")?) {
            (Some(flag), Some(property)) if flag != property => {
                fail(format!("--group is '{flag}', but group.id is '{property}'"))
            }
            (flag, property) => Ok(flag.or(property)),
        }
    }

    fn limit(&self) -> u64 {
        self.max_messages.and_then(|limit| u64::try_from(limit).ok()).unwrap_or(u64::MAX)
    }

    fn time_limit(&self) -> Duration {
        self.timeout_ms.map_or(Duration::MAX, Duration::from_millis)
    }

    /// The consumer, and where its schemas come from.
    async fn start(&self) -> Result<(Consumer, anabranch_registry::Source)> {
        let mut properties = self.common.properties()?;
        let group = self.group(&mut properties)?;
        if group.is_some() && self.partition.is_some() {
            return fail("--partition cannot be used with group.id");
        }
        let start_from = match (self.from_beginning, properties.take("auto.offset.reset", reset_policy)?) {
            (true, None | Some(StartFrom::Earliest)) => StartFrom::Earliest,
            (true, Some(_)) => return fail("--from-beginning contradicts auto.offset.reset"),
            (false, policy) => policy.unwrap_or_default(),
        };
        let isolation = self.isolation_level.or(properties.take("isolation.level", isolation)?);
        let auto_commit = properties.switch("enable.auto.commit")?.unwrap_or(true);
        let instance_id = properties.word("group.instance.id")?.unwrap_or_default();
        let rack = properties.word("client.rack")?.unwrap_or_default();
        let durations: [(_, fn(_, _) -> _); 3] = [
            (properties.millis("auto.commit.interval.ms")?, ConsumerBuilder::auto_commit_interval),
            (properties.millis("session.timeout.ms")?, ConsumerBuilder::session_timeout),
            (properties.millis("max.poll.interval.ms")?, ConsumerBuilder::progress_timeout),
        ];
        let pattern = self.include.as_deref().map(Pattern::new).transpose()?;
        let client = self.common.connect(properties, "console-consumer").await?;
        let schemas = self.registry.source(&client)?;

        let mut builder = Consumer::builder(&client)
            .start_from(start_from)
            .isolation(isolation.unwrap_or(Isolation::ReadUncommitted))
            .stop_at_end(self.exit_at_end)
            .auto_commit(auto_commit)
            .commit_starting_positions(auto_commit)
            .instance_id(instance_id)
            .rack(rack);
        for (duration, set) in durations {
            if let Some(duration) = duration {
                builder = set(builder, duration);
            }
        }
        let topic = self.topic.as_deref().unwrap_or_default();
        let consumer = match (group, pattern, self.partition) {
            (Some(group), Some(pattern), _) => {
                builder.group(group).subscribe_pattern(pattern.expression()).await?
            }
            (Some(group), None, _) => {
                self.check_exists(&client, topic).await?;
                builder.group(group).subscribe([topic]).await?
            }
            (None, Some(pattern), _) => self.assign_all(builder, client, Source::Pattern(pattern)).await?,
            (None, None, None) => self.assign_all(builder, client, Source::Topic(topic.to_owned())).await?,
            (None, None, Some(partition)) => {
                let partition = TopicPartition::new(topic, partition);
                match self.offset {
                    Some(seek) => builder.assign_at([(partition, seek)]).await?,
                    None => builder.assign([partition]).await?,
                }
            }
        };
        Ok((consumer, schemas))
    }

    /// Reads every partition of `source` with no group.
    async fn assign_all(&self, builder: ConsumerBuilder, client: Client, source: Source) -> Result<Consumer> {
        let partitions = source.partitions(&client).await?;
        if let Source::Pattern(pattern) = &source
            && partitions.is_empty()
        {
            return fail(format!("no topic matches '{}'", pattern.expression()));
        }
        let consumer = builder.assign(partitions.into_iter().map(|(partition, _)| partition)).await?;
        if !self.exit_at_end {
            tokio::spawn(source.follow(client, consumer.handle()));
        }
        Ok(consumer)
    }

    /// A group may start before its topic's first producer, but a typing mistake must not go unseen.
    async fn check_exists(&self, client: &Client, topic: &str) -> Result<()> {
        match client.describe_topic(topic).await {
            Err(error) if error.code() == ErrorCode::UnknownTopic && !self.exit_at_end => {
                note(format_args!("warning: topic '{topic}' does not exist yet; waiting for it"));
                Ok(())
            }
            outcome => Ok(outcome.map(drop)?),
        }
    }

    /// Asking for more marks the records before as finished, so those are flushed first.
    async fn print_records(
        &self,
        consumer: &mut Consumer,
        format: Option<&TextFormat>,
        decoding: &mut Decoding,
        stop: &CancellationToken,
        count: &mut u64,
    ) -> Ending {
        let limit = self.limit();
        let mut out = BufWriter::with_capacity(WRITE_BYTES, io::stdout());
        while *count < limit {
            let records = tokio::select! {
                biased;
                () = stop.cancelled() => break,
                records = consumer.recv_batch((limit - *count).min(RECORDS_PER_FLUSH) as usize) => match records {
                    Ok(records) if records.is_empty() => break,
                    Ok(records) => records,
                    Err(error) => return Ending::Printed(Err(error.into())),
                },
                () = tokio::time::sleep(self.time_limit()) => break,
            };
            let uncounted = records.iter().map(|record| (record, None));
            if let Err(failure) = written(print(uncounted, format, decoding, &mut out).await) {
                return Ending::WriteFailed(failure);
            }
            *count += records.len() as u64;
        }
        Ending::Printed(Ok(()))
    }
}

/// A share group's records come with their delivery counts.
async fn print<'a>(
    records: impl Iterator<Item = (&'a Record, Option<u32>)>,
    format: Option<&TextFormat>,
    decoding: &mut Decoding,
    out: &mut impl Write,
) -> io::Result<()> {
    let mut write = |record, delivery_count, decoded: &DecodedRecord| match format {
        Some(format) => format.write(record, delivery_count, decoded, out),
        None => format::write_json(record, delivery_count, decoded, out),
    };
    let plain = DecodedRecord::default();
    for (record, delivery_count) in records {
        if decoding.applies_to(record) {
            write(record, delivery_count, &decoding.decode(record).await)?;
        } else {
            write(record, delivery_count, &plain)?;
        }
    }
    out.flush()
}

fn offset(text: &str) -> Result<Seek, &'static str> {
    match (text.to_lowercase().as_str(), text.parse()) {
        ("earliest", _) => Ok(Seek::Earliest),
        ("latest", _) => Ok(Seek::Latest),
        (_, Ok(offset @ 0..)) => Ok(Seek::Offset(offset)),
        _ => Err("expected earliest, latest or a whole number of 0 or more"),
    }
}

fn isolation(text: &str) -> Result<Isolation, &'static str> {
    match text.trim().to_lowercase().as_str() {
        "read_committed" => Ok(Isolation::ReadCommitted),
        "read_uncommitted" => Ok(Isolation::ReadUncommitted),
        _ => Err("expected read_committed or read_uncommitted"),
    }
}

fn reset_policy(text: &str) -> Result<StartFrom, &'static str> {
    match text.trim().to_lowercase().as_str() {
        "earliest" => Ok(StartFrom::Earliest),
        "latest" => Ok(StartFrom::Latest),
        "none" => Ok(StartFrom::Fail),
        _ => Err("expected earliest, latest or none"),
    }
}

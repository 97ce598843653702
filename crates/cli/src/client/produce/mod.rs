//! `anabranch produce`, after `kafka-console-producer.sh`.

mod encoding;
mod input;
mod ledger;
mod line;
mod progress;
mod read_ahead;

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anabranch_client::Client;
use anabranch_producer::{Acks, Compression, Delivery, Producer, Record};
use anabranch_registry::codec::Part;
use serde_json::json;

use self::encoding::{Encoding, SchemaFlags};
use self::ledger::Ledger;
use self::line::{Fields, LineFormat};
use self::progress::Progress;
use self::read_ahead::ReadAhead;
use super::connection::Common;
use super::failure::{Result, fail};
use super::output::note;
use super::properties::{Pair, Properties, pair};
use super::registry_flags::RegistryFlags;
use super::signals;

const DELIVERY_TIMEOUT: Duration = Duration::from_secs(30);
/// With a longer linger, input is read as fast as the buffer takes it, since batches wait to be filled.
const MAX_PACED_LINGER: Duration = Duration::from_millis(100);
const BATCH_BYTES: usize = 256 << 10;

#[derive(Debug, clap::Args)]
#[command(mut_arg("command_config", |flag| flag.visible_alias("producer.config")))]
#[command(mut_arg("command_property", |flag| flag.visible_alias("producer-property")))]
pub(crate) struct Produce {
    /// The topic, which is created if it is missing and the cluster allows that
    #[arg(long)]
    topic: String,
    /// Write to this partition, whatever the key
    #[arg(long, value_name = "N")]
    partition: Option<i32>,
    /// How to read a line: parse.key, key.separator, parse.headers, headers.delimiter, headers.separator,
    /// headers.key.separator, ignore.error or null.marker; may repeat
    #[arg(long, visible_alias = "property", value_name = "NAME=VALUE", value_parser = pair)]
    reader_property: Vec<Pair>,
    /// A properties file of the same
    #[arg(long, value_name = "FILE")]
    reader_config: Option<PathBuf>,
    /// none, gzip, snappy, lz4 or zstd; gzip if no codec follows
    #[arg(long, value_name = "CODEC", num_args = 0..=1, default_missing_value = "gzip", value_parser = codec)]
    compression_codec: Option<Compression>,
    /// 0, 1, or all (also -1) [default: all]
    #[arg(long, value_name = "ACKS", allow_negative_numbers = true, value_parser = acks)]
    request_required_acks: Option<Acks>,
    /// The size at which a batch is full [default: 262144]
    #[arg(long, value_name = "BYTES", alias = "max-partition-memory-bytes")]
    batch_size: Option<usize>,
    /// How long a batch that is not full waits for more records [default: 1]
    #[arg(long, value_name = "MS")]
    timeout: Option<u64>,
    /// Wait for each record's delivery before sending the next
    #[arg(long)]
    sync: bool,
    /// The most memory that undelivered records take [default: 33554432]
    #[arg(long, value_name = "BYTES")]
    max_memory_bytes: Option<usize>,

    #[command(flatten)]
    schemas: SchemaFlags,
    #[command(flatten)]
    registry: RegistryFlags,
    #[command(flatten)]
    common: Common,
}

impl Produce {
    pub(super) async fn run(self) -> Result<()> {
        let format =
            LineFormat::new(Properties::load(self.reader_config.as_deref(), &self.reader_property)?)?;
        let (client, producer, linger) = self.producer().await?;
        let encoding = self.schemas.encoding(self.registry.source(&client)?, &self.topic, &format).await?;
        let is_paced = linger <= MAX_PACED_LINGER;
        let mut ledger = Ledger::default();
        let stopped_by = self.send_input(&producer, &format, &encoding, is_paced, &mut ledger).await?;
        let closed = producer.close().await;
        while ledger.is_waiting() {
            ledger.await_deliveries().await;
        }
        let failure = ledger.first_failure().map(|(line, error)| (*line, error.to_string()));
        if let Some((line, cause)) = failure.or(stopped_by.map(|cause| (ledger.next_line(), cause))) {
            return fail(format!("line {line}: {cause}; {}", ledger.summary()));
        }
        // With acks=0 a delivery never fails, and only this tells of records that could not be sent.
        closed?;
        if ledger.skipped() > 0 {
            note(format_args!("Blank lines skipped: {}", ledger.skipped()));
        }
        self.common.output.print("", json!({ "topic": self.topic, "records_written": ledger.written() }))
    }

    /// The producer with its client, and the linger that was asked for. Flags win over properties.
    async fn producer(&self) -> Result<(Client, Producer, Duration)> {
        let mut properties = self.common.properties()?;
        let acks = self.request_required_acks.or(properties.take("acks", acks)?);
        let codec = self.compression_codec.or(properties.take("compression.type", codec)?);
        let batch_bytes = self.batch_size.or(properties.number("batch.size")?);
        let buffer_bytes = self.max_memory_bytes.or(properties.number("buffer.memory")?);
        let linger = self.timeout.map(Duration::from_millis).or(properties.millis("linger.ms")?);
        let delivery_timeout = properties.millis("delivery.timeout.ms")?;
        let idempotent = properties.switch("enable.idempotence")?;
        properties.refuse(|name, _| {
            (name == "transactional.id").then_some("this command writes outside any transaction")
        })?;
        for name in ["partitioner.class", "partitioner.ignore.keys", "partitioner", "interceptor.classes"] {
            if properties.word(name)?.is_some_and(|value| !["", "false"].contains(&value.as_str())) {
                note(format_args!(
                    "'{name}' has no effect: records are written as they are, and partitioned by key"
                ));
            }
        }
        let client = self.common.connect(properties, "console-producer").await?;

        let mut builder = Producer::builder(&client)
            .wait_for_disk_space(false)
            .acks(acks.unwrap_or_default())
            .compression(codec.unwrap_or_default())
            .idempotent(idempotent.unwrap_or(true))
            .batch_bytes(
                batch_bytes.unwrap_or(buffer_bytes.map_or(BATCH_BYTES, |bytes| bytes.min(BATCH_BYTES))),
            )
            .delivery_timeout(
                delivery_timeout.unwrap_or(DELIVERY_TIMEOUT.saturating_add(linger.unwrap_or_default())),
            );
        if let Some(bytes) = buffer_bytes {
            builder = builder.buffer_bytes(bytes);
        }
        if let Some(linger) = linger.or(self.sync.then_some(Duration::ZERO)) {
            builder = builder.linger(linger);
        }
        let producer = builder.build()?;
        Ok((client, producer, linger.unwrap_or_default()))
    }

    /// Sends lines until the input ends or a delivery fails. It returns what kept the next line from being sent,
    /// if anything did.
    async fn send_input(
        &self,
        producer: &Producer,
        format: &LineFormat,
        encoding: &Encoding,
        is_paced: bool,
        ledger: &mut Ledger,
    ) -> Result<Option<String>> {
        let stop = signals::stop_requests()?;
        let interactive = io::stdin().is_terminal();
        let prompt = || {
            if interactive {
                let _ = io::stderr().write_all(b">");
            }
        };
        let mut blocks = input::read_stdin();
        let mut progress = Progress::new();
        let mut read_ahead = ReadAhead::default();
        prompt();
        while ledger.first_failure().is_none() {
            read_ahead.note_delivered_before(ledger.first_pending_line(), Instant::now());
            let has_room = !(ledger.is_full() || is_paced && read_ahead.is_full());
            let block = tokio::select! {
                biased;
                // On a terminal, Ctrl-C is the usual way to end. Elsewhere it cuts the input short.
                () = stop.cancelled() => if interactive { None } else { Some(Err("interrupted".to_owned())) },
                () = ledger.await_deliveries(), if ledger.is_waiting() => continue,
                block = blocks.recv(), if has_room => block,
            };
            let block = match block {
                Some(Ok(block)) if block.is_empty() => continue,
                Some(Ok(block)) => block,
                Some(Err(cause)) => return Ok(Some(cause)),
                None => break,
            };
            for line in input::lines(&block) {
                match self.send(producer, format, encoding, line).await {
                    Ok(delivery) => ledger.enter(delivery),
                    Err(_) if format.is_gap(line) => ledger.skip(),
                    Err(_) if encoding.encodes_values() && line.trim_ascii().is_empty() => ledger.skip(),
                    Err(cause) => return Ok(Some(cause)),
                }
                if self.sync {
                    ledger.await_deliveries().await;
                    if ledger.first_failure().is_some() || stop.is_cancelled() {
                        break;
                    }
                }
            }
            read_ahead.note_read(ledger.next_line() - 1, block.len(), Instant::now());
            progress.advance(block.len(), ledger.written());
            prompt();
        }
        if interactive {
            note("");
        }
        Ok(None)
    }

    async fn send(
        &self,
        producer: &Producer,
        format: &LineFormat,
        encoding: &Encoding,
        line: &[u8],
    ) -> Result<Delivery, String> {
        let Fields { headers, key, value } = format.parse(line)?;
        let key = encoding.encode(Part::Key, key)?;
        let value = encoding.encode(Part::Value, value)?;
        let mut record = Record::new(&self.topic);
        if let Some(partition) = self.partition {
            record = record.partition(partition);
        }
        if let Some(key) = &key {
            record = record.key(key);
        }
        if let Some(value) = &value {
            record = record.value(value);
        }
        for (name, value) in headers.into_iter().filter(|(name, _)| !encoding.replaces(name)) {
            record = match value {
                Some(value) => record.header(name, value),
                None => record.null_header(name),
            };
        }
        producer.send(record).await.map_err(|error| error.to_string())
    }
}

fn codec(name: &str) -> Result<Compression, &'static str> {
    match name.trim().to_lowercase().as_str() {
        "none" => Ok(Compression::None),
        "gzip" => Ok(Compression::Gzip),
        "snappy" => Ok(Compression::Snappy),
        "lz4" => Ok(Compression::Lz4),
        "zstd" => Ok(Compression::Zstd),
        _ => Err("expected none, gzip, snappy, lz4 or zstd"),
    }
}

fn acks(name: &str) -> Result<Acks, &'static str> {
    match name.trim().to_lowercase().as_str() {
        "0" => Ok(Acks::None),
        "1" => Ok(Acks::Leader),
        "-1" | "all" => Ok(Acks::All),
        _ => Err("expected 0, 1, -1 or all"),
    }
}

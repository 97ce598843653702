//! Sends dead letters back to where they came from, each exactly once.
//!
//! It uses no transaction, since an aborted one still shows to `read_uncommitted` consumers and needs a right of its
//! own. A run commits which letters it is about to write and with which producer id, and then writes them. If it ends
//! there, the next run sends the same batches with that id, and the brokers drop those that they have.

mod batches;
mod destinations;
mod letter;
mod membership;
mod originals;
mod pass;
mod progress;
mod reader;
mod report;

use std::collections::BTreeMap;
use std::time::Duration;

use anabranch_client::{Client, Error, ErrorCode, OffsetSpec, REDRIVE_GROUP_PREFIX, Result, Topic};
use anabranch_consumer::TopicPartition;
use tokio_util::sync::CancellationToken;

use self::destinations::Destinations;
use self::membership::Membership;
use self::pass::Pass;
use self::progress::Progress;
pub use self::report::{Cause, LetterId, Preview, Report, StoppedAt};

/// How long any one wait may take. It covers the session of an earlier run that was killed.
const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Debug)]
pub struct Redrive {
    topic: Topic,
    /// It remembers what has been sent.
    pub group: String,
    /// Count what would go where, and change nothing.
    pub dry_run: bool,
    /// Pass over a letter for [`Cause::Invalid`], which otherwise ends the run.
    pub skip_invalid: bool,
    /// The same for [`Cause::Refused`].
    pub skip_refused: bool,
    /// Send the letters of [`Cause::Unconfirmed`] again, although that may repeat them.
    pub resend_unconfirmed: bool,
    pub pass_over: Vec<LetterId>,
    /// Do what this dry run found, which had `skip_invalid`. The run is refused if that is no longer possible.
    pub previewed: Option<Preview>,
    /// Takes each line of news, such as a warning.
    pub note: fn(&str),
}

impl Redrive {
    /// A lane topic stands for its source, so that the two share one record of what has been sent.
    pub async fn of(client: &Client, topic: &str) -> Result<Self> {
        let mut topic = client.describe_topic(topic).await?;
        if let Some(lanes) = &topic.lanes {
            topic = client.describe_topic(&lanes.source).await?;
        }
        Ok(Self {
            group: format!("{REDRIVE_GROUP_PREFIX}{}", topic.name),
            topic,
            dry_run: false,
            skip_invalid: false,
            skip_refused: false,
            resend_unconfirmed: false,
            pass_over: Vec::new(),
            previewed: None,
            note: |_| {},
        })
    }

    /// The topic that stores the dead letters.
    pub fn topic(&self) -> &str {
        &self.topic.name
    }

    /// Fails only if it cannot begin. Once `stop` is cancelled, it ends with [`ErrorCode::Closed`] in the report.
    pub async fn run(&self, client: &Client, stop: &CancellationToken) -> Result<Report> {
        // A record that fails again lands past these, and is left for another run.
        let ends = match &self.previewed {
            Some(preview) => preview.ends.clone(),
            None => self.offsets(client, OffsetSpec::Stable).await?,
        };
        if self.dry_run {
            return Ok(self.send_up_to(&ends, client, None, stop).await);
        }
        let mut membership = Membership::join(client, self, &self.topic, stop).await?;
        let outcome = match self.check_preview(client, stop).await {
            Ok(()) => Ok(self.send_up_to(&ends, client, Some(&mut membership), stop).await),
            Err(error) => Err(error),
        };
        let left = membership.leave().await;
        outcome.map(|report| Report { failure: report.failure.or(left.err()), ..report })
    }

    async fn check_preview(&self, client: &Client, stop: &CancellationToken) -> Result<()> {
        let Some(previewed) = &self.previewed else { return Ok(()) };
        let rehearsal = Self { skip_invalid: true, note: |_| {}, ..self.clone() };
        let report = rehearsal.send_up_to(&previewed.ends, client, None, stop).await;
        if report.preview() == *previewed {
            return Ok(());
        }
        let changed = "nothing was sent, since these are no longer the letters that were previewed";
        Err(report.failure.unwrap_or_else(|| Error::new(ErrorCode::ChangeRefused, changed)))
    }

    async fn send_up_to(
        &self,
        ends: &BTreeMap<i32, i64>,
        client: &Client,
        mut membership: Option<&mut Membership>,
        stop: &CancellationToken,
    ) -> Report {
        let mut report = Report::default();
        let passes = async {
            let mut destinations = Destinations::new(client.clone());
            for (partition, progress) in self.progress(client).await? {
                let Some(end) = ends.get(&partition) else { continue };
                let pass = Pass {
                    client,
                    settings: self,
                    stop,
                    topic: &self.topic,
                    source: TopicPartition::new(self.topic(), partition),
                    progress,
                    destinations: &mut destinations,
                    membership: membership.as_deref_mut(),
                    report: &mut report,
                };
                pass.run(*end).await?;
            }
            Ok(())
        };
        let outcome: Result<()> = passes.await;
        Report { failure: outcome.err(), ..report }
    }

    /// Where each partition stands, which is no earlier than its first stored record.
    async fn progress(&self, client: &Client) -> Result<BTreeMap<i32, Progress>> {
        let mut partitions = BTreeMap::<i32, Progress>::new();
        for committed in client.committed_offsets(&self.group).await? {
            if committed.topic == self.topic() {
                let progress = Progress::decode(committed.offset, &committed.metadata);
                let progress =
                    progress.map_err(|error| error.context(format_args!("group '{}'", self.group)))?;
                partitions.insert(committed.partition, progress);
            }
        }
        for (partition, start) in self.offsets(client, OffsetSpec::Earliest).await? {
            partitions.entry(partition).or_default().advance_to(start);
        }
        Ok(partitions)
    }

    async fn offsets(&self, client: &Client, spec: OffsetSpec) -> Result<BTreeMap<i32, i64>> {
        let found = client.list_offsets(self.topic(), &[], spec).await?;
        Ok(found.iter().filter_map(|found| Some((found.partition, found.offset?))).collect())
    }
}

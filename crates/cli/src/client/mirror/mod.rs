//! `anabranch mirror`.

mod status;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anabranch_client::{Client, MirrorSettings, MirrorSource, MirrorState, Promotion};
use serde_json::{Value, json};

use super::connection::Common;
use super::credentials::Credentials;
use super::failure::{Result, fail};
use super::output::{Table, counted, joined, note, printable};
use super::pattern::Pattern;
use super::properties::Properties;
use super::waiting::Progress;

/// A call may wait for each of the source's brokers in turn.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);
/// How many of the things that a promotion waits for are named at a time.
const MAX_NAMED: usize = 5;

#[derive(Debug, clap::Args)]
pub(crate) struct Mirror {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    common: Common,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// Start to copy topics and groups' offsets from Kafka, or from another Anabranch
    #[command(mut_arg("topics", |topics| topics.required(true)))]
    Create(Definition),
    /// List the mirrors
    List,
    /// Show how far a mirror has got, and what is wrong
    Status {
        name: String,
        /// Show each partition
        #[arg(long)]
        partitions: bool,
        /// First wait until the copy has all that the source has now, with a progress bar
        #[arg(long)]
        wait: bool,
    },
    /// Change a mirror's address, login, patterns or rate
    Alter(Definition),
    /// Stop copying for now
    Pause { name: String },
    /// End a pause, and try the stopped topics again
    Resume { name: String },
    /// Wait until the source is quiet and copied, and then take writes here
    Promote(Promote),
    /// Write what a group has committed here to the source, so that it can go on there
    Return {
        name: String,
        /// The group, which must have no members on either side
        #[arg(long, value_name = "NAME")]
        group: String,
    },
    /// Forget a mirror. Its promoted topics stay
    Delete {
        name: String,
        /// Delete its topics that are not promoted, with their records
        #[arg(long)]
        delete_topics: bool,
    },
}

#[derive(Debug, clap::Args)]
struct Definition {
    /// What the mirror is called here
    name: String,
    /// The source's brokers, as this cluster's brokers reach them [default: those of --source-config]
    #[arg(long, value_name = "HOST:PORT,...")]
    from: Option<String>,
    /// A Kafka client's properties file, with the TLS and SASL settings for the source
    #[arg(long, value_name = "FILE")]
    source_config: Option<PathBuf>,
    /// The topics to copy, those that are created later too
    #[arg(long, value_name = "REGEX")]
    topics: Option<String>,
    /// Those of them to leave out; a topic that is already copied stays
    #[arg(long, value_name = "REGEX")]
    exclude_topics: Option<String>,
    /// The groups whose offsets follow the source; '' for none [default: .*]
    #[arg(long, value_name = "REGEX")]
    groups: Option<String>,
    /// Copy the ACLs on those topics and groups, and on transactional ids
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    acls: Option<bool>,
    /// Copy at most this many bytes a second; 0 for no limit
    #[arg(long, value_name = "BYTES")]
    throttle: Option<u64>,
    /// How many replicas the topics get here [default: the cluster's]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(i32).range(1..))]
    replication_factor: Option<i32>,
}

#[derive(Debug, clap::Args)]
struct Promote {
    name: String,
    /// Only these topics [default: all, and the mirror takes no new ones]
    #[arg(long, value_name = "REGEX", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    topics: Option<String>,
    /// For a source that is gone: wait for nothing there, abort open transactions, and say what may be lost
    #[arg(long)]
    force: bool,
    /// Do not wait for the groups that still read at the source; they will read some records again here
    #[arg(long)]
    ignore_live_groups: bool,
    /// Give up after this long [default: never]
    #[arg(long, value_name = "SECONDS")]
    timeout: Option<u64>,
}

impl Mirror {
    pub(crate) async fn run(self) -> Result<()> {
        let Self { action, common } = self;
        let output = common.output;
        let connect = || common.connect_for_slow_calls(REQUEST_TIMEOUT);
        let done = |verb: &str, name: &str| {
            output.print(printable(&format!("{verb} the mirror {name}.")) + "\n", json!({ "mirror": name }))
        };
        match action {
            Action::Create(definition) => {
                let Some(source) = definition.source()? else {
                    return fail(
                        "give the source's address with --from, or as bootstrap.servers in --source-config",
                    );
                };
                let mirror =
                    connect().await?.create_mirror(&definition.name, source, definition.settings()?).await?;
                let name = &mirror.name;
                output.print(
                    format!("Created the mirror {name}, with {}.\n", counted(mirror.topics, "topic")),
                    status::mirror_json(&mirror),
                )?;
                note(format_args!("follow it with `{} {name} --wait`", common.command_line("mirror status")));
                Ok(())
            }
            Action::Alter(definition) => {
                let source = definition.source()?;
                let settings = definition.settings()?;
                let mirror = connect().await?.alter_mirror(&definition.name, source, settings).await?;
                output.print(format!("Altered the mirror {}.\n", mirror.name), status::mirror_json(&mirror))
            }
            Action::List => status::list(&connect().await?, output).await,
            Action::Status { name, partitions, wait } => {
                let client = connect().await?;
                if wait {
                    status::wait_until_caught_up(&client, &name).await?;
                }
                status::show(&client, &name, partitions, output).await
            }
            Action::Pause { name } => {
                connect().await?.pause_mirror(&name).await?;
                done("Paused", &name)
            }
            Action::Resume { name } => {
                connect().await?.resume_mirror(&name).await?;
                done("Resumed", &name)
            }
            Action::Delete { name, delete_topics } => {
                connect().await?.delete_mirror(&name, delete_topics).await?;
                done("Deleted", &name)
            }
            Action::Promote(promote) => promote.run(&connect().await?, &common).await,
            Action::Return { name, group } => {
                let returned = connect().await?.return_group(&name, &group).await?;
                let offsets = returned.offsets;
                let repeated = returned.repeated_records;
                let mut table = Table::new(&["GROUP", "TOPIC", "PARTITION", "NEW-OFFSET"]).narrow();
                offsets.iter().for_each(|one| table.row(&[&group, &one.topic, &one.partition, &one.offset]));
                let json = offsets.iter().map(
                    |one| json!({ "topic": one.topic, "partition": one.partition, "offset": one.offset }),
                );
                output.print(table.render(), json!({ "group": group, "offsets": Value::from_iter(json), "repeated_records": repeated }))?;
                if repeated > 0 {
                    note(format_args!(
                        "the source has no lanes, so the group goes on from its slowest, and reads about {} again",
                        counted(repeated, "record")
                    ));
                }
                note("the source has these offsets; give the group's consumers its address");
                Ok(())
            }
        }
    }
}

impl Definition {
    /// Absent if neither flag says anything of it.
    fn source(&self) -> Result<Option<MirrorSource>> {
        if self.from.is_none() && self.source_config.is_none() {
            return Ok(None);
        }
        let mut properties = Properties::load(self.source_config.as_deref(), &[])?;
        let named = properties.bootstrap_servers()?;
        let Some(servers) = self.from.clone().or(named) else {
            return fail("--source-config has no bootstrap.servers; give --from too");
        };
        let source = Credentials::apply_to_source(&mut properties, MirrorSource::new(servers))?;
        properties.pass_over_rest();
        Ok(Some(source))
    }

    fn settings(&self) -> Result<MirrorSettings> {
        let mut settings = MirrorSettings::new();
        if let Some(topics) = &self.topics {
            settings = settings.topics(Pattern::new(topics)?.expression());
        }
        if let Some(excluded) = &self.exclude_topics {
            settings = settings.exclude_topics(Pattern::new(excluded)?.expression());
        }
        if let Some(groups) = &self.groups {
            settings = settings.groups(Pattern::alternatives(groups));
        }
        settings = self.acls.into_iter().fold(settings, MirrorSettings::acls);
        settings = self.throttle.into_iter().fold(settings, MirrorSettings::max_bytes_per_second);
        Ok(self.replication_factor.into_iter().fold(settings, MirrorSettings::replication_factor))
    }
}

impl Promote {
    async fn run(self, client: &Client, common: &Common) -> Result<()> {
        let mut promotion =
            Promotion::of(&self.name).force(self.force).ignore_live_groups(self.ignore_live_groups);
        if let Some(topics) = &self.topics {
            let pattern = Pattern::new(topics)?;
            if pattern.expression().is_empty() {
                return fail("--topics names no topic");
            }
            promotion = promotion.topics(pattern.expression());
        }
        let started = Instant::now();
        let mut progress = Progress::default();
        let step = loop {
            let step = client.promote_mirror(promotion.clone()).await?;
            if step.waits_for.is_empty() {
                break step;
            }
            let mut awaited = joined(step.waits_for.iter().take(MAX_NAMED), "; ");
            if step.waits_for.len() > MAX_NAMED {
                awaited += &format!("; and {} more", step.waits_for.len() - MAX_NAMED);
            }
            if let Some(seconds) = self.timeout.filter(|seconds| started.elapsed().as_secs() >= *seconds) {
                let topics = client.mirror_status(&self.name).await?.topics;
                let has_begun = topics.iter().any(|topic| topic.state() == MirrorState::Promoting);
                let outlook = if has_begun {
                    "; copying has ended, and the promotion will finish by itself"
                } else {
                    ""
                };
                return fail(format!(
                    "after {seconds} seconds the promotion still waits for {awaited}{outlook}"
                ));
            }
            progress.show_and_pause(format!("waiting for {awaited}")).await;
        };
        drop(progress);

        let mut text =
            format!("Promoted {}: {}.\n", counted(step.topics.len(), "topic"), joined(&step.topics, ", "));
        if self.force {
            text += "\nWhat the source had beyond END-OFFSET is not here, and nor is what it took after LAST-HEARD.\n";
            if step.partitions.iter().any(|partition| partition.aborted_from_offset.is_some()) {
                text += "Transactions from ABORTED-FROM on were aborted here, and the source may have committed them.\n";
            }
            text += &status::partition_table(&step.partitions, false).render();
        }
        let partitions = Value::from_iter(step.partitions.iter().map(status::partition_json));
        common
            .output
            .print(text, json!({ "mirror": self.name, "topics": step.topics, "partitions": partitions }))
    }
}

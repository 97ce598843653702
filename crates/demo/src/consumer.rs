//! A member of a group that handles one record at a time, slowly.

use std::time::Duration;

use anabranch_client::{Client, ConfigChange, ConfigScope, GroupState, Result};
use anabranch_consumer::{Consumer, Handle, RebalanceHooks, Record, StartFrom, TopicPartition};
use tokio::time::sleep;

use crate::{host_name, log};

const IDLE_CHECK_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug, clap::Args)]
pub(crate) struct Settings {
    /// Milliseconds that each record takes
    #[arg(
        long,
        env = "MESSAGE_PROCESSING_TIME",
        value_name = "MESSAGE_PROCESSING_TIME",
        default_value_t = 2000
    )]
    #[arg(value_parser = clap::value_parser!(u64).range(..=240_000))]
    message_processing_time: u64,

    /// Set the group's config lanes=auto, so that more consumers than partitions have work
    #[arg(long, env = "LANES", value_name = "LANES", default_value_t = true, action = clap::ArgAction::Set)]
    lanes: bool,

    /// The group to join
    #[arg(long, env = "GROUP", value_name = "GROUP", default_value = "demo")]
    group: String,
}

pub(crate) async fn run(client: &Client, topic: &str, settings: Settings, stop: impl Future) -> Result<()> {
    let Settings { message_processing_time, lanes, group } = settings;
    let join = async {
        // An operator would do this once, with `anabranch configs`.
        let change = ConfigChange::new(ConfigScope::Group(group.clone()));
        client.alter_configs(change.set("lanes", if lanes { "auto" } else { "off" })).await?;
        let builder = Consumer::builder(client).group(&group).start_from(StartFrom::Earliest);
        builder.hooks(Announce).subscribe([topic]).await
    };
    let mut stop = std::pin::pin!(stop);
    let mut consumer = tokio::select! {
        joined = join => joined?,
        _ = &mut stop => return Ok(()),
    };
    log(format_args!("joined the group {group}, to read {topic}"));
    if !lanes {
        tokio::spawn(explain_idleness(client.clone(), consumer.handle(), group.clone()));
        tokio::spawn(give_up_lanes(client.clone(), group));
    }

    loop {
        // Asking for the next record finishes the last one, and only finished records are committed.
        let record = tokio::select! {
            record = consumer.recv() => record?,
            _ = &mut stop => None,
        };
        let Some(record) = record else { return consumer.close().await };
        tokio::select! {
            () = handle(&record, Duration::from_millis(message_processing_time)) => {}
            // Unlike `close`, this leaves the record in hand to the partition's next owner.
            _ = &mut stop => return consumer.abandon().await,
        }
    }
}

async fn handle(record: &Record, processing_time: Duration) {
    // Stands for a call to a database or another service.
    sleep(processing_time).await;
    let text =
        |bytes: Option<&[u8]>| bytes.map_or("none".to_owned(), |bytes| bytes.escape_ascii().to_string());
    let value = text(record.value());
    let key = text(record.key());
    log(format_args!(
        "handled {value} with key {key} from {} at offset {}",
        record.topic_partition(),
        record.offset()
    ));
}

/// Logs each change of this member's partitions.
struct Announce;

impl RebalanceHooks for Announce {
    async fn assigned(&mut self, _: &Handle, partitions: &[TopicPartition]) {
        log(format_args!("was assigned partitions {:?}", numbers(partitions)));
    }

    async fn revoked(&mut self, _: &Handle, partitions: &[TopicPartition]) {
        log(format_args!("hands over partitions {:?}", numbers(partitions)));
    }

    async fn lost(&mut self, _: &Handle, partitions: &[TopicPartition]) {
        log(format_args!("lost partitions {:?}", numbers(partitions)));
    }
}

fn numbers(partitions: &[TopicPartition]) -> Vec<i32> {
    partitions.iter().map(TopicPartition::partition).collect()
}

/// Says why, each time that this member is left with nothing to read.
async fn explain_idleness(client: Client, consumer: Handle, group: String) {
    let mut explained = false;
    loop {
        sleep(IDLE_CHECK_INTERVAL).await;
        if !consumer.assignment().is_empty() {
            explained = false;
        } else if !explained
            && let Ok(group) = client.describe_group(&group).await
            && group.state() == GroupState::Stable
            && group.members.len() > group.partitions.len()
            // A partition may have come to this member since it last looked.
            && group.members.iter().any(|one| one.client_id == host_name() && one.assignment.is_empty())
        {
            let members = group.members.len();
            let partitions = group.partitions.len();
            log(format_args!(
                "is idle: {members} members share {partitions} partitions, and a partition has one reader; with LANES=true there is work for all"
            ));
            explained = true;
        }
    }
}

/// A group that is behind keeps the lanes of an earlier run, since leaving them repeats records. The demo accepts that.
async fn give_up_lanes(client: Client, group: String) {
    while !client.describe_group(&group).await.is_ok_and(|group| group.lanes.is_empty()) {
        if let Err(error) = client.narrow_group(&group, false).await {
            log(format_args!("cannot give up the group's lanes yet: {error}"));
        }
        sleep(IDLE_CHECK_INTERVAL).await;
    }
}

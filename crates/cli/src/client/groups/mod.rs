//! `anabranch groups`, after `kafka-consumer-groups.sh`.

mod advice;
mod controls;
mod describe;
mod offsets_file;
mod queue;
mod reset;

use anabranch_client::{Client, GroupState, GroupSummary, GroupType, Selection};
use clap::ArgGroup;
use serde_json::{Value, json};

use self::describe::View;
use super::connection::Common;
use super::failure::{Failures, Result, fail};
use super::output::{Table, joined, printable};

#[derive(Debug, clap::Args)]
#[command(group(ArgGroup::new("action").required(true)), group(ArgGroup::new("which").conflicts_with("list")))]
#[command(group(ArgGroup::new("scope").conflicts_with_all(["list", "describe", "delete", "pause", "resume", "narrow"])))]
#[command(group(ArgGroup::new("control").conflicts_with_all(["offsets", "members", "state", "types", "verbose", "target", "export"])))]
#[command(mut_arg("request_timeout_ms", |flag| flag.visible_alias("timeout")))]
pub(crate) struct Groups {
    /// List groups by name
    #[arg(long, group = "action")]
    list: bool,
    /// Show a group's offsets and lag, its members or its state
    #[arg(long, group = "action", requires = "which")]
    describe: bool,
    /// Delete groups that have no members, with their offsets
    #[arg(long, group = "action", requires = "which")]
    delete: bool,
    /// Forget one group's offsets for topics that no member reads
    #[arg(long, group = "action", requires_all = ["group", "topic"], conflicts_with_all = ["all_groups", "all_topics"])]
    delete_offsets: bool,
    /// Move a group's offsets; its members, if it has any, go on from there
    #[arg(long, group = "action", requires_all = ["which", "target"])]
    reset_offsets: bool,
    /// Step over the record that a partition or a lane is stuck on, and show it
    #[arg(long, groups = ["action", "control"], requires_all = ["group", "topic"], conflicts_with_all = ["all_groups", "all_topics"])]
    skip: bool,
    /// Take away a group's partitions, with its members still connected
    #[arg(long, groups = ["action", "control"], requires = "which", conflicts_with_all = ["dry_run", "execute"])]
    pause: bool,
    /// Give a paused group its partitions again
    #[arg(long, groups = ["action", "control"], requires = "which", conflicts_with_all = ["dry_run", "execute"])]
    resume: bool,
    /// Give up lanes now, although some records are read again; needs --execute
    #[arg(long, groups = ["action", "control"], requires = "which")]
    narrow: bool,

    /// The group; may repeat
    #[arg(long, group = "which")]
    group: Vec<String>,
    /// Every group; share groups only with --describe
    #[arg(long, group = "which")]
    all_groups: bool,
    /// The topic whose offsets to reset, skip or delete, or some of its partitions; may repeat
    #[arg(long, group = "scope", value_name = "TOPIC[:0,1]", value_parser = topic_partitions)]
    topic: Vec<TopicPartitions>,
    /// Reset every topic that the group has offsets in or subscribes to
    #[arg(long, group = "scope")]
    all_topics: bool,
    /// With --skip, copy the record to this topic first
    #[arg(long, value_name = "TOPIC", conflicts_with_all = ["list", "describe", "delete", "delete_offsets", "reset_offsets", "pause", "resume", "narrow"])]
    dead_letter_topic: Option<String>,

    /// Describe offsets and lag, which is the default
    #[arg(long, conflicts_with_all = ["list", "delete", "delete_offsets", "reset_offsets", "members", "state"])]
    offsets: bool,
    /// Describe offsets and lag, with a row for each lane
    #[arg(long, conflicts_with_all = ["list", "delete", "delete_offsets", "reset_offsets", "control", "members", "state"])]
    lanes: bool,
    /// Describe the members
    #[arg(long, conflicts_with_all = ["list", "delete", "delete_offsets", "reset_offsets", "state"])]
    members: bool,
    /// Describe the state; with --list, show states, or only the groups in these, such as Empty,Stable
    #[arg(long, num_args = 0..=1, value_delimiter = ',', value_parser = state)]
    #[arg(conflicts_with_all = ["delete", "delete_offsets", "reset_offsets"])]
    state: Option<Vec<&'static str>>,
    /// With --list, show types, or only the groups of these: Consumer, Classic, Share
    #[arg(long = "type", value_name = "TYPE", num_args = 0..=1, value_delimiter = ',', value_parser = group_type)]
    #[arg(conflicts_with_all = ["describe", "delete", "delete_offsets", "reset_offsets"])]
    types: Option<Vec<&'static str>>,
    /// Describe with more columns
    #[arg(long, conflicts_with_all = ["list", "delete", "delete_offsets", "reset_offsets"])]
    verbose: bool,

    #[command(flatten)]
    reset: reset::Reset,
    #[command(flatten)]
    common: Common,
}

impl Groups {
    pub(super) async fn run(self) -> Result<()> {
        if self.reset_offsets {
            return self.reset.run(&self).await;
        }
        let view = match &self.state {
            Some(states) if self.describe && !states.is_empty() => {
                return fail("--state takes a value only with --list");
            }
            Some(_) => View::State,
            None if self.members => View::Members,
            None if self.lanes => View::Lanes,
            None => View::Offsets,
        };
        let client = self.common.connect_admin().await?;
        if self.list {
            self.list(&client).await
        } else if self.describe {
            describe::run(&client, &self.names(&client).await?, view, self.verbose, &self.common).await
        } else if self.pause || self.resume {
            self.set_paused(&client).await
        } else if self.narrow {
            self.narrow(&client).await
        } else if self.skip {
            self.skip(&client).await
        } else if self.delete {
            self.delete(&client).await
        } else {
            self.delete_offsets(&client).await
        }
    }

    /// The groups chosen, in order and once each.
    async fn names(&self, client: &Client) -> Result<Vec<String>> {
        let mut names = self.group.clone();
        if self.all_groups {
            // Kafka's tool leaves share groups alone, so a command that was written for it must change none.
            let groups = reading_groups(client).await?.into_iter();
            let chosen = groups.filter(|summary| self.describe || summary.r#type() != GroupType::Share);
            names.extend(chosen.map(|summary| summary.group));
        }
        names.sort_unstable();
        names.dedup();
        Ok(names)
    }

    fn selections(&self) -> Vec<Selection> {
        let mut selections = Vec::new();
        for TopicPartitions { topic, partitions } in &self.topic {
            if partitions.is_empty() {
                selections.push(Selection::topic(topic));
            }
            selections.extend(partitions.iter().map(|partition| Selection::partition(topic, *partition)));
        }
        selections
    }

    async fn list(&self, client: &Client) -> Result<()> {
        let mut groups = reading_groups(client).await?;
        let passes = |filter: &Option<Vec<&str>>, name| {
            filter.as_ref().is_none_or(|names| names.is_empty() || names.contains(&name))
        };
        groups.retain(|summary| {
            passes(&self.state, state_name(summary.state()))
                && passes(&self.types, type_name(summary.r#type()))
        });
        let text = if self.state.is_some() || self.types.is_some() {
            let mut table = Table::new(&["GROUP", "TYPE", "STATE"])
                .only_if(self.types.is_some(), &["TYPE"])
                .only_if(self.state.is_some(), &["STATE"]);
            for summary in &groups {
                table.row(&[&summary.group, &type_name(summary.r#type()), &state_name(summary.state())]);
            }
            table.render()
        } else {
            joined(groups.iter().map(|summary| printable(&summary.group) + "\n"), "")
        };
        let json = groups.iter().map(|summary| {
            json!({
                "group": summary.group,
                "type": type_name(summary.r#type()),
                "state": state_name(summary.state()),
                "member_count": summary.members,
            })
        });
        self.common.output.print(text, json.collect::<Value>())
    }

    async fn delete(&self, client: &Client) -> Result<()> {
        let mut deleted = Vec::new();
        let mut failures = Failures::default();
        for name in self.names(client).await? {
            match client.delete_group(&name).await {
                Ok(()) => deleted.push(name),
                Err(error) => failures.add(error),
            }
        }
        let text = match joined(deleted.iter().map(|name| format!("'{}'", printable(name))), ", ") {
            names if names.is_empty() => names,
            names => format!("Deletion of requested consumer groups ({names}) was successful.\n"),
        };
        let printed = self.common.output.print(text, json!({ "deleted": deleted }));
        failures.finish().and(printed)
    }

    async fn delete_offsets(&self, client: &Client) -> Result<()> {
        let [group] = self.group.as_slice() else { return fail("--delete-offsets takes one --group") };
        let mut table = Table::new(&["TOPIC", "PARTITION", "STATUS"]);
        let mut json = Vec::new();
        for deleted in client.delete_offsets(group, self.selections()).await? {
            for partition in &deleted.partitions {
                table.row(&[&deleted.topic, partition, &"Successful"]);
                json.push(json!({ "group": group, "topic": deleted.topic, "partition": partition }));
            }
        }
        let text = format!(
            "Request succeeded for deleting offsets from group {}.\n\n{}",
            printable(group),
            table.render()
        );
        self.common.output.print(text, json)
    }
}

/// As Kafka's tool does, this leaves out groups that are not for reading topics, such as Connect's.
async fn reading_groups(client: &Client) -> Result<Vec<GroupSummary>> {
    let mut groups = client.list_groups().await?;
    groups.retain(|summary| matches!(summary.protocol_type.as_str(), "consumer" | "share" | ""));
    Ok(groups)
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct TopicPartitions {
    topic: String,
    /// Empty for all.
    partitions: Vec<i32>,
}

fn topic_partitions(text: &str) -> Result<TopicPartitions, &'static str> {
    let number = |text: &str| text.trim().parse().ok().filter(|partition| *partition >= 0);
    let (topic, partitions) = match text.split_once(':') {
        Some((topic, list)) => (topic, list.split(',').map(number).collect()),
        None => (text, Some(Vec::new())),
    };
    // To the server an empty name means every topic, which an unset shell variable must not ask for.
    let partitions = partitions.filter(|_| !topic.is_empty()).ok_or("expected TOPIC or TOPIC:0,1,2")?;
    Ok(TopicPartitions { topic: topic.to_owned(), partitions })
}

fn state_name(state: GroupState) -> &'static str {
    match state {
        GroupState::Empty => "Empty",
        GroupState::Reconciling => "Reconciling",
        GroupState::Stable => "Stable",
        GroupState::PreparingRebalance => "PreparingRebalance",
        GroupState::CompletingRebalance => "CompletingRebalance",
        _ => "Unknown",
    }
}

fn type_name(kind: GroupType) -> &'static str {
    match kind {
        GroupType::Consumer => "Consumer",
        GroupType::Classic => "Classic",
        GroupType::Share => "Share",
        _ => "Unknown",
    }
}

/// No group of ours is ever in the last two, but Kafka's tool takes them.
fn state(text: &str) -> Result<&'static str, String> {
    one_of(
        &["Empty", "Stable", "Reconciling", "PreparingRebalance", "CompletingRebalance", "Assigning", "Dead"],
        text,
    )
}

fn group_type(text: &str) -> Result<&'static str, String> {
    one_of(&["Consumer", "Classic", "Share"], text)
}

fn one_of(names: &[&'static str], text: &str) -> Result<&'static str, String> {
    let found = names.iter().find(|name| name.eq_ignore_ascii_case(text.trim()));
    found.copied().ok_or_else(|| format!("expected one of {}", names.join(", ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_topic_may_name_partitions() {
        assert_eq!(
            topic_partitions("t:0, 2"),
            Ok(TopicPartitions { topic: "t".into(), partitions: vec![0, 2] })
        );
        assert!(topic_partitions("t").unwrap().partitions.is_empty());
        assert!(["", ":1", "t:", "t:-1", "t:x"].iter().all(|text| topic_partitions(text).is_err()));
    }
}

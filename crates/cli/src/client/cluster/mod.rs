//! `anabranch cluster`, which shows a cluster and operates it.

mod automatic;
mod backup;
mod changes;
mod status;
mod waiting;

use std::path::PathBuf;
use std::time::Duration;

use anabranch_client::{Client, PartitionScope};
use serde_json::json;

use self::changes::Changes;
use super::connection::Common;
use super::failure::Result;
use super::output::{Format, joined, note};

#[derive(Debug, clap::Args)]
pub(crate) struct Cluster {
    #[command(subcommand)]
    action: Option<Action>,
    #[command(flatten)]
    common: Common,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// Show the nodes, their health, and moves in progress. This is the default
    Status,
    /// Wait until the cluster is healthy, so that one node may be stopped
    Wait {
        /// Fail if it is not healthy by then
        #[arg(long, value_name = "MS", default_value_t = 600_000)]
        timeout_ms: u64,
    },
    /// Move every replica off a broker, and give it no new ones
    Drain {
        /// The broker's id
        broker: i32,
        /// Let it have replicas again, and cancel the moves that are not done
        #[arg(long)]
        undo: bool,
        #[command(flatten)]
        wait: Wait,
    },
    /// Forget a broker that has stopped, after moving any replicas that it has to others
    Remove {
        /// The broker's id
        broker: i32,
    },
    /// Give one partition other replicas, or more or fewer
    Move {
        /// The partition's topic
        #[arg(long)]
        topic: String,
        /// The partition
        #[arg(long, value_name = "N")]
        partition: i32,
        /// Its brokers, with the preferred leader first
        #[arg(long, value_name = "ID,...", value_delimiter = ',', required = true)]
        replicas: Vec<i32>,
        #[command(flatten)]
        wait: Wait,
    },
    /// Send moving partitions back to the replicas that they had
    Cancel(Scope),
    /// Even out replicas and preferred leaders, as after adding a broker
    Balance {
        /// Show what would move, and move nothing
        #[arg(long)]
        dry_run: bool,
        #[command(flatten)]
        wait: Wait,
    },
    /// Have preferred replicas lead now, or order an unclean election
    Elect {
        #[command(flatten)]
        scope: Scope,
        /// Give partitions that have no leader a replica that may lack records. Those are lost for good
        #[arg(long)]
        unclean: bool,
    },
    /// Give up on the disk of a broker that has stopped. Records that only it had are lost for good
    AcceptDiskLoss {
        /// The broker's id
        broker: i32,
        /// Show the partitions that may lose records, and change nothing
        #[arg(long)]
        dry_run: bool,
    },
    /// Take a metadata node that lost its disk, and runs with an empty one, back into the quorum
    ReplaceMetadata {
        /// The metadata node's id
        node: i32,
    },
    /// Grow the metadata quorum to 3 or 5 nodes. First give every node of it the new --peers
    AddMetadata {
        /// The new nodes, which run with empty data directories
        #[arg(value_name = "ID", value_delimiter = ',', required = true)]
        nodes: Vec<i32>,
    },
    /// Shrink the metadata quorum to 3 nodes or 1
    RemoveMetadata {
        /// The nodes that leave, whether they run or not
        #[arg(value_name = "ID", value_delimiter = ',', required = true)]
        nodes: Vec<i32>,
    },
    /// Save the metadata to a file. It holds no records
    Backup {
        /// It is replaced only by a whole backup
        file: PathBuf,
    },
    /// Wait until all that has been acknowledged is in the cluster's bucket
    Flush {
        /// Fail if it is not there by then
        #[arg(long, value_name = "MS", default_value_t = 3_600_000)]
        timeout_ms: u64,
    },
    /// Put a backup, from a bucket or a file, in the empty data directory of a metadata node that is not running
    Restore(backup::Restore),
    /// End a restore, once every broker has started
    FinishRestore {
        /// Show which metadata is restored and the partitions for which no broker has a record, and change nothing
        #[arg(long)]
        dry_run: bool,
    },
    /// Say whether brokers need --auth. They do by themselves once every live broker has it
    Authentication {
        /// With `off`, brokers may start without --auth, and anybody may then do anything through them
        #[arg(value_parser = ["on", "off"])]
        state: String,
    },
    /// Let nodes write the formats of a later version. There is no way back
    RaiseVersion {
        /// Every node must be able to run at it
        #[arg(value_name = "VERSION")]
        to: u32,
    },
}

#[derive(Clone, Copy, Debug, clap::Args)]
struct Wait {
    /// Return once the moves have started. They go on either way
    #[arg(long)]
    no_wait: bool,
}

#[derive(Debug, clap::Args)]
struct Scope {
    /// Only this topic
    #[arg(long, required_unless_present = "all")]
    topic: Option<String>,
    /// Only this partition of it
    #[arg(long, value_name = "N", requires = "topic", conflicts_with = "all")]
    partition: Option<i32>,
    /// Every topic
    #[arg(long, conflicts_with = "topic")]
    all: bool,
}

impl From<Scope> for PartitionScope {
    fn from(scope: Scope) -> Self {
        match (scope.topic, scope.partition) {
            (Some(topic), Some(index)) => Self::Partition(topic, index),
            (Some(topic), None) => Self::Topic(topic),
            (None, _) => Self::All,
        }
    }
}

impl Cluster {
    pub(super) async fn run(self) -> Result<()> {
        let action = self.action.unwrap_or(Action::Status);
        let output = self.common.output;
        let connect = || self.common.connect_admin();
        match action {
            Action::Status => status::show(&connect().await?, output).await,
            Action::Wait { timeout_ms } => {
                waiting::until_healthy(&self.common, Duration::from_millis(timeout_ms)).await?;
                output.print("The cluster is healthy.\n", json!({ "healthy": true }))
            }
            Action::Drain { broker, undo: true, .. } => {
                let changes = Changes(connect().await?.undrain_broker(broker).await?);
                changes.print(output, &format!("Broker {broker} takes replicas again. Moves cancelled"))
            }
            Action::Drain { broker, wait, .. } => drain(&connect().await?, broker, wait, output).await,
            Action::Remove { broker } => remove(&connect().await?, broker, output).await,
            Action::Move { topic, partition, replicas, wait } => {
                let client = connect().await?;
                client.move_replicas(&topic, partition, &replicas).await?;
                if !wait.no_wait {
                    waiting::until_placed(&client, &topic, partition, &replicas).await?;
                }
                let verb = if wait.no_wait { "is moving to" } else { "is on" };
                output.print(
                    format!("{topic}-{partition} {verb} {}.\n", joined(&replicas, ",")),
                    json!({ "topic": topic, "partition": partition, "replicas": replicas, "done": !wait.no_wait }),
                )
            }
            Action::Cancel(scope) => {
                Changes(connect().await?.cancel_moves(scope.into()).await?).print(output, "Moves cancelled")
            }
            Action::Balance { dry_run: true, .. } => {
                Changes(connect().await?.preview_balance().await?).print(output, "Partitions that would move")
            }
            Action::Balance { wait, .. } => {
                let client = connect().await?;
                let changes = Changes(client.balance_replicas().await?);
                if wait.no_wait {
                    return changes.print(output, "Moves started");
                }
                waiting::until_moved(&client, PartitionScope::All).await?;
                changes.print(output, "Partitions moved")
            }
            Action::Elect { scope, unclean } => {
                let client = connect().await?;
                let changes = if unclean {
                    client.elect_unclean_leaders(scope.into()).await?
                } else {
                    client.elect_preferred_leaders(scope.into()).await?
                };
                Changes(changes).print_leaders(output)
            }
            Action::AcceptDiskLoss { broker, dry_run: true } => {
                Changes(connect().await?.preview_disk_loss(broker).await?)
                    .print(output, "Partitions that may lose records")
            }
            Action::AcceptDiskLoss { broker, .. } => {
                let changes = Changes(connect().await?.accept_disk_loss(broker).await?);
                changes.print(
                    output,
                    &format!("Gave up the disk of broker {broker}. Partitions that may have lost records"),
                )
            }
            Action::ReplaceMetadata { node } => {
                connect().await?.replace_metadata_node(node).await?;
                output.print(
                    format!("Metadata node {node} is in the quorum.\n"),
                    json!({ "metadata_node": node }),
                )
            }
            Action::AddMetadata { nodes } => {
                let voters = connect().await?.add_metadata_nodes(&nodes).await?;
                print_quorum(
                    &voters,
                    "Name them all in --metadata, for the next start of each coordinator",
                    output,
                )
            }
            Action::RemoveMetadata { nodes } => {
                let voters = connect().await?.remove_metadata_nodes(&nodes).await?;
                print_quorum(&voters, "Stop the others, and take them out of --peers and --metadata", output)
            }
            Action::Backup { file } => backup::save(&connect().await?, &file, output).await,
            Action::Flush { timeout_ms } => {
                backup::flush(&connect().await?, Duration::from_millis(timeout_ms), output).await
            }
            Action::Restore(restore) => restore.run(output).await,
            Action::FinishRestore { dry_run: true } => {
                Changes(connect().await?.preview_finish_restore().await?)
                    .print(output, "Partitions that would be empty")
            }
            Action::FinishRestore { .. } => Changes(connect().await?.finish_restore().await?)
                .print(output, "The restore is finished. Partitions that are empty"),
            Action::Authentication { state } => {
                let required = state == "on";
                connect().await?.set_authentication_required(required).await?;
                let text = if required {
                    "Brokers without --auth are refused.\n"
                } else {
                    "Brokers may now start without --auth. Restart each without it.\n"
                };
                output.print(text, json!({ "authentication_required": required }))
            }
            Action::RaiseVersion { to } => {
                connect().await?.raise_cluster_version(to).await?;
                output.print(format!("The cluster is at version {to}.\n"), json!({ "cluster_version": to }))
            }
        }
    }
}

fn print_quorum(voters: &[i32], next_step: &str, output: Format) -> Result<()> {
    output.print(
        format!("Nodes of the metadata quorum: {}. {next_step}.\n", joined(voters, ", ")),
        json!({ "voters": voters }),
    )
}

async fn drain(client: &Client, broker: i32, wait: Wait, output: Format) -> Result<()> {
    let changes = Changes(client.drain_broker(broker).await?);
    if wait.no_wait {
        return changes.print(output, &format!("Broker {broker} is draining. Moves started"));
    }
    waiting::until_drained(client, broker).await?;
    changes.print(output, &format!("Broker {broker} is drained. Partitions moved"))
}

async fn remove(client: &Client, broker: i32, output: Format) -> Result<()> {
    let brokers = client.cluster_status().await?.brokers;
    if brokers.iter().any(|one| one.id == broker && !one.live && one.replicas > 0) {
        note(format_args!("broker {broker} still has replicas, which others take first"));
        client.drain_broker(broker).await?;
        waiting::until_drained(client, broker).await?;
    }
    client.remove_broker(broker).await?;
    output.print(format!("Removed broker {broker}.\n"), json!({ "removed": broker }))
}

//! `anabranch transactions`, after `kafka-transactions.sh`.

use anabranch_client::{Client, ProducerState, TransactionDescription, TransactionState};
use clap::ArgGroup;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::connection::Common;
use super::failure::Result;
use super::output::{Format, Table, joined, note, or_dash};

#[derive(Debug, clap::Args)]
pub(crate) struct Transactions {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    common: Common,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// List the transactional ids, each with the state of its latest transaction
    List {
        /// Only those whose transaction has been open for longer than this
        #[arg(long, value_name = "MS")]
        duration_filter: Option<u32>,
    },
    /// Show one id's latest transaction, with the partitions and groups that it has yet to end in
    Describe {
        /// The id
        #[arg(long, value_name = "ID")]
        transactional_id: String,
    },
    /// Show a partition's producers, and where their open transactions begin
    DescribeProducers {
        /// The partition's topic
        #[arg(long)]
        topic: String,
        /// The partition
        #[arg(long, value_name = "N")]
        partition: i32,
    },
    /// Abort an id's open transaction, or in one partition a transaction that no coordinator will end
    #[command(group(ArgGroup::new("which").required(true)))]
    Abort {
        /// The id whose transaction to abort, in all of its partitions
        #[arg(long, value_name = "ID", group = "which")]
        transactional_id: Option<String>,
        /// The topic in which a transaction hangs
        #[arg(long, group = "which", requires_all = ["partition", "start_offset"])]
        topic: Option<String>,
        /// Its partition
        #[arg(long, value_name = "N", conflicts_with = "transactional_id")]
        partition: Option<i32>,
        /// Where it begins, as describe-producers shows
        #[arg(long, value_name = "OFFSET", conflicts_with = "transactional_id")]
        start_offset: Option<i64>,
    },
}

impl Transactions {
    pub(super) async fn run(self) -> Result<()> {
        let client = self.common.connect_admin().await?;
        let output = self.common.output;
        match self.action {
            Action::List { duration_filter } => list(&client, duration_filter, output).await,
            Action::Describe { transactional_id } => {
                describe(&client.describe_transaction(&transactional_id).await?, output)
            }
            Action::DescribeProducers { topic, partition } => {
                producers(&client.list_producers(&topic, partition).await?, output)
            }
            Action::Abort { transactional_id, topic, partition, start_offset } => {
                match topic.zip(partition).zip(start_offset) {
                    Some(((topic, partition), offset)) => {
                        client.abort_hanging_transaction(&topic, partition, offset).await?
                    }
                    None => client.abort_transaction(&transactional_id.unwrap_or_default()).await?,
                }
                note("Aborted the transaction.");
                output.print("", json!({ "aborted": true }))
            }
        }
    }
}

fn state_name(transaction: &TransactionDescription) -> String {
    format!("{:?}", transaction.state())
}

/// When the transaction began and how long ago that was, unless it is complete.
fn open_since(transaction: &TransactionDescription) -> Option<(i64, i64)> {
    let is_complete =
        matches!(transaction.state(), TransactionState::CompleteCommit | TransactionState::CompleteAbort);
    let start_ms = transaction.start_time_ms.filter(|_| !is_complete)?;
    Some((start_ms, (Timestamp::now().as_millisecond() - start_ms).max(0)))
}

fn to_json(transaction: &TransactionDescription) -> Value {
    let producer = transaction.producer.clone().unwrap_or_default();
    let open = open_since(transaction);
    json!({
        "transactional_id": producer.transactional_id,
        "coordinator": transaction.coordinator_id,
        "producer_id": producer.producer_id,
        "producer_epoch": producer.producer_epoch,
        "state": state_name(transaction),
        "timeout_ms": transaction.timeout_ms,
        "start_time_ms": open.map(|(start_ms, _)| start_ms),
        "duration_ms": open.map(|(_, age_ms)| age_ms),
    })
}

async fn list(client: &Client, older_than_ms: Option<u32>, output: Format) -> Result<()> {
    let mut transactions = client.list_transactions().await?;
    transactions.retain(|one| {
        older_than_ms.is_none_or(|ms| open_since(one).is_some_and(|(_, age_ms)| age_ms > ms.into()))
    });
    let mut table =
        Table::new(&["TransactionalId", "Coordinator", "ProducerId", "TransactionState"]).narrow();
    for one in &transactions {
        let producer = one.producer.clone().unwrap_or_default();
        table.row(&[
            &producer.transactional_id,
            &one.coordinator_id,
            &producer.producer_id,
            &state_name(one),
        ]);
    }
    output.print(table.render(), transactions.iter().map(to_json).collect::<Vec<_>>())
}

fn describe(transaction: &TransactionDescription, output: Format) -> Result<()> {
    let producer = transaction.producer.clone().unwrap_or_default();
    let open = open_since(transaction);
    let partitions = transaction
        .partitions
        .iter()
        .flat_map(|of| of.partitions.iter().map(move |index| (&of.topic, index)));
    let mut table = Table::new(&[
        "CoordinatorId",
        "TransactionalId",
        "ProducerId",
        "ProducerEpoch",
        "TransactionState",
        "TransactionTimeoutMs",
        "CurrentTransactionStartTimeMs",
        "TransactionDurationMs",
        "TopicPartitions",
        "Groups",
    ])
    .narrow();
    table.row(&[
        &transaction.coordinator_id,
        &producer.transactional_id,
        &producer.producer_id,
        &producer.producer_epoch,
        &state_name(transaction),
        &transaction.timeout_ms,
        &or_dash(open.map(|(start_ms, _)| start_ms)),
        &or_dash(open.map(|(_, age_ms)| age_ms)),
        &or_dash(Some(joined(partitions.clone().map(|(topic, index)| format!("{topic}-{index}")), ","))),
        &or_dash(Some(joined(&transaction.groups, ","))),
    ]);
    let mut json = to_json(transaction);
    json["partitions"] =
        partitions.map(|(topic, index)| json!({ "topic": topic, "partition": index })).collect();
    json["groups"] = json!(transaction.groups);
    output.print(table.render(), json)
}

fn producers(producers: &[ProducerState], output: Format) -> Result<()> {
    let mut table = Table::new(&[
        "ProducerId",
        "ProducerEpoch",
        "LatestCoordinatorEpoch",
        "LastSequence",
        "LastTimestamp",
        "CurrentTransactionStartOffset",
    ])
    .narrow();
    let rows = producers.iter().map(|one| {
        table.row(&[
            &one.producer_id,
            &one.producer_epoch,
            &or_dash(one.coordinator_epoch),
            &or_dash(one.last_sequence),
            &or_dash(one.last_write_ms),
            &or_dash(one.transaction_start_offset),
        ]);
        json!({
            "producer_id": one.producer_id,
            "producer_epoch": one.producer_epoch,
            "coordinator_epoch": one.coordinator_epoch,
            "last_sequence": one.last_sequence,
            "last_write_ms": one.last_write_ms,
            "transaction_start_offset": one.transaction_start_offset,
        })
    });
    let rows: Vec<_> = rows.collect();
    output.print(table.render(), rows)
}

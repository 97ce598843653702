//! Steps a group over the record that it is stuck on.

use anabranch_client::{
    Client, Error, ErrorCode, GroupDescription, OffsetReset, PartitionLag, ResetTarget, Result, Selection,
};
use anabranch_consumer::{Consumer, DeadLetter, Isolation, Record, Seek, TopicPartition};

use crate::lanes::unfolded;

/// The next record that a group has to finish in a partition or a lane.
#[derive(Debug)]
pub struct Obstacle {
    group: String,
    /// As the group's members know it.
    pub assigned: TopicPartition,
    pub record: Record,
}

impl Obstacle {
    /// A partition that is read in lanes stands for the one that is stuck.
    pub async fn find(client: &Client, group: &str, chosen: &TopicPartition) -> Result<Self> {
        let description = client.describe_group(group).await?;
        let refuse =
            |why: &str| Error::new(ErrorCode::InvalidRequest, format!("group '{group}' {why} {chosen}"));
        let row = row_of(&description, chosen).map_err(refuse)?;
        if let Some(error) = &row.error {
            return Err(Error::new(error.code(), error.message.clone()));
        }
        let offset = row.committed_offset.ok_or_else(|| {
            refuse(
                "must be moved with a reset, since nothing says which record it is at: it has no commit for",
            )
        })?;
        let stored = TopicPartition::new(chosen.topic(), row.stored_partition.unwrap_or(row.partition));
        let builder = Consumer::builder(client).isolation(Isolation::ReadCommitted).stop_at_end(true);
        let mut consumer = builder.assign_at([(stored, Seek::Offset(offset))]).await?;
        let record = consumer.recv().await?;
        consumer.close().await?;
        // A lane's offset is shown at its next record. Any other record of the partition belongs to another lane.
        let is_own = |record: &Record| row.stored_partition.is_none() || record.offset() == offset;
        let record = record.filter(|record| row.lag_records != Some(0) && is_own(record));
        Ok(Self {
            group: group.to_owned(),
            assigned: TopicPartition::new(chosen.topic(), row.partition),
            record: record.ok_or_else(|| refuse("has no record waiting in"))?,
        })
    }

    /// Returns once the copy is durable.
    pub async fn copy_to(&self, client: &Client, dead_letter_topic: &str) -> Result<()> {
        DeadLetter::send(client, dead_letter_topic, &self.record, &self.group, "skipped by an operator").await
    }

    pub async fn skip(&self, client: &Client) -> Result<()> {
        let selection = Selection::partition(self.assigned.topic(), self.assigned.partition());
        let reset = OffsetReset::new(&self.group).select(selection, ResetTarget::Skip(self.record.offset()));
        client.reset_offsets(reset).await.map(drop)
    }
}

fn row_of<'a>(
    group: &'a GroupDescription,
    chosen: &TopicPartition,
) -> Result<&'a PartitionLag, &'static str> {
    let mut rows = unfolded(group);
    rows.retain(|row| row.topic == chosen.topic());
    if let Some(named) = rows.iter().find(|row| row.partition == chosen.partition()) {
        return Ok(named);
    }
    rows.retain(|lane| lane.stored_partition == Some(chosen.partition()));
    if rows.is_empty() {
        return Err("does not read");
    }
    let stuck = rows.into_iter().filter(|lane| lane.stuck).min_by_key(|lane| lane.committed_offset);
    stuck.ok_or("needs the index of a lane, which --describe --lanes shows, since none is stuck in")
}

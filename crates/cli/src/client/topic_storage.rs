//! What a topic takes on the brokers and in the bucket, for `topics --describe`.

use std::fmt;
use std::time::Duration;

use anabranch_client::{Client, OffsetSpec};
use serde_json::{Value, json};

use super::output::or_dash;

const TIME_LIMIT: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug)]
pub(super) struct Storage {
    /// Of one replica.
    local_bytes: i64,
    remote_bytes: i64,
    backup_age_ms: Option<i64>,
}

impl Storage {
    /// Absent unless the cluster has a bucket, and every partition's leader answers.
    pub(super) async fn of(client: &Client, topic: &str, backup_age_ms: Option<i64>) -> Option<Self> {
        let mut storage = Self { local_bytes: 0, remote_bytes: 0, backup_age_ms };
        for found in client.list_offsets_once(topic, &[], OffsetSpec::Earliest, TIME_LIMIT).await.ok()? {
            let found = found.ok()?;
            storage.local_bytes += found.size_bytes?;
            storage.remote_bytes += found.remote_bytes?;
        }
        Some(storage)
    }

    pub(super) fn to_json(self) -> Value {
        json!({ "local_bytes": self.local_bytes, "remote_bytes": self.remote_bytes, "backup_age_ms": self.backup_age_ms })
    }
}

/// Fields to follow those of Kafka's line.
impl fmt::Display for Storage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { local_bytes, remote_bytes, backup_age_ms } = self;
        write!(
            f,
            "\tLocalBytes: {local_bytes}\tRemoteBytes: {remote_bytes}\tBackupAgeMs: {}",
            or_dash(*backup_age_ms)
        )
    }
}

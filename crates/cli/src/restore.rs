//! Prepares a metadata node to found a cluster from a bucket, for `cluster restore` and `dev --restore-from`.

use std::path::Path;

use anabranch_api::{Error, ErrorCode, NodeId, Result};
use anabranch_bucket::Stores;
use anabranch_cluster::{BucketUrl, Image};
use anabranch_metadata::Backup;
use jiff::{SignedDuration, Timestamp};

/// The restore point that a data directory has been given.
#[derive(Debug)]
pub(crate) struct Placed {
    pub(crate) number: u64,
    pub(crate) cluster_id: String,
    pub(crate) taken_ms: i64,
    pub(crate) topics: usize,
}

/// It reads `from`, looks at `to`, and writes to neither. Without a `number` it takes the last restore point.
pub(crate) async fn place(
    from: &BucketUrl,
    to: Option<&BucketUrl>,
    number: Option<u64>,
    data_dir: &Path,
    id: NodeId,
) -> Result<Placed> {
    Backup::check_unused(data_dir, id)?;
    let stores = Stores::default();
    let point = stores.open(from)?.choose_point(number).await?;
    if let Some(to) = to {
        if to.contains(from) || from.contains(to) {
            let message = format!("a restored cluster writes under a new prefix, and {to} overlaps {from}");
            return Err(Error::new(ErrorCode::InvalidRequest, message));
        }
        stores.open(to)?.check_unowned(None).await?;
    }
    let backup = Backup::place_point(&point, from, to, data_dir, id)?;
    let topics =
        |image: &Image| image.bucket_restore().map_or(0, |restore| restore.replication_factors.len());
    Ok(Placed {
        number: point.number,
        cluster_id: backup.image.cluster_id().to_owned(),
        taken_ms: backup.taken_ms,
        topics: topics(&backup.image),
    })
}

impl std::fmt::Display for Placed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { number, taken_ms, topics, .. } = self;
        let taken = Timestamp::from_millisecond(*taken_ms).unwrap_or_default();
        let age = SignedDuration::from_secs(Timestamp::now().duration_since(taken).as_secs().max(0));
        write!(
            f,
            "restore point {number}, with all that was acknowledged before {taken:.0}, {age:#} ago (topics: {topics})"
        )
    }
}

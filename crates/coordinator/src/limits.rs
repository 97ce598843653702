//! The bounds on what callers send and on what it can grow, and the checks for them.

use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::Image;
use anabranch_cluster::names::LONG_ID_BYTES;

pub(crate) const MAX_TRANSACTIONAL_IDS_PER_SHARD: usize = 100_000;
pub(crate) const MAX_GROUPS_PER_TRANSACTION: usize = 1000;
/// The highest value of `group.max.size`.
pub(crate) const MAX_MEMBERS_PER_GROUP: usize = 100_000;
pub(crate) const MAX_PROTOCOLS_PER_MEMBER: usize = 100;
/// For the metadata of a classic group's members, and again for their assignments. Both fit in one message.
pub(crate) const MAX_CLASSIC_BYTES_PER_GROUP: usize = 16 << 20;
/// For the ids of members, and the names of protocols.
pub(crate) const MAX_ID_BYTES: usize = 1024;
/// Few enough that a list of all groups or transactions fits in one message.
const MAX_LONG_ID_BYTES_PER_SHARD: usize = 1 << 20;
/// Each record of a rebalance repeats the group's id, and all of them must fit in one batch.
pub(crate) const MAX_GROUP_ID_BYTES_TIMES_MEMBERS: usize = 4 << 20;
const MAX_LONG_GROUP_ID_BYTES_TIMES_OFFSETS: usize = 16 << 20;
/// They are all in one record, which is written again whenever the transaction changes.
pub(crate) const MAX_GROUP_ID_BYTES_PER_TRANSACTION: usize = 256 << 10;
pub(crate) const MAX_REQUEST_ID_BYTES: usize = 64;
pub(crate) const MAX_SUBSCRIBED_TOPICS: usize = 10_000;
pub(crate) const MAX_PATTERN_BYTES: usize = 4096;
pub(crate) const MAX_PARTITIONS_PER_REQUEST: usize = 100_000;
/// With the other fields of as many offsets as a request may hold, this still fits in one batch.
pub(crate) const MAX_NAME_AND_METADATA_BYTES_PER_REQUEST: usize = 16 << 20;
/// For the records of one write of a share group's state, which must fit in one batch.
pub(crate) const MAX_SHARE_WRITE_BYTES: usize = 30 << 20;

/// The bounds that are cluster settings.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ConfiguredLimits {
    pub(crate) groups_per_shard: usize,
    pub(crate) members_per_group: usize,
    pub(crate) metadata_length: usize,
    pub(crate) min_classic_session_timeout_ms: i32,
    pub(crate) max_classic_session_timeout_ms: i32,
}

impl ConfiguredLimits {
    pub(crate) fn of(image: &Image) -> Self {
        let settings = image.cluster_settings();
        let shards = image.offsets_topic().map_or(1, |topic| topic.partitions.len());
        Self {
            groups_per_shard: settings.max_groups.div_ceil(shards.max(1)),
            members_per_group: settings.max_group_members,
            metadata_length: settings.max_offset_metadata_bytes,
            min_classic_session_timeout_ms: *settings.classic_session_timeouts_ms.start(),
            max_classic_session_timeout_ms: *settings.classic_session_timeouts_ms.end(),
        }
    }
}

pub(crate) fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorCode::InvalidRequest, message)
}

/// Checks an id that people will read. It may be empty.
pub(crate) fn check_id(what: &str, id: &str, max_bytes: usize) -> Result<()> {
    if id.len() > max_bytes {
        Err(invalid(format!("{what} may have at most {max_bytes} bytes, and this has {}", id.len())))
    } else if id.chars().any(char::is_control) {
        Err(invalid(format!("{what} may hold no control character, and {id:?} does")))
    } else {
        Ok(())
    }
}

/// Checks that a shard which holds the ids `present` may take a new one of this length.
pub(crate) fn check_room_for_id<'a>(
    image: &Image,
    id: &str,
    present: impl Iterator<Item = &'a str>,
) -> Result<()> {
    if id.len() <= LONG_ID_BYTES {
        return Ok(());
    }
    if image.cluster_version() < 2 {
        return Err(invalid(format!(
            "an id of over {LONG_ID_BYTES} bytes needs cluster version 2; run `anabranch cluster raise-version 2`"
        )));
    }
    let long_bytes: usize = present.map(str::len).filter(|bytes| *bytes > LONG_ID_BYTES).sum();
    if id.len() + long_bytes > MAX_LONG_ID_BYTES_PER_SHARD {
        return Err(invalid(format!(
            "the shard for this id holds 1 MiB of ids over {LONG_ID_BYTES} bytes, which is the most; use a shorter id"
        )));
    }
    Ok(())
}

/// Checks that a group which has `count` offsets may have one more. Deleting it writes its id once for each.
pub(crate) fn check_room_for_offset(group: &str, count: usize) -> Result<()> {
    if group.len() > LONG_ID_BYTES && group.len() * count >= MAX_LONG_GROUP_ID_BYTES_TIMES_OFFSETS {
        let bytes = group.len();
        return Err(invalid(format!(
            "a group whose id has {bytes} bytes may have {count} offsets; use a shorter id"
        )));
    }
    Ok(())
}

pub(crate) fn check_partition_count(count: usize) -> Result<()> {
    if count > MAX_PARTITIONS_PER_REQUEST {
        let limit = MAX_PARTITIONS_PER_REQUEST;
        return Err(invalid(format!("one request may cover at most {limit} partitions; send several")));
    }
    Ok(())
}

/// Checks that `count` offsets can be stored at once. Each one's key repeats the group's name.
pub(crate) fn check_write(group: &str, count: usize, metadata_bytes: usize) -> Result<()> {
    check_partition_count(count)?;
    if group.len() * count + metadata_bytes > MAX_NAME_AND_METADATA_BYTES_PER_REQUEST {
        let limit = MAX_NAME_AND_METADATA_BYTES_PER_REQUEST >> 20;
        return Err(invalid(format!(
            "these {count} offsets take over {limit} MiB to store; send fewer at once"
        )));
    }
    Ok(())
}

//! Records what is in the bucket, and refuses the configs that would lose what is only there.

use anabranch_api::internal::change::Change as Kind;
use anabranch_api::internal::edit_bucket_request::Edit;
use anabranch_api::internal::remote_log_edit::Edit as LogEdit;
use anabranch_api::internal::{BucketInfo, EditBucketRequest, EditBucketResponse, RemoteLogEdit};
use anabranch_api::{Error, ErrorCode, NodeId, Result, TopicId};
use anabranch_cluster::config::{REMOTE_STORAGE_ENABLE, REMOTE_STORAGE_URL};
use anabranch_cluster::image::RemoteLog;
use anabranch_cluster::{BucketUrl, Image, PartitionId};
use anabranch_record::Offset;

use super::operations::refused;
use super::{Controller, Draft, restore};

impl Controller {
    pub fn edit_bucket(&self, draft: &mut Draft, request: EditBucketRequest) -> Result<EditBucketResponse> {
        let EditBucketRequest { bucket_id, broker_id, logs, edit } = request;
        restore::check_finished(draft.image())?;
        let bucket = draft.image().bucket.clone().filter(|bucket| bucket.id == bucket_id);
        let bucket = bucket.ok_or_else(|| refused("remote.storage.url has changed"))?;
        for edit in logs {
            let id = edit.partition.clone().try_into()?;
            if let Some(log) = edited_log(draft, NodeId(broker_id), id, edit) {
                draft.push(Kind::RemoteLog(log.to_info(id)));
            }
        }
        if let Some(edit) = edit {
            if !matches!(edit, Edit::Flush(_)) && draft.image().supervisor() != Some(NodeId(broker_id)) {
                return Err(refused(format!("broker {broker_id} no longer takes the restore points")));
            }
            let edited = edited_bucket(BucketInfo::clone(&bucket), edit, draft.version())?;
            if edited != *bucket {
                draft.push(Kind::Bucket(edited));
            }
        }
        Ok(EditBucketResponse { version: draft.version_so_far() })
    }
}

fn edited_bucket(mut bucket: BucketInfo, edit: Edit, version: u64) -> Result<BucketInfo> {
    let latest = bucket.latest.as_ref().map_or(0, |latest| latest.number);
    match edit {
        Edit::Flush(_) => bucket.flush_version = version,
        Edit::Claimed(_) => {
            bucket.claimed = true;
            bucket.delay.clear();
        }
        Edit::Latest(point) if point.number == latest + 1 => {
            bucket.kept.get_or_insert_with(|| point.clone());
            bucket.latest = Some(point);
            bucket.delay.clear();
        }
        Edit::Latest(point) if bucket.latest.as_ref() == Some(&point) => {}
        Edit::Latest(point) => {
            return Err(refused(format!("restore point {} is not the next", point.number)));
        }
        Edit::Kept(point) => {
            if bucket.kept.as_ref().is_some_and(|kept| kept.number < point.number) {
                bucket.kept = Some(point);
            }
        }
        Edit::Delay(delay) => bucket.delay = delay,
        Edit::Halt(halt) => bucket.halt = halt,
        Edit::Copied(_) => bucket.restore.iter_mut().for_each(|restore| restore.copied = true),
    }
    Ok(bucket)
}

/// Absent if the edit is out of date, or changes nothing.
fn edited_log(draft: &mut Draft, broker: NodeId, id: PartitionId, edit: RemoteLogEdit) -> Option<RemoteLog> {
    let image = draft.image();
    let partition = image.topics.get(&id.topic)?.partition(id.index).ok()?;
    let is_current = partition.leader_epoch == edit.leader_epoch;
    let leads = is_current && partition.leader == Some(broker);
    let is_in_sync = is_current && partition.in_sync_replicas.contains(&broker);
    let supervises = image.supervisor() == Some(broker);
    let is_replica = partition.replicas.contains(&broker);
    let is_writable = image.writable_bucket().is_some();
    let old = image.remote_logs.get(&id).cloned().unwrap_or_default();
    let mut log = RemoteLog { start: old.start.max(Offset(edit.start_offset)), ..RemoteLog::clone(&old) };
    match edit.edit {
        Some(LogEdit::Offload(offload)) => {
            let before = Offset(offload.before_offset);
            let is_in_copy = offload.first_sequence == old.copy.first_sequence && before <= old.end();
            // A leader that was elected uncleanly before there was a history may be serving another log.
            let is_allowed = old.has_history() || is_in_sync && draft.config_of(id.topic).offloads();
            if !(is_replica && is_writable && is_allowed && is_in_copy && old.manifest().is_some()) {
                return None;
            }
            // The replica gives the start of its own log, which is the partition's only until there is a history.
            if old.has_history() {
                log.start = old.start;
            }
            log.offloaded_before = old.offloaded_before.max(before);
        }
        Some(LogEdit::Copy(copy)) => {
            let begins_afresh = copy.first_sequence == copy.sequence;
            if !(leads || supervises && begins_afresh && copy.manifest.is_none()) {
                return None;
            }
            if copy.sequence != old.copy.sequence + 1 || !is_writable || begins_afresh && old.has_history() {
                return None;
            }
            if begins_afresh {
                log.start = Offset(edit.start_offset);
                log.offloaded_before = Offset::ZERO;
            }
            log.copy = copy;
        }
        _ if !leads => return None,
        Some(LogEdit::Loaded(_)) => log.load = None,
        None => {}
    }
    assert!(
        !log.has_history() || log.offloaded_before <= log.end(),
        "records of {id:?} would be nowhere: {log:?}"
    );
    (log != *old).then_some(log)
}

/// Follows a change of `remote.storage.url`. The old prefix is left as it is.
pub(super) fn follow_url(draft: &mut Draft) -> Result<()> {
    let image = draft.image();
    let setting = image.settings.get(REMOTE_STORAGE_URL).filter(|url| !url.trim().is_empty());
    let url = setting.map(|url| url.parse::<BucketUrl>()).transpose()?.map(|url| url.to_string());
    if url.as_ref() == image.bucket.as_ref().map(|bucket| &bucket.url) {
        return Ok(());
    }
    // Until its new prefix is claimed, a restore has put nothing there, and reads all from the old one.
    if let Some(bucket) = image.bucket.as_ref().filter(|bucket| bucket.restore.is_some()) {
        let Some(url) = url.filter(|_| !bucket.claimed) else {
            return Err(invalid(format!(
                "{REMOTE_STORAGE_URL} cannot change until `anabranch cluster finish-restore`"
            )));
        };
        let logs = image.remote_logs.clone();
        let moved = BucketInfo { url, ..BucketInfo::clone(bucket) };
        let id = draft.fresh_id().to_string();
        draft.push(Kind::Bucket(BucketInfo { id, ..moved }));
        logs.iter().for_each(|(id, log)| draft.push(Kind::RemoteLog(log.to_info(*id))));
        return Ok(());
    }
    if let Some((id, log)) = image.remote_logs.iter().find(|(_, log)| log.has_history()) {
        return Err(only_in_bucket(image, *id, log, &format!("{REMOTE_STORAGE_URL} cannot change")));
    }
    let id = draft.fresh_id().to_string();
    draft.push(Kind::Bucket(BucketInfo { url: url.unwrap_or_default(), id, ..BucketInfo::default() }));
    Ok(())
}

/// Checks a topic's own configs, as Kafka does.
pub(super) fn check_tiering(image: &Image, topic: TopicId) -> Result<()> {
    let topic = &image.topics[&topic];
    let own = |name: &str| topic.configs.get(name).map(|value| value.trim());
    if !own(REMOTE_STORAGE_ENABLE).is_some_and(|value| value.eq_ignore_ascii_case("true")) {
        return Ok(());
    }
    let config = image.topic_config(topic);
    if config.compact {
        return Err(invalid(format!(
            "{REMOTE_STORAGE_ENABLE} is not for a compacted topic, which stays on the brokers and is backed up without it"
        )));
    }
    let retention_bytes = config.retention_bytes.map(|bytes| bytes as i64);
    for (name, total) in [("retention.ms", config.retention_ms), ("retention.bytes", retention_bytes)] {
        let local = own(&format!("local.{name}")).and_then(|value| value.parse::<i64>().ok());
        if let Some((local, total)) = local.zip(total).filter(|(local, total)| *local == -1 || local > total)
        {
            return Err(invalid(format!("local.{name} may not be above {name}, {total}, and is {local}")));
        }
    }
    Ok(())
}

/// Deals with a topic's history, now that its configs are no longer those of `before`.
pub(super) fn review_history(draft: &mut Draft, before: &Image, topic: TopicId) -> Result<()> {
    let image = draft.image().clone();
    let mut histories = image.remote_logs_of(topic).filter(|(_, log)| log.has_history()).peekable();
    let Some(&(first, first_log)) = histories.peek() else { return Ok(()) };
    let config = image.topic_config(&image.topics[&topic]);
    if config.compact {
        return Err(only_in_bucket(&image, *first, first_log, "the topic cannot be compacted"));
    }
    if config.is_tiered || !before.topic_config(&before.topics[&topic]).is_tiered {
        return Ok(());
    }
    if !config.deletes_history_on_disable {
        let refusal = format!("{REMOTE_STORAGE_ENABLE} goes off only with remote.log.delete.on.disable=true");
        return Err(only_in_bucket(&image, *first, first_log, &refusal));
    }
    for (id, log) in histories {
        let emptied = RemoteLog { start: log.offloaded_before, ..RemoteLog::clone(log) };
        draft.push(Kind::RemoteLog(emptied.to_info(*id)));
    }
    Ok(())
}

fn only_in_bucket(image: &Image, id: PartitionId, log: &RemoteLog, refusal: &str) -> Error {
    invalid(format!(
        "{refusal}, since offsets {} to {} of {}-{} exist only in the bucket; delete those records, or let them expire",
        log.start,
        log.offloaded_before - 1,
        image.topics[&id.topic].name,
        id.index
    ))
}

fn invalid(message: String) -> Error {
    Error::new(ErrorCode::InvalidConfig, message)
}

//! Tries a bucket before the cluster takes it, waits for restore points, and says how the backup stands.

use std::time::Duration;

use anabranch_api::internal::bucket_peer_service_client::BucketPeerServiceClient;
use anabranch_api::internal::edit_bucket_request::Edit;
use anabranch_api::internal::{BucketInfo, EditBucketRequest, MeasureLogsRequest, ProbeBucketRequest};
use anabranch_api::v1::config_resource::Resource as Configs;
use anabranch_api::{Error, ErrorCode, NodeId, Result, v1};
use anabranch_bucket::{Bucket, Stores, names};
use anabranch_cluster::config::{REMOTE_STORAGE_URL, Scope};
use anabranch_cluster::security::{Operation, Resource};
use anabranch_cluster::{BucketUrl, Caller, Image};
use anabranch_server::unique_id;
use futures_util::future::join_all;
use tokio::time::timeout;
use tonic::transport::Channel;

use super::Gateway;

/// With the metadata service's share, it is below the SDKs' own timeout.
const PROBE_TIMEOUT: Duration = Duration::from_secs(8);
const MEASURE_TIMEOUT: Duration = Duration::from_millis(500);
const DEFAULT_FLUSH_TIMEOUT: Duration = Duration::from_secs(60);
/// A backup is late once it is this much older than two upload intervals.
const LATENESS_MARGIN_MS: i64 = 5_000;

type PeerStub = BucketPeerServiceClient<Channel>;

impl Gateway {
    fn bucket_peers(&self, image: &Image) -> Result<Vec<(NodeId, PeerStub)>> {
        let live = image
            .brokers
            .iter()
            .filter_map(|(id, node)| Some((*id, node.details.as_ref().filter(|_| node.live)?)));
        live.map(|(id, details)| Ok((id, PeerStub::new(self.peers.channel(&details.internal_address)?))))
            .collect()
    }

    /// Refuses a new `remote.storage.url` unless the prefix is free, and every live broker finds the same objects there.
    pub(super) async fn check_bucket(
        &self,
        caller: &Caller,
        request: &v1::AlterConfigsRequest,
    ) -> Result<()> {
        let is_cluster =
            matches!(request.resource, Some(v1::ConfigResource { resource: Some(Configs::Cluster(_)) }));
        let Some(url) =
            request.set.get(REMOTE_STORAGE_URL).filter(|url| is_cluster && !url.trim().is_empty())
        else {
            return Ok(());
        };
        let image = self.broker.image();
        Scope::Cluster.check(&image, &request.set)?;
        let url: BucketUrl = url.parse()?;
        if image.bucket.as_ref().is_some_and(|bucket| bucket.url == url.to_string()) {
            return Ok(());
        }
        // Whoever chooses the bucket can read every record and secret there.
        self.authorize(caller, Operation::Alter, Resource::Cluster)?;
        let probe = async { self.probe(&image, &Stores::default().open(&url)?).await };
        let silent = |_| {
            Err(Error::new(ErrorCode::TimedOut, format!("{url} gave no answer within {PROBE_TIMEOUT:?}")))
        };
        let probed = timeout(PROBE_TIMEOUT, probe).await.unwrap_or_else(silent);
        probed.map_err(|error| {
            Error::new(ErrorCode::InvalidConfig, format!("{REMOTE_STORAGE_URL} is refused: {error}"))
        })
    }

    async fn probe(&self, image: &Image, bucket: &Bucket) -> Result<()> {
        bucket.check_unowned(None).await?;
        let object = names::probe(&unique_id());
        bucket.put(&object, vec![image.cluster_id().to_owned().into()]).await?;
        let request = &ProbeBucketRequest { url: bucket.url().to_string(), object: object.clone() };
        let me = self.broker.id();
        let ask = |(id, mut stub): (NodeId, PeerStub)| async move {
            stub.probe_bucket(request.clone()).await.map(drop).map_err(|status| {
                Error::from(status)
                    .context(format_args!("broker {id} cannot read what broker {me} wrote there"))
            })
        };
        let read = join_all(self.bucket_peers(image)?.into_iter().map(ask)).await;
        let deleted = bucket.delete(&[object]).await;
        read.into_iter().collect::<Result<()>>().and(deleted)
    }

    pub(crate) async fn flush(
        &self,
        caller: &Caller,
        request: v1::FlushRequest,
    ) -> Result<v1::FlushResponse> {
        self.authorize(caller, Operation::Alter, Resource::Cluster)?;
        let no_bucket = || {
            Error::new(
                ErrorCode::ChangeRefused,
                format!("the cluster has no bucket; set {REMOTE_STORAGE_URL}"),
            )
        };
        let bucket_id = self.broker.image().bucket.as_ref().ok_or_else(no_bucket)?.id.clone();
        let edit = EditBucketRequest {
            bucket_id,
            broker_id: self.broker.id().0,
            logs: Vec::new(),
            edit: Some(Edit::Flush(true)),
        };
        let version = self.broker.edit_bucket(edit).await?;

        let flushed_ms = |bucket: &BucketInfo| {
            bucket
                .latest
                .as_ref()
                .filter(|latest| latest.image_version >= version)
                .map(|latest| latest.taken_ms)
        };
        let is_over = |image: &Image| image.bucket.as_ref().is_none_or(|bucket| flushed_ms(bucket).is_some());
        let time_limit = match request.timeout_ms {
            0 => DEFAULT_FLUSH_TIMEOUT,
            ms => Duration::from_millis(ms.into()),
        };
        let image = timeout(time_limit, self.broker.image_where(is_over))
            .await
            .unwrap_or_else(|_| Ok(self.broker.image()))?;
        let bucket = image.bucket.as_ref().ok_or_else(no_bucket)?;
        let backup_time_ms = flushed_ms(bucket).ok_or_else(|| {
            let awaited = awaited(&image, bucket).unwrap_or_else(|| "the uploads".to_owned());
            Error::new(ErrorCode::TimedOut, format!("the restore point still waits for {awaited}"))
        })?;
        Ok(v1::FlushResponse { backup_time_ms })
    }

    /// Adds the bucket to a status, and what is wrong with it.
    pub(super) async fn describe_bucket(&self, image: &Image, status: &mut v1::DescribeStatusResponse) {
        let Some(bucket) = &image.bucket else { return };
        let measure = |(_, mut stub): (NodeId, PeerStub)| async move {
            Some(
                timeout(MEASURE_TIMEOUT, stub.measure_logs(MeasureLogsRequest {}))
                    .await
                    .ok()?
                    .ok()?
                    .into_inner()
                    .bytes,
            )
        };
        let sizes = join_all(self.bucket_peers(image).into_iter().flatten().map(measure)).await;
        let backup_time_ms = bucket.latest.as_ref().map(|latest| latest.taken_ms);
        let backup_age_ms = backup_time_ms.map(|taken_ms| (self.broker.now_ms() - taken_ms).max(0));
        let awaited = awaited(image, bucket);

        let cause = awaited.as_ref().map_or_else(String::new, |awaited| format!("; it waits for {awaited}"));
        let late_ms = 2 * image.bucket_settings(self.broker.id()).upload_interval_ms + LATENESS_MARGIN_MS;
        match (&bucket.restore, backup_age_ms) {
            (Some(restore), _) if restore.copied => status.problems.push(format!(
                "the cluster has been restored from {}; retention and mirrors wait for `anabranch cluster finish-restore`",
                restore.from_url
            )),
            (Some(restore), _) => status.problems.push(format!("the cluster is being restored from {}{cause}", restore.from_url)),
            (None, None) if awaited.is_some() => status.problems.push(format!("there is no backup yet{cause}")),
            (None, Some(age_ms)) if age_ms > late_ms || !bucket.halt.is_empty() => {
                status.problems.push(format!("the backup is {} s old{cause}", age_ms / 1000));
            }
            (None, _) => {}
        }
        status.restoring |= bucket.restore.is_some();
        status.bucket = Some(v1::BucketStatus {
            url: bucket.url.clone(),
            remote_bytes: image.remote_logs.values().map(|log| log.bytes() as i64).sum(),
            backup_time_ms,
            backup_age_ms,
            waits_for: awaited.unwrap_or_default(),
            local_bytes: sizes.into_iter().flatten().sum::<u64>() as i64,
        });
    }
}

/// What the next restore point waits for, if that is known.
fn awaited(image: &Image, bucket: &BucketInfo) -> Option<String> {
    let loading = image.remote_logs.values().filter(|log| log.load.is_some()).count();
    match &bucket.restore {
        _ if !bucket.halt.is_empty() => Some(format!("an operator: {}", bucket.halt)),
        Some(restore) if !restore.unplaced.is_empty() => Some("--min-brokers brokers to register".to_owned()),
        Some(_) if loading > 0 => Some(format!("{loading} partitions to load their last records")),
        Some(restore) if !restore.copied && bucket.claimed => {
            Some(format!("the history to be copied to {}", bucket.url))
        }
        _ => Some(bucket.delay.clone()).filter(|delay| !delay.is_empty()),
    }
}

//! The calls that operate a cluster: its health, where its replicas are, and its metadata nodes.

use std::time::{Duration, Instant};

use anabranch_api::v1::cluster_service_client::ClusterServiceClient;
use anabranch_api::v1::{self, ElectionType};
use anabranch_api::{Error, ErrorCode, Result, message};
use anabranch_transport::{Backoff, sized};
use tonic::{Response, Status};

use crate::routing::unique_id;
use crate::{Client, ClusterStatus, Moves, PartitionChanges};

/// Many times the backup of a cluster at its limits.
const MAX_BACKUP_BYTES: usize = 1 << 30;
const LONGEST_FLUSH_CALL: Duration = Duration::from_secs(86_400);

/// Makes one call on any broker, with retries.
macro_rules! cluster {
    ($client:expr, $method:ident, $request:expr) => {{
        let request = &$request;
        let call = |channel| async move {
            sized!(ClusterServiceClient::new(channel)).$method($client.request(Clone::clone(request))).await
        };
        $client.call(call).await
    }};
}

/// Makes a call that changes partitions, under a new request id.
macro_rules! change {
    ($client:expr, $method:ident, $request:ident { $($fields:tt)* }) => {{
        let request = message!(v1::$request { request_id: unique_id(), $($fields)* });
        Ok(cluster!($client, $method, request)?.changes.unwrap_or_default())
    }};
}

/// The partitions that a call is about.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PartitionScope {
    /// Every partition that the call applies to.
    All,
    /// Those of one topic that the call applies to.
    Topic(String),
    /// One partition of a topic.
    Partition(String, i32),
}

impl PartitionScope {
    fn selectors(self) -> Vec<v1::PartitionSelector> {
        match self {
            Self::All => Vec::new(),
            Self::Topic(topic) => vec![message!(v1::PartitionSelector { topic })],
            Self::Partition(topic, index) => {
                vec![message!(v1::PartitionSelector { topic, partitions: vec![index] })]
            }
        }
    }
}

impl Client {
    /// The nodes and their health. While the metadata service is down, it is what one broker last heard.
    pub async fn cluster_status(&self) -> Result<ClusterStatus> {
        cluster!(self, describe_status, message!(v1::DescribeStatusRequest {}))
    }

    /// As [`cluster_status`](Self::cluster_status), with the 100 ailing partitions that follow the first `skipped`.
    pub async fn cluster_status_from(&self, skipped: u32) -> Result<ClusterStatus> {
        cluster!(
            self,
            describe_status,
            message!(v1::DescribeStatusRequest { skipped_partitions: Some(skipped) })
        )
    }

    /// How many partitions are moving, and the progress of the first 1,000.
    pub async fn list_moves(&self, scope: PartitionScope) -> Result<Moves> {
        cluster!(self, list_moves, message!(v1::ListMovesRequest { selectors: scope.selectors() }))
    }

    /// Starts to move a partition to `replicas`, whose first is to lead. They may be more or fewer than it has.
    pub async fn move_replicas(&self, topic: &str, partition: i32, replicas: &[i32]) -> Result<()> {
        let one =
            message!(v1::ReplicaMove { topic: topic.to_owned(), partition, replicas: replicas.to_vec() });
        let changes: Result<PartitionChanges> =
            change!(self, move_replicas, MoveReplicasRequest { moves: vec![one] });
        changes?.refused.pop().and_then(|refused| refused.error).map_or(Ok(()), |error| Err(error.into()))
    }

    /// Sends moving partitions back to the replicas that they had.
    pub async fn cancel_moves(&self, scope: PartitionScope) -> Result<PartitionChanges> {
        let all = scope == PartitionScope::All;
        change!(self, cancel_moves, CancelMovesRequest { all, selectors: scope.selectors() })
    }

    /// Starts the moves that even out replicas and preferred leaders, as after a broker is added.
    pub async fn balance_replicas(&self) -> Result<PartitionChanges> {
        change!(self, balance_replicas, BalanceReplicasRequest {})
    }

    /// What [`balance_replicas`](Self::balance_replicas) would move.
    pub async fn preview_balance(&self) -> Result<PartitionChanges> {
        change!(self, balance_replicas, BalanceReplicasRequest { validate_only: true })
    }

    /// Has each partition's first replica lead it, if that is in sync.
    pub async fn elect_preferred_leaders(&self, scope: PartitionScope) -> Result<PartitionChanges> {
        self.elect(ElectionType::Preferred, scope).await
    }

    /// Gives each partition that has no leader a live replica as its leader. Records that it lacks are lost.
    pub async fn elect_unclean_leaders(&self, scope: PartitionScope) -> Result<PartitionChanges> {
        self.elect(ElectionType::Unclean, scope).await
    }

    async fn elect(&self, election: ElectionType, scope: PartitionScope) -> Result<PartitionChanges> {
        let all = scope == PartitionScope::All;
        change!(
            self,
            elect_leaders,
            ElectLeadersRequest { r#type: election.into(), all, selectors: scope.selectors() }
        )
    }

    /// Starts to move every replica off a broker, and gives it no new ones.
    pub async fn drain_broker(&self, id: i32) -> Result<PartitionChanges> {
        change!(self, drain_broker, DrainBrokerRequest { broker_id: Some(id) })
    }

    /// Lets a broker have replicas again, and cancels the moves that are still taking them away.
    pub async fn undrain_broker(&self, id: i32) -> Result<PartitionChanges> {
        change!(self, undrain_broker, UndrainBrokerRequest { broker_id: Some(id) })
    }

    /// Forgets a broker that has stopped and has no replicas.
    pub async fn remove_broker(&self, id: i32) -> Result<()> {
        let request = message!(v1::RemoveBrokerRequest { broker_id: Some(id), request_id: unique_id() });
        cluster!(self, remove_broker, request).map(drop)
    }

    /// Gives up on the disk of a broker that has stopped, and returns the partitions that may lose records by it.
    pub async fn accept_disk_loss(&self, id: i32) -> Result<PartitionChanges> {
        change!(self, accept_disk_loss, AcceptDiskLossRequest { broker_id: Some(id) })
    }

    /// The partitions that [`accept_disk_loss`](Self::accept_disk_loss) would return.
    pub async fn preview_disk_loss(&self, id: i32) -> Result<PartitionChanges> {
        change!(self, accept_disk_loss, AcceptDiskLossRequest { broker_id: Some(id), validate_only: true })
    }

    /// Takes a metadata node that runs with an empty directory into the quorum, in place of its lost one.
    pub async fn replace_metadata_node(&self, id: i32) -> Result<()> {
        cluster!(self, replace_metadata_node, message!(v1::ReplaceMetadataNodeRequest { node_id: Some(id) }))
            .map(drop)
    }

    /// Takes metadata nodes that run with empty directories into the quorum, and returns the quorum's nodes.
    ///
    /// It must then have 3 or 5. Each of them must be running, with all of them in its `--peers`.
    pub async fn add_metadata_nodes(&self, ids: &[i32]) -> Result<Vec<i32>> {
        let request = message!(v1::AddMetadataNodesRequest { node_ids: ids.to_vec() });
        Ok(cluster!(self, add_metadata_nodes, request)?.voter_ids)
    }

    /// Takes metadata nodes out of the quorum, and returns the 1 or 3 that stay. Those must be running.
    pub async fn remove_metadata_nodes(&self, ids: &[i32]) -> Result<Vec<i32>> {
        let request = message!(v1::RemoveMetadataNodesRequest { node_ids: ids.to_vec() });
        Ok(cluster!(self, remove_metadata_nodes, request)?.voter_ids)
    }

    /// The content of a backup file, for `anabranch cluster restore`. It holds no records.
    pub async fn back_up_metadata(&self) -> Result<Vec<u8>> {
        let call = |channel| async move {
            let request = self.request(message!(v1::BackUpMetadataRequest {}));
            let mut chunks = ClusterServiceClient::new(channel).back_up_metadata(request).await?.into_inner();
            let mut content = Vec::new();
            while let Some(part) = chunks.message().await? {
                if content.len() + part.chunk.len() > MAX_BACKUP_BYTES {
                    return Err(Status::from(Error::new(ErrorCode::Internal, "the backup is over 1 GiB")));
                }
                content.extend_from_slice(&part.chunk);
            }
            Ok(Response::new(content))
        };
        self.call(call).await
    }

    /// Returns once the cluster's bucket has all that was acknowledged before the call, with the time of that restore
    /// point in milliseconds since 1970. After `time_limit` the error says what it still waits for.
    pub async fn flush(&self, time_limit: Duration) -> Result<i64> {
        let began = Instant::now();
        let mut backoff = Backoff::default();
        loop {
            let left = time_limit.saturating_sub(began.elapsed()).min(LONGEST_FLUSH_CALL);
            let request =
                self.request(message!(v1::FlushRequest { timeout_ms: (left.as_millis() as u32).max(1) }));
            let call = async |channel| ClusterServiceClient::new(channel).flush(request).await;
            match self.call_once(left + self.request_timeout(), call).await {
                Err(error) if error.is_retriable() && began.elapsed() < time_limit => backoff.wait().await,
                outcome => return outcome.map(|flushed| flushed.backup_time_ms),
            }
        }
    }

    /// Ends a restore once every broker has started, and returns the partitions for which none has a record.
    pub async fn finish_restore(&self) -> Result<PartitionChanges> {
        change!(self, finish_restore, FinishRestoreRequest {})
    }

    /// The partitions that [`finish_restore`](Self::finish_restore) would return.
    pub async fn preview_finish_restore(&self) -> Result<PartitionChanges> {
        change!(self, finish_restore, FinishRestoreRequest { validate_only: true })
    }

    /// Lets nodes write the formats of a later version, if every node can run at it. There is no way back.
    pub async fn raise_cluster_version(&self, version: u32) -> Result<()> {
        cluster!(self, raise_version, message!(v1::RaiseVersionRequest { version })).map(drop)
    }
}

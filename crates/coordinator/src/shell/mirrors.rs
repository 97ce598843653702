//! Has a group's first member on a mirrored topic wait for a fresh copy of what the group committed at the source.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anabranch_api::internal::mirror_peer_service_client::MirrorPeerServiceClient;
use anabranch_api::internal::{FetchCommitsRequest, ImportOffsetsRequest, Role};
use anabranch_api::v1::CommittedOffset;
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::Image;
use anabranch_transport::sized;
use tokio::time::timeout;

use super::Coordinator;
use super::groups::ShardHandle;
use crate::subscription::{Matches, Subscription};

/// The broker gives up sooner, and says why.
const FETCH_TIMEOUT: Duration = Duration::from_secs(4);

impl Coordinator {
    /// Call it before a member joins. Its error is one that clients retry.
    pub(super) async fn refresh_mirrored_offsets(
        &self,
        shard: &ShardHandle,
        group: &str,
        subscription: impl FnOnce() -> Subscription,
    ) -> Result<()> {
        self.refresh(shard, group, false, subscription).await
    }

    /// The same, before a member of a share group subscribes to `topics`.
    pub(super) async fn refresh_mirrored_start_offsets(
        &self,
        shard: &ShardHandle,
        group: &str,
        topics: &[String],
    ) -> Result<()> {
        self.refresh(shard, group, true, || Subscription {
            topics: topics.to_vec(),
            ..Subscription::default()
        })
        .await
    }

    async fn refresh(
        &self,
        shard: &ShardHandle,
        group: &str,
        is_share: bool,
        subscription: impl FnOnce() -> Subscription,
    ) -> Result<()> {
        let image = self.image();
        if image.mirrors.is_empty() {
            return Ok(());
        }
        let mirror_of = |id| image.mirror_of_offsets(group, &image.topics[&id]);
        let mut topics: BTreeSet<_> = Matches::find(&subscription(), &image).topics;
        topics.retain(|id| mirror_of(*id).is_some());
        if topics.is_empty() {
            return Ok(());
        }

        let name = group.to_owned();
        let mut by_mirror = BTreeMap::<_, Vec<_>>::new();
        for id in shard.call(move |shard, _| Ok(shard.unread_topics(&name, is_share, topics))).await? {
            let mirror = mirror_of(id).expect("only such topics were kept").name();
            by_mirror.entry(mirror).or_default().push(image.topics[&id].name.clone());
        }
        for (mirror, topics) in by_mirror {
            let waits = |cause: Error| {
                let message =
                    format!("group {group:?} waits for its offsets from the mirror {mirror:?}: {cause}");
                Error::new(ErrorCode::CoordinatorLoading, message)
            };
            let request =
                FetchCommitsRequest { mirror: mirror.to_owned(), group: group.to_owned(), topics, is_share };
            let offsets = self.fetch_commits(&image, request).await.map_err(waits)?;
            let import = ImportOffsetsRequest { group: group.to_owned(), offsets, is_fresh: true, is_share };
            shard.call(|shard, now| shard.import_offsets(import, now)).await.map_err(waits)?;
        }
        Ok(())
    }

    async fn fetch_commits(
        &self,
        image: &Image,
        request: FetchCommitsRequest,
    ) -> Result<Vec<CommittedOffset>> {
        let supervisor = image.supervisor().and_then(|id| image.live_node(Role::Broker, id));
        let supervisor = supervisor.ok_or_else(|| Error::new(ErrorCode::Unavailable, "no broker is live"))?;
        let mut stub =
            sized!(MirrorPeerServiceClient::new(self.peers.channel(&supervisor.internal_address)?));
        let answer = timeout(FETCH_TIMEOUT, stub.fetch_commits(request)).await;
        Ok(answer
            .map_err(|_| Error::new(ErrorCode::TimedOut, "its broker gave no answer"))??
            .into_inner()
            .offsets)
    }
}

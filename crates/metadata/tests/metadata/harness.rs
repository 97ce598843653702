//! Starts metadata nodes, and stands in for the brokers that call them.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anabranch_api::internal::alter_request::Request;
use anabranch_api::internal::metadata_service_client::MetadataServiceClient;
use anabranch_api::internal::watch_response::Update;
use anabranch_api::internal::{AllocateProducerIdsRequest, AlterRequest, Role, WatchRequest, WatchResponse};
use anabranch_api::v1::CreateTopicRequest;
use anabranch_api::{NodeId, Result};
use anabranch_cluster::Image;
use anabranch_metadata::Config;
use anabranch_server::{Membership, MetadataClient, Registration, Running, unique_id};
use anabranch_transport::Backoff;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tonic::Streaming;
use tonic::transport::Channel;

pub(crate) const TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) async fn within<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(TIMEOUT, future).await.expect("it happens before the deadline")
}

pub(crate) async fn eventually<T>(mut attempt: impl AsyncFnMut() -> Option<T>) -> T {
    let mut backoff = Backoff::default();
    within(async {
        loop {
            match attempt().await {
                Some(outcome) => return outcome,
                None => backoff.wait().await,
            }
        }
    })
    .await
}

pub(crate) async fn listen() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    (listener, address)
}

pub(crate) async fn stop(mut running: Running) {
    running.shutdown().cancel();
    within(running.wait()).await.unwrap();
}

/// Replaces the directory `to` with a copy of `from`.
pub(crate) fn copy_dir(from: &Path, to: &Path) {
    if to.exists() {
        std::fs::remove_dir_all(to).unwrap();
    }
    assert!(std::process::Command::new("cp").arg("-R").args([from, to]).status().unwrap().success());
}

/// Waits until a metadata node refuses calls for this reason.
pub(crate) async fn refuses_with(address: &str, reason: &str) {
    eventually(async || watch(address).await.err().filter(|error| error.message().contains(reason))).await;
}

/// A metadata node without peers, on a fresh port.
pub(crate) struct Lone {
    pub(crate) running: Running,
    pub(crate) addresses: [String; 1],
}

impl Lone {
    pub(crate) async fn start(dir: &Path, adjust: impl FnOnce(&mut Config)) -> Result<Self> {
        let (listener, address) = listen().await;
        let mut config = Config::new(NodeId(1), dir, BTreeMap::from([(NodeId(1), address.clone())]));
        config.session_timeout = TIMEOUT;
        adjust(&mut config);
        let running = within(anabranch_metadata::start(config, listener, CancellationToken::new())).await?;
        Ok(Self { running, addresses: [address] })
    }

    pub(crate) async fn refusal(dir: &Path, adjust: impl FnOnce(&mut Config)) -> String {
        let message = Self::start(dir, adjust).await.err().expect("the node refuses to start").to_string();
        assert!(!message.contains('\n'), "{message}");
        message
    }
}

/// A broker or coordinator that only follows the metadata.
pub(crate) struct Follower {
    pub(crate) running: Running,
    pub(crate) membership: Membership,
}

impl Follower {
    /// It reports no version as applied by itself.
    pub(crate) async fn idle(addresses: &[String], role: Role, id: i32) -> Self {
        Self::idle_in(None, addresses, role, id).await
    }

    /// With a directory, it keeps a copy of the metadata there.
    pub(crate) async fn idle_in(dir: Option<&Path>, addresses: &[String], role: Role, id: i32) -> Self {
        let registration = Registration {
            data_dir: dir.map(Path::to_owned),
            role,
            id: Some(NodeId(id)),
            directory_id: format!("directory-{id}"),
            internal_address: "127.0.0.1:0".into(),
            ..Registration::default()
        };
        let mut running = Running::new(CancellationToken::new());
        let membership = within(Membership::join(addresses, registration, &mut running)).await.unwrap();
        Self { running, membership }
    }

    pub(crate) async fn join(addresses: &[String], role: Role, id: i32) -> Self {
        let mut follower = Self::idle(addresses, role, id).await;
        let membership = follower.membership.clone();
        let mut images = follower.membership.images();
        follower.running.spawn_until_shutdown(async move {
            images.mark_changed();
            while images.changed().await.is_ok() {
                membership.report_applied(images.borrow_and_update().version);
            }
            Ok(())
        });
        follower
    }

    pub(crate) fn image(&self) -> Image {
        Image::clone(&self.membership.images().borrow())
    }

    pub(crate) async fn sees(&self, condition: impl Fn(&Image) -> bool) {
        within(self.membership.images().wait_for(|image| condition(image))).await.unwrap();
    }
}

pub(crate) fn stub(address: &str) -> MetadataServiceClient<Channel> {
    MetadataServiceClient::new(anabranch_transport::channel(address).unwrap())
}

/// Opens a watch on one node, and reads its snapshot. Returns how many parts that had, too.
pub(crate) async fn watch(address: &str) -> Result<(Image, usize, Streaming<WatchResponse>)> {
    let mut updates = stub(address).watch(WatchRequest::default()).await?.into_inner();
    let mut image = Image::default();
    let mut parts = 0;
    loop {
        let update = updates.message().await?.and_then(|response| response.update);
        let Some(Update::Snapshot(part)) = update else { panic!("a watch begins with a whole snapshot") };
        image.load(part.version, &part.changes).unwrap();
        parts += 1;
        if part.last {
            return Ok((image, parts, updates));
        }
    }
}

pub(crate) async fn image(address: &str) -> Image {
    watch(address).await.unwrap().0
}

pub(crate) async fn alter(addresses: &[String], request: Request) -> Result<u64> {
    let request = &AlterRequest { request: Some(request), ..AlterRequest::default() };
    let client = MetadataClient::new(addresses)?;
    Ok(client.call(TIMEOUT, async |mut stub| stub.alter(request.clone()).await).await?.version)
}

pub(crate) async fn create(addresses: &[String], name: &str, partitions: i32) -> Result<u64> {
    let name = name.to_owned();
    let partitions = Some(partitions);
    let request_id = unique_id();
    let request = CreateTopicRequest { name, partitions, request_id, ..CreateTopicRequest::default() };
    alter(addresses, Request::CreateTopic(request)).await
}

/// Makes `count` small changes.
pub(crate) async fn churn(addresses: &[String], count: usize) {
    let client = MetadataClient::new(addresses).unwrap();
    for _ in 0..count {
        let call = async |mut stub: MetadataServiceClient<_>| {
            stub.allocate_producer_ids(AllocateProducerIdsRequest::default()).await
        };
        client.call(TIMEOUT, call).await.unwrap();
    }
}

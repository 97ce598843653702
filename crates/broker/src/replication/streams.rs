//! Drives both ends of the replication streams over gRPC.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use anabranch_api::internal::replication_service_server::SERVICE_NAME;
use anabranch_api::internal::{ReplicateRequest, ReplicateResponse, Role};
use anabranch_api::{Error, ErrorCode, NodeId, Result};
use anabranch_transport::Backoff;
use anabranch_transport::bulk::{self, Messages};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Interval, MissedTickBehavior, timeout};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::{CancellationToken, DropGuard};
use tonic::body::Body;
use tonic::codegen::{Service, http};

use super::{Feed, Follow};
use crate::errors::blocking;
use crate::{Broker, Replicas, TICK};

const REPLICATE: &str = "/anabranch.internal.v1.ReplicationService/Replicate";
const OPEN_TIMEOUT: Duration = Duration::from_secs(5);

/// It is routed by hand, since the generated server would copy every batch.
#[derive(Clone, Debug)]
pub struct ReplicationServer(pub Broker);

impl tonic::server::NamedService for ReplicationServer {
    const NAME: &str = SERVICE_NAME;
}

impl Service<http::Request<Body>> for ReplicationServer {
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = std::future::Ready<Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        let broker = self.0.clone();
        let (sender, responses) = mpsc::channel(1);
        // A task of its own, so that reports are taken in while the follower's window is full.
        tokio::spawn(async move {
            if let Err(error) = feed(&broker, Messages::requests(request.into_body()), &sender).await {
                let _ = sender.send(Err(error)).await;
            }
        });
        std::future::ready(Ok(bulk::respond(ReceiverStream::new(responses))))
    }
}

pub(crate) fn ticks() -> Interval {
    let mut ticks = tokio::time::interval(TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    ticks
}

async fn feed(
    broker: &Broker,
    mut requests: Messages<ReplicateRequest>,
    responses: &mpsc::Sender<Result<ReplicateResponse>>,
) -> Result<()> {
    let Some(first) = requests.next().await.transpose()? else { return Ok(()) };
    let cluster_id = broker.image().cluster_id().to_owned();
    let Some(follower) = first.follower.filter(|_| first.cluster_id == cluster_id) else {
        let message =
            format!("broker {} belongs to cluster {cluster_id}, not {}", broker.id(), first.cluster_id);
        return Err(Error::new(ErrorCode::NodeRefused, message));
    };
    let mut images = broker.inner.images.clone();
    let mut ticks = ticks();
    let mut feed = Feed::new(broker.inner.replicas.clone(), follower);
    let mut request = Some(first);
    loop {
        match request.take() {
            Some(request) if request.subscriptions.is_empty() => feed.receive(request)?,
            Some(request) => feed = blocking(move || feed.receive(request).map(|()| feed)).await??,
            None => {}
        }
        let ready = async {
            poll_fn(|cx| feed.poll_ready(cx)).await;
            responses.reserve().await
        };
        tokio::select! {
            biased;
            next = requests.next() => match next.transpose()? {
                Some(next) => request = Some(next),
                None => return Ok(()),
            },
            Ok(()) = images.changed() => feed.retry(),
            _ = ticks.tick() => feed.retry(),
            guard = ready => {
                let Ok(guard) = guard else { return Ok(()) };
                let response;
                if feed.is_quick() {
                    response = feed.ship();
                } else {
                    (response, feed) = blocking(move || (feed.ship(), feed)).await?;
                }
                if let Some(response) = response {
                    guard.send(Ok(response));
                }
            }
        }
    }
}

/// One stream's two sessions, this broker's and the leader's, and the leader's address.
type Ends = (u64, u64, String);

/// Keeps a stream open to each broker that leads a partition which this one follows.
pub(crate) async fn follow_leaders(broker: Broker) -> Result<()> {
    let mut images = broker.inner.images.clone();
    let mut tasks = JoinSet::new();
    let mut streams: BTreeMap<NodeId, (Ends, DropGuard)> = BTreeMap::new();
    loop {
        let replicas = broker.inner.replicas.clone();
        let (session, leaders, image) =
            blocking(move || (replicas.session(), replicas.leaders(), replicas.image())).await?;
        let ends_to = |leader| {
            let address = &image.live_node(Role::Broker, leader)?.internal_address;
            Some((session?, image.brokers[&leader].epoch, address.clone()))
        };
        streams.retain(|leader, (ends, _)| ends_to(*leader).as_ref() == Some(ends));
        for leader in leaders {
            if let Some(ends) = ends_to(leader).filter(|_| !streams.contains_key(&leader)) {
                let stop = CancellationToken::new();
                let replicas = broker.inner.replicas.clone();
                tasks.spawn(stop.clone().run_until_cancelled_owned(keep_following(
                    replicas,
                    leader,
                    ends.clone(),
                )));
                streams.insert(leader, (ends, stop.drop_guard()));
            }
        }
        while tasks.try_join_next().is_some() {}
        if images.changed().await.is_err() {
            return Ok(());
        }
    }
}

async fn keep_following(replicas: Arc<Replicas>, leader: NodeId, (epoch, _, address): Ends) {
    let mut backoff = Backoff::default();
    loop {
        let follow = Follow::new(replicas.clone(), leader, epoch);
        match follow_once(follow, &address, &mut backoff).await {
            Err(error) if !error.is_retriable() => {
                tracing::warn!("cannot follow broker {leader} at {address}: {error}")
            }
            Err(error) => tracing::debug!("the stream from broker {leader} broke: {error}"),
            Ok(()) => {}
        }
        backoff.wait().await;
    }
}

async fn follow_once(mut follow: Follow, address: &str, backoff: &mut Backoff) -> Result<()> {
    let (requests, outbox) = mpsc::channel(1);
    // A connection of its own, so that its records hold up no other call.
    let call = bulk::call(
        anabranch_transport::channel(address)?,
        REPLICATE,
        tonic::Request::new(ReceiverStream::new(outbox)),
    );
    let silent = |_| Error::new(ErrorCode::TimedOut, "no answer");
    let mut responses: Messages<ReplicateResponse> = timeout(OPEN_TIMEOUT, call).await.map_err(silent)??;
    let mut ticks = ticks();
    loop {
        let wants_tick = follow.wants_tick();
        let ready = async {
            poll_fn(|cx| follow.poll_ready(cx)).await;
            requests.reserve().await
        };
        tokio::select! {
            biased;
            guard = ready => {
                let Ok(guard) = guard else { return Ok(()) };
                if let Some(request) = follow.request() {
                    guard.send(request);
                }
            }
            _ = ticks.tick(), if wants_tick => {
                follow = blocking(move || {
                    follow.tick();
                    follow
                })
                .await?;
            }
            response = responses.next() => {
                let Some(response) = response.transpose()? else { return Ok(()) };
                backoff.reset();
                follow = blocking(move || {
                    follow.receive(response);
                    follow
                })
                .await?;
            }
        }
    }
}

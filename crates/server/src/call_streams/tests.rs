use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anabranch_api::internal::share_state_service_client::ShareStateServiceClient;
use anabranch_api::internal::share_state_service_server::{ShareStateService, ShareStateServiceServer};
use anabranch_api::internal::{
    LoadShareStateRequest, LoadShareStateResponse, WriteShareStateRequest, WriteShareStateResponse,
};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;
use tonic::{Code, Request};

use super::*;
use crate::{Peers, bind, serve_internal_port};

/// A request's group says what to do with it.
#[derive(Clone, Default)]
struct Server {
    streams: Arc<AtomicUsize>,
    is_holding: Arc<Notify>,
    may_answer: Arc<Notify>,
}

#[tonic::async_trait]
impl ShareStateService for Server {
    type WriteShareStateStream = BoxStream<'static, Result<WriteShareStateResponse, Status>>;

    async fn load_share_state(
        &self,
        _: Request<LoadShareStateRequest>,
    ) -> Result<Response<LoadShareStateResponse>, Status> {
        Err(Status::unimplemented("no test loads"))
    }

    async fn write_share_state(
        &self,
        requests: Request<Streaming<WriteShareStateRequest>>,
    ) -> Result<Response<Self::WriteShareStateStream>, Status> {
        self.streams.fetch_add(1, Ordering::Relaxed);
        let server = self.clone();
        Ok(answer_each(requests.into_inner(), move |request| server.clone().answer(request.group)))
    }
}

impl Server {
    async fn answer(self, order: String) -> Result<WriteShareStateResponse, Status> {
        if order == "hold" {
            self.is_holding.notify_one();
            self.may_answer.notified().await;
        }
        if order == "refuse" { Err(Status::aborted("refused")) } else { Ok(WriteShareStateResponse {}) }
    }
}

#[derive(Default)]
struct Rig {
    server: Server,
    peers: Peers,
    calls: CallStreams<WriteShareStateRequest, WriteShareStateResponse>,
}

impl Rig {
    /// Returns the address, and what runs the server until `shutdown`.
    async fn serve(&self, shutdown: CancellationToken) -> (String, tokio::task::JoinHandle<()>) {
        let listener = bind("127.0.0.1:0", "a test's port").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let routes = Routes::new(ShareStateServiceServer::new(self.server.clone()));
        (address, tokio::spawn(async { serve_internal_port(listener, routes, shutdown).await.unwrap() }))
    }

    async fn start(&self) -> String {
        self.serve(CancellationToken::new()).await.0
    }

    async fn call(&self, address: &str, order: &str) -> Result<(), Code> {
        let mut stub = ShareStateServiceClient::new(self.peers.channel(address).unwrap());
        let request = WriteShareStateRequest { group: order.to_owned(), ..Default::default() };
        let answer = self.calls.call(address, request, |requests| stub.write_share_state(requests)).await;
        answer.map(drop).map_err(|status| status.code())
    }

    fn streams(&self) -> usize {
        self.server.streams.load(Ordering::Relaxed)
    }
}

#[tokio::test]
async fn calls_to_one_peer_share_a_stream_until_an_error_or_a_large_request() {
    let rig = Rig::default();
    let address = rig.start().await;
    let large = "x".repeat(MAX_KEPT_REQUEST_BYTES);
    let steps = [
        ("", Ok(()), 1),
        ("refuse", Err(Code::Aborted), 1),
        ("", Ok(()), 2),
        (&large, Ok(()), 2),
        ("", Ok(()), 3),
    ];
    for (order, outcome, streams) in steps {
        assert_eq!(rig.call(&address, order).await, outcome);
        assert_eq!(rig.streams(), streams);
    }
    rig.call(&rig.start().await, "").await.unwrap();
    assert_eq!(rig.streams(), 4);
}

#[tokio::test]
async fn no_call_gets_the_answer_to_one_that_was_cancelled() {
    let rig = Rig::default();
    let address = rig.start().await;
    rig.call(&address, "").await.unwrap();
    tokio::select! {
        _ = rig.call(&address, "hold") => unreachable!("it is held"),
        () = rig.server.is_holding.notified() => {}
    }
    rig.server.may_answer.notify_one();
    assert_eq!(rig.call(&address, "refuse").await, Err(Code::Aborted));
}

#[tokio::test]
async fn a_stream_that_its_peer_has_closed_is_not_used() {
    let rig = Rig::default();
    let shutdown = CancellationToken::new();
    let (address, serving) = rig.serve(shutdown.clone()).await;
    rig.call(&address, "").await.unwrap();
    shutdown.cancel();
    serving.await.unwrap();
    let mut stream = rig.calls.idle.lock().pop_back().unwrap();
    stream.responses.message().await.unwrap_err();
    rig.calls.keep(stream);
    assert!(rig.calls.take_idle(&address).is_none());
}

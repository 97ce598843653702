//! The tower layer that turns away calls meant for another cluster. An advertised address such as `localhost:9092`
//! can lead a client to one, which would otherwise take its records and deletions without a word.

use std::future::{Ready, ready};
use std::sync::Arc;
use std::task::{Context, Poll};

use anabranch_api::{Error, ErrorCode};
use anabranch_transport::CLUSTER_ID_HEADER;
use futures_util::future::Either;
use tonic::Status;
use tonic::body::Body;
use tower::Service;

#[derive(Clone, Debug)]
pub(crate) struct ClusterCheck<S> {
    pub(crate) cluster_id: Arc<str>,
    pub(crate) inner: S,
}

impl<S: Service<http::Request<B>, Response = http::Response<Body>>, B> Service<http::Request<B>>
    for ClusterCheck<S>
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = Either<S::Future, Ready<Result<S::Response, S::Error>>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: http::Request<B>) -> Self::Future {
        let own = &*self.cluster_id;
        match request.headers().get(CLUSTER_ID_HEADER) {
            Some(wanted) if wanted != own => {
                let message = format!("it belongs to cluster \"{own}\", and this client to {wanted:?}");
                Either::Right(ready(
                    Ok(Status::from(Error::new(ErrorCode::Unavailable, message)).into_http()),
                ))
            }
            _ => Either::Left(self.inner.call(request)),
        }
    }
}

//! gRPC framing for `BatchService` that does not copy batches.
//!
//! tonic copies every message into one buffer on the way out and into another on the way in, which was a sixth
//! of the processor time of a fetch. Here a large batch goes to HTTP/2 as it is, and one that arrives in a single
//! frame is used where it lies. On the wire it is ordinary gRPC, and generated stubs work with it.

mod decode;
mod encode;
#[cfg(test)]
mod tests;

use anabranch_api::{Error, ErrorCode, Result};
use futures_core::Stream;
use http::header::{CONTENT_TYPE, HeaderValue, TE};
pub use prost::Message;
use tokio_stream::StreamExt;
use tonic::body::Body;
use tonic::transport::Channel;
use tonic::{Request, Status};
use tower::ServiceExt;

pub use self::decode::Messages;
pub use self::encode::Bulk;
use self::encode::Frames;

pub const INIT_PRODUCER: &str = "/anabranch.v1.BatchService/InitProducer";
pub const PRODUCE_BATCHES: &str = "/anabranch.v1.BatchService/ProduceBatches";
pub const FETCH_BATCHES: &str = "/anabranch.v1.BatchService/FetchBatches";
pub const SHARE_FETCH: &str = "/anabranch.v1.ShareService/ShareFetch";

const GRPC: HeaderValue = HeaderValue::from_static("application/grpc");
/// A flag for compression, and the length.
const PREFIX_BYTES: usize = 5;

/// Starts a call, and returns its responses once the server has taken it.
pub async fn call<Req: Bulk, Res: Message + Default>(
    channel: Channel,
    path: &'static str,
    request: Request<impl Stream<Item = Req> + Send + 'static>,
) -> Result<Messages<Res>> {
    let (metadata, _, requests) = request.into_parts();
    let mut request = http::Request::new(Body::new(Frames::new(Box::pin(requests.map(Ok)), false)));
    *request.method_mut() = http::Method::POST;
    *request.version_mut() = http::Version::HTTP_2;
    *request.uri_mut() = http::Uri::from_static(path);
    *request.headers_mut() = metadata.into_headers();
    request.headers_mut().extend([(CONTENT_TYPE, GRPC), (TE, HeaderValue::from_static("trailers"))]);

    let response = channel.oneshot(request).await.map_err(|error| Status::from_error(error.into()))?;
    match Status::from_header_map(response.headers()) {
        Some(status) => Err(status.into()),
        None if response.status().is_success() => Ok(Messages::responses(response.into_body())),
        None => Err(Error::new(ErrorCode::Unavailable, format!("the answer was HTTP {}", response.status()))),
    }
}

/// The response to a call: these messages, and then the first error or OK.
pub fn respond<Res: Bulk>(
    responses: impl Stream<Item = Result<Res>> + Send + 'static,
) -> http::Response<Body> {
    let mut response = http::Response::new(Body::new(Frames::new(Box::pin(responses), true)));
    response.headers_mut().insert(CONTENT_TYPE, GRPC);
    response
}

//! Calls that are made so often that each is one message on a long-lived stream, and not a gRPC call of its own.
//!
//! That saves a call's headers, its trailers and the tasks that both sides start for it. A stream carries one call at a
//! time, and an error ends it. So to its caller, a call behaves as a unary one does.

use std::collections::VecDeque;

use futures_util::stream::BoxStream;
use futures_util::{FutureExt, StreamExt, TryStreamExt};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Response, Status, Streaming};

/// Past this many, the stream that has been idle for the longest is closed.
const MAX_IDLE_STREAMS: usize = 256;
/// A stream is closed after a larger request, since its buffers keep their size on both sides.
const MAX_KEPT_REQUEST_BYTES: usize = 64 << 10;

/// The idle streams of one RPC, to any number of peers.
#[derive(Debug)]
pub struct CallStreams<Req, Res> {
    idle: Mutex<VecDeque<CallStream<Req, Res>>>,
}

#[derive(Debug)]
struct CallStream<Req, Res> {
    address: String,
    requests: mpsc::Sender<Req>,
    responses: Streaming<Res>,
}

impl<Req, Res> Default for CallStreams<Req, Res> {
    fn default() -> Self {
        Self { idle: Mutex::default() }
    }
}

impl<Req: prost::Message, Res> CallStreams<Req, Res> {
    /// Makes a call on an idle stream to `address`, or else on one that `open` starts. Cancelling it closes the stream.
    pub async fn call<F>(
        &self,
        address: &str,
        request: Req,
        open: impl FnOnce(ReceiverStream<Req>) -> F,
    ) -> Result<Response<Res>, Status>
    where
        F: Future<Output = Result<Response<Streaming<Res>>, Status>>,
    {
        let is_small = request.encoded_len() <= MAX_KEPT_REQUEST_BYTES;
        let mut stream = match self.take_idle(address) {
            Some(stream) => {
                // If the stream has just ended, its responses say why.
                _ = stream.requests.try_send(request);
                stream
            }
            None => {
                let (requests, to_send) = mpsc::channel(1);
                _ = requests.try_send(request);
                let responses = open(ReceiverStream::new(to_send)).await?.into_inner();
                CallStream { address: address.to_owned(), requests, responses }
            }
        };
        let response = stream.responses.message().await?;
        let response = response.ok_or_else(|| Status::unavailable("the stream ended with no answer"))?;
        if is_small {
            self.keep(stream);
        }
        Ok(Response::new(response))
    }

    fn keep(&self, stream: CallStream<Req, Res>) {
        let mut idle = self.idle.lock();
        if idle.len() >= MAX_IDLE_STREAMS {
            idle.pop_front();
        }
        idle.push_back(stream);
    }

    /// Drops the streams that have ended meanwhile, as when their peer has restarted.
    fn take_idle(&self, address: &str) -> Option<CallStream<Req, Res>> {
        let mut idle = self.idle.lock();
        loop {
            let place = idle.iter().rposition(|stream| stream.address == address)?;
            let mut stream = idle.remove(place)?;
            if stream.responses.message().now_or_never().is_none() {
                return Some(stream);
            }
        }
    }
}

/// The server's side: the answer to each request in turn, up to the first error.
pub fn answer_each<Req, Res, F>(
    requests: Streaming<Req>,
    answer: impl FnMut(Req) -> F + Send + 'static,
) -> Response<BoxStream<'static, Result<Res, Status>>>
where
    Req: 'static,
    F: Future<Output = Result<Res, Status>> + Send + 'static,
{
    Response::new(requests.and_then(answer).boxed())
}

#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::pin::Pin;
use std::task::{Context, Poll};

use anabranch_api::v1::{FetchBatchesResponse, FetchedChunk, ProduceBatchesRequest, ProducedBatch};
use bytes::Bytes;
use http_body::{Body as _, Frame};

use super::*;

struct Pieces(VecDeque<Bytes>);

impl http_body::Body for Pieces {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        Poll::Ready(self.0.pop_front().map(|piece| Ok(Frame::data(piece))))
    }
}

async fn pieces_of(message: impl Bulk) -> VecDeque<Bytes> {
    let mut body = respond(tokio_stream::once(Ok(message))).into_body();
    let mut pieces = VecDeque::new();
    while let Some(frame) = std::future::poll_fn(|cx| Pin::new(&mut body).poll_frame(cx)).await {
        pieces.extend(frame.unwrap().into_data());
    }
    pieces
}

async fn decode<M: Message + Default>(pieces: impl Into<VecDeque<Bytes>>) -> Vec<Result<M>> {
    Messages::requests(Body::new(Pieces(pieces.into()))).collect().await
}

fn payloads() -> impl Iterator<Item = Bytes> {
    [0, 1, 200_000, 5000, 0, 100_000]
        .into_iter()
        .map(|len| (0..len).map(|index| (index % 251) as u8).collect())
}

#[tokio::test]
async fn prost_reads_the_bytes_however_the_frames_are_cut() {
    let batch = |batch| ProducedBatch { id: 7, topic_id: "id".into(), partition: 3, round: 1, batch };
    let request = ProduceBatchesRequest {
        acks: 3,
        batches: payloads().map(batch).collect(),
        transactional_id: "t".into(),
    };
    let wire: Bytes = pieces_of(request.clone()).await.into_iter().flatten().collect();
    assert!(ProduceBatchesRequest::decode(&wire[PREFIX_BYTES..]).unwrap() == request);
    assert_eq!(wire.len() - PREFIX_BYTES, request.encoded_len());

    let mut random = fastrand::Rng::with_seed(1);
    for longest in [3, 9000, 300_000] {
        let mut rest = Bytes::from(wire.repeat(2));
        let mut pieces = Vec::new();
        while !rest.is_empty() {
            pieces.push(rest.split_to(random.usize(..=longest).min(rest.len())));
        }
        assert!(decode::<ProduceBatchesRequest>(pieces).await == [Ok(request.clone()), Ok(request.clone())]);
    }
}

#[tokio::test]
async fn a_large_batch_is_copied_in_neither_direction() {
    let chunks =
        payloads().map(|batches| FetchedChunk { cursor_id: 1, batches, ..Default::default() }).collect();
    let response = FetchBatchesResponse { chunks };
    let decoded = decode::<FetchBatchesResponse>(pieces_of(response.clone()).await).await.remove(0).unwrap();
    assert!(decoded == response);
    assert_eq!(decoded.chunks[2].batches.as_ptr(), response.chunks[2].batches.as_ptr());
}

#[tokio::test]
async fn a_bad_frame_ends_the_stream_with_its_cause() {
    let swarm = [&[0, 0, 0x20, 0, 0][..], &[0x12, 0].repeat(1 << 20)].concat();
    for (wire, cause) in [
        (&swarm[..], "at most 500000 items"),
        (&[0, 255, 255, 255, 255][..], "over the limit"),
        (&[1, 0, 0, 0, 0], "is compressed"),
        (&[0, 0, 0, 0, 9, 1], "cut short"),
        (&[0, 0, 0, 0, 2, 0x12, 0x7f, 0, 0, 0, 0, 0], "decode"),
    ] {
        let results = decode::<ProduceBatchesRequest>([Bytes::copy_from_slice(wire)]).await;
        assert!(
            results.len() == 1 && results[0].as_ref().unwrap_err().message().contains(cause),
            "{results:?}"
        );
    }
}

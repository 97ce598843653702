//! The requests that a mirror makes, each with its versions and the layout of its response.
//!
//! The lowest versions are those of Kafka 2.6, the first whose ListGroups gives each group's state. Only a source with
//! share groups is asked about those.

use std::ops::RangeInclusive;

use anabranch_shape::Shape::{self, Blob, List, Rows, Since, Struct, Tagged, Text, Until};
use anabranch_shape::{BOOL, I8, I16, I32, I64, UUID};
use kafka_protocol::messages::{
    ApiVersionsRequest, DescribeAclsRequest, DescribeConfigsRequest, DescribeShareGroupOffsetsRequest,
    FetchRequest, FindCoordinatorRequest, ListGroupsRequest, ListOffsetsRequest, MetadataRequest,
    OffsetCommitRequest, OffsetFetchRequest, SaslAuthenticateRequest, SaslHandshakeRequest,
};
use kafka_protocol::protocol::Request;

/// The first version of Fetch that names topics by their ids (KIP-516).
pub(crate) const FETCH_BY_ID: i16 = 13;

pub(crate) trait Api: Request + Sync {
    const NAME: &str;
    const USED: RangeInclusive<i16>;
    const RESPONSE: &[Shape];
}

macro_rules! apis {
    ($($request:ty, $name:literal, $versions:expr, $response:expr;)*) => {$(
        impl Api for $request {
            const NAME: &str = $name;
            const USED: RangeInclusive<i16> = $versions;
            const RESPONSE: &[Shape] = $response;
        }
    )*};
}

const BROKER: &[Shape] = &[I32, Text, I32, Text];
const PARTITION: &[Shape] = &[I16, I32, I32, I32, List(&I32), List(&I32), List(&I32)];
const TOPIC: &[Shape] = &[I16, Text, Since(10, &UUID), BOOL, Rows(PARTITION), Since(8, &I32)];
#[rustfmt::skip]
const FETCHED: &[Shape] = &[
    I32, I16, I64, I64, I64, Rows(&[I64, I64]), I32, Blob,
    Tagged(0, &Struct(&[I32, I64])), Tagged(1, &Struct(&[I32, I32])), Tagged(2, &Struct(&[I64, I32])),
];
const CONFIG: &[Shape] = &[Text, Text, BOOL, I8, BOOL, Rows(&[Text, Text, I8])];
const SHARE_TOPIC: &[Shape] = &[Text, UUID, Rows(&[I32, I64, I32, Since(1, &I64), I16, Text])];

apis! {
    ApiVersionsRequest, "ApiVersions", 0..=0, &[I16, Rows(&[I16, I16, I16])];
    SaslHandshakeRequest, "SaslHandshake", 1..=1, &[I16, List(&Text)];
    SaslAuthenticateRequest, "SaslAuthenticate", 0..=0, &[I16, Text, Blob];
    MetadataRequest, "Metadata", 7..=12, &[I32, Rows(BROKER), Text, I32, Rows(TOPIC), Since(8, &Until(10, &I32))];
    FetchRequest, "Fetch", 11..=13, &[I32, I16, I32, Rows(&[Until(12, &Text), Since(13, &UUID), Rows(FETCHED)])];
    ListOffsetsRequest, "ListOffsets", 5..=5, &[I32, Rows(&[Text, Rows(&[I32, I16, I64, I64, I32])])];
    DescribeConfigsRequest, "DescribeConfigs", 2..=2, &[I32, Rows(&[I16, Text, I8, Text, Rows(CONFIG)])];
    FindCoordinatorRequest, "FindCoordinator", 2..=2, &[I32, I16, Text, I32, Text, I32];
    ListGroupsRequest, "ListGroups", 4..=4, &[I32, I16, Rows(&[Text, Text, Text])];
    OffsetFetchRequest, "OffsetFetch", 7..=7, &[I32, Rows(&[Text, Rows(&[I32, I64, I32, Text, I16])]), I16];
    OffsetCommitRequest, "OffsetCommit", 7..=7, &[I32, Rows(&[Text, Rows(&[I32, I16])])];
    DescribeShareGroupOffsetsRequest, "DescribeShareGroupOffsets", 0..=1, &[I32, Rows(&[Text, Rows(SHARE_TOPIC), I16, Text])];
    DescribeAclsRequest, "DescribeAcls", 1..=1, &[I32, I16, Text, Rows(&[I8, Text, I8, Rows(&[Text, Text, I8, I8])])];
}

#[cfg(test)]
mod tests {
    use bytes::{BufMut, Bytes, BytesMut};
    use kafka_protocol::messages::fetch_response::{
        AbortedTransaction, FetchableTopicResponse, PartitionData,
    };
    use kafka_protocol::messages::metadata_response::{
        MetadataResponseBroker, MetadataResponsePartition, MetadataResponseTopic,
    };
    use kafka_protocol::messages::{FetchResponse, MetadataResponse};
    use kafka_protocol::protocol::{Encodable, HeaderVersion};

    use super::*;
    use crate::source::connection::decode;

    fn encoded<A: Api>(response: &A::Response, version: i16) -> Bytes {
        let mut bytes = BytesMut::new();
        bytes.put_bytes(0, A::Response::header_version(version) as usize);
        response.encode(&mut bytes, version).unwrap();
        bytes.freeze()
    }

    fn fetched() -> FetchResponse {
        let partition = PartitionData::default()
            .with_aborted_transactions(Some(vec![AbortedTransaction::default()]))
            .with_records(Some(Bytes::from_static(b"batches")));
        FetchResponse::default()
            .with_responses(vec![FetchableTopicResponse::default().with_partitions(vec![partition])])
    }

    fn metadata() -> MetadataResponse {
        let partition = MetadataResponsePartition::default().with_replica_nodes(vec![1.into(), 2.into()]);
        MetadataResponse::default()
            .with_brokers(vec![MetadataResponseBroker::default().with_host("kafka".into())])
            .with_topics(vec![MetadataResponseTopic::default().with_partitions(vec![partition])])
    }

    /// The tests against Kafka use the highest versions.
    #[test]
    fn the_layouts_fit_the_older_versions_too() {
        for version in FetchRequest::USED {
            let bytes = encoded::<FetchRequest>(&fetched(), version);
            assert_eq!(decode::<FetchRequest>(bytes, version), Ok(fetched()), "{version}");
        }
        for version in MetadataRequest::USED {
            let bytes = encoded::<MetadataRequest>(&metadata(), version);
            assert_eq!(decode::<MetadataRequest>(bytes, version), Ok(metadata()), "{version}");
        }
    }

    /// A count that got past the guard would end the test with a failed allocation.
    #[test]
    fn a_response_that_claims_a_huge_list_anywhere_is_refused_or_harmless() {
        fn corrupt<A: Api>(response: &A::Response) -> usize {
            let mut refused = 0;
            for version in A::USED {
                let whole = encoded::<A>(response, version);
                for at in 0..whole.len() {
                    for huge in [&[0x7f, 0xff, 0xff, 0xff][..], &[0xff, 0xff, 0xff, 0xff, 0x0f]] {
                        let bytes =
                            [&whole[..at], huge, &whole[(at + huge.len()).min(whole.len())..]].concat();
                        refused += usize::from(decode::<A>(bytes.into(), version).is_err());
                    }
                }
            }
            refused
        }
        assert!(corrupt::<FetchRequest>(&fetched()) > 0);
        assert!(corrupt::<MetadataRequest>(&metadata()) > 0);
    }
}

//! Groups and their offsets. The coordinator decides everything; any broker forwards to it.

mod admin;
mod classic;
mod consumer;
mod offsets;
mod share;
mod share_offsets;

use std::collections::HashSet;

use anabranch_api::internal::MemberIdentity;
use anabranch_api::{ErrorCode, Result};
use anabranch_cluster::security::Resource;
use futures_util::{StreamExt, stream};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{
    AlterShareGroupOffsetsRequest, ConsumerGroupDescribeRequest, ConsumerGroupHeartbeatRequest,
    DeleteGroupsRequest, DeleteShareGroupOffsetsRequest, DescribeGroupsRequest,
    DescribeShareGroupOffsetsRequest, FindCoordinatorRequest, GroupId, HeartbeatRequest, JoinGroupRequest,
    LeaveGroupRequest, ListGroupsRequest, OffsetCommitRequest, OffsetDeleteRequest, OffsetFetchRequest,
    ShareGroupDescribeRequest, ShareGroupHeartbeatRequest, SyncGroupRequest,
};
use kafka_protocol::protocol::StrBytes;

use self::admin::{delete_groups, find_coordinator, list_groups};
use self::classic::{describe_groups, heartbeat, join_group, leave_group, sync_group};
use self::consumer::{consumer_describe, consumer_heartbeat};
use self::offsets::{commit_offsets, delete_offsets, fetch_offsets};
pub(crate) use self::offsets::{committed, earlier_refusal, partition_refusal};
pub(crate) use self::share::check_share_member_id;
use self::share::{share_describe, share_heartbeat};
use self::share_offsets::{alter_share_offsets, delete_share_offsets, describe_share_offsets};
use crate::apis::{Api, api};
use crate::call::Call;
use crate::shape::Shape::{self, Blob, FewRows, List, Rows, Since, Text, Until};
use crate::shape::{BOOL, I8, I32, I64, UUID};

const FIND: &[Shape] = &[Until(3, &Text), Since(1, &I8), Since(4, &List(&Text))];
const JOIN: &[Shape] =
    &[Text, I32, Since(1, &I32), Text, Since(5, &Text), Text, Rows(&[Text, Blob]), Since(8, &Text)];
const SYNC: &[Shape] =
    &[Text, I32, Text, Since(3, &Text), Since(5, &Text), Since(5, &Text), Rows(&[Text, Blob])];
const LEAVE: &[Shape] = &[Text, Until(2, &Text), Since(3, &Rows(&[Text, Text, Since(5, &Text)]))];
const CONSUMER_HEARTBEAT: &[Shape] =
    &[Text, Text, I32, Text, Text, I32, List(&Text), Since(1, &Text), Text, Rows(&[UUID, List(&I32)])];
const COMMITTED: Shape = Rows(&[Text, Rows(&[I32, I64, Since(6, &I32), Text])]);
const COMMIT: &[Shape] = &[Text, I32, Text, Since(7, &Text), Until(4, &I64), COMMITTED];
const PARTITIONS: Shape = Rows(&[Text, List(&I32)]);
const FETCH: &[Shape] = &[
    Until(7, &Text),
    Until(7, &PARTITIONS),
    Since(8, &FewRows(&[Text, Since(9, &Text), Since(9, &I32), PARTITIONS])),
    Since(7, &BOOL),
];
const SHARE_HEARTBEAT: &[Shape] = &[Text, Text, I32, Text, List(&Text)];
const DESCRIBE_SHARE: &[Shape] = &[FewRows(&[Text, PARTITIONS])];
const ALTER_SHARE: &[Shape] = &[Text, Rows(&[Text, Rows(&[I32, I64])])];
const DELETE_SHARE: &[Shape] = &[Text, Rows(&[Text])];

pub(crate) const APIS: &[Api] = &[
    api!(FindCoordinator, FindCoordinatorRequest, 0..=6, FIND, find_coordinator),
    api!(JoinGroup, JoinGroupRequest, 0..=9, JOIN, join_group),
    api!(SyncGroup, SyncGroupRequest, 0..=5, SYNC, sync_group),
    api!(Heartbeat, HeartbeatRequest, 0..=4, &[Text, I32, Text, Since(3, &Text)], heartbeat),
    api!(LeaveGroup, LeaveGroupRequest, 0..=5, LEAVE, leave_group),
    api!(DescribeGroups, DescribeGroupsRequest, 0..=6, &[List(&Text), Since(3, &BOOL)], describe_groups),
    api!(
        ConsumerGroupHeartbeat,
        ConsumerGroupHeartbeatRequest,
        0..=1,
        CONSUMER_HEARTBEAT,
        consumer_heartbeat
    ),
    api!(ConsumerGroupDescribe, ConsumerGroupDescribeRequest, 0..=1, &[List(&Text), BOOL], consumer_describe),
    api!(OffsetCommit, OffsetCommitRequest, 2..=9, COMMIT, commit_offsets),
    api!(OffsetFetch, OffsetFetchRequest, 1..=9, FETCH, fetch_offsets),
    api!(OffsetDelete, OffsetDeleteRequest, 0..=0, &[Text, Rows(&[Text, Rows(&[I32])])], delete_offsets),
    api!(
        ListGroups,
        ListGroupsRequest,
        0..=5,
        &[Since(4, &List(&Text)), Since(5, &List(&Text))],
        list_groups
    ),
    api!(DeleteGroups, DeleteGroupsRequest, 0..=2, &[List(&Text)], delete_groups),
    api!(ShareGroupHeartbeat, ShareGroupHeartbeatRequest, 1..=1, SHARE_HEARTBEAT, share_heartbeat),
    api!(ShareGroupDescribe, ShareGroupDescribeRequest, 1..=1, &[List(&Text), BOOL], share_describe),
    api!(
        DescribeShareGroupOffsets,
        DescribeShareGroupOffsetsRequest,
        0..=1,
        DESCRIBE_SHARE,
        describe_share_offsets
    ),
    api!(AlterShareGroupOffsets, AlterShareGroupOffsetsRequest, 0..=0, ALTER_SHARE, alter_share_offsets),
    api!(DeleteShareGroupOffsets, DeleteShareGroupOffsetsRequest, 0..=0, DELETE_SHARE, delete_share_offsets),
];

const OPERATIONS_NOT_ASKED: i32 = i32::MIN;
/// How many of a request's groups are with their coordinators at a time.
const CALLS_IN_FLIGHT: usize = 16;

/// Kafka's code for an error about a group.
pub(crate) fn code(error: ErrorCode) -> i16 {
    use ResponseError as Kafka;
    let kafka = match error {
        ErrorCode::InvalidGroup => Kafka::InvalidGroupId,
        ErrorCode::UnknownGroup => Kafka::GroupIdNotFound,
        ErrorCode::GroupNotEmpty => Kafka::NonEmptyGroup,
        ErrorCode::GroupFull => Kafka::GroupMaxSizeReached,
        ErrorCode::InconsistentGroupProtocol => Kafka::InconsistentGroupProtocol,
        ErrorCode::InvalidSessionTimeout => Kafka::InvalidSessionTimeout,
        ErrorCode::InvalidPattern => Kafka::InvalidRegularExpression,
        ErrorCode::UnsupportedAssignor => Kafka::UnsupportedAssignor,
        ErrorCode::MemberFenced => Kafka::UnknownMemberId,
        ErrorCode::InstanceFenced => Kafka::FencedInstanceId,
        ErrorCode::InstanceInUse => Kafka::UnreleasedInstanceId,
        ErrorCode::RebalanceInProgress => Kafka::RebalanceInProgress,
        ErrorCode::StaleGeneration => Kafka::IllegalGeneration,
        ErrorCode::StaleMemberEpoch => Kafka::StaleMemberEpoch,
        ErrorCode::OffsetMetadataTooLarge => Kafka::OffsetMetadataTooLarge,
        ErrorCode::InvalidTopic | ErrorCode::UnknownTopic | ErrorCode::UnknownPartition => {
            Kafka::UnknownTopicOrPartition
        }
        ErrorCode::InvalidRequest => Kafka::InvalidRequest,
        ErrorCode::Unsupported => Kafka::UnsupportedVersion,
        ErrorCode::NotAllowed | ErrorCode::GroupNotAuthorized | ErrorCode::Unauthenticated => {
            Kafka::GroupAuthorizationFailed
        }
        ErrorCode::TopicNotAuthorized => Kafka::TopicAuthorizationFailed,
        ErrorCode::TransactionalIdNotAuthorized => Kafka::TransactionalIdAuthorizationFailed,
        ErrorCode::CoordinatorLoading => Kafka::CoordinatorLoadInProgress,
        // Of Kafka's codes for a lost coordinator, this is the one that every client retries, whatever it asked.
        other if other.is_retriable() => Kafka::NotCoordinator,
        _ => Kafka::UnknownServerError,
    };
    kafka.code()
}

fn code_of<T>(outcome: &Result<T>) -> i16 {
    outcome.as_ref().map_or_else(|error| code(error.code()), |_| 0)
}

pub(crate) fn identity(member_id: &StrBytes, instance_id: &Option<StrBytes>) -> MemberIdentity {
    MemberIdentity {
        member_id: member_id.to_string(),
        instance_id: instance_id.as_deref().unwrap_or("").to_owned(),
    }
}

/// Where we have an empty string, Kafka has null.
fn nullable(text: String) -> Option<StrBytes> {
    (!text.is_empty()).then(|| text.into())
}

fn operations(call: &Call, group: &str, asked: bool) -> i32 {
    if asked {
        call.image().allowed_operations(&call.caller, Resource::Group(group))
    } else {
        OPERATIONS_NOT_ASKED
    }
}

/// Makes a call for each group, in order. A group that is named twice is answered once, so that a small request
/// cannot ask for many copies of a large group.
async fn for_each_group<Req, Res, F>(
    asked: impl IntoIterator<Item = (GroupId, Req)>,
    call: impl Fn(String, Req) -> F,
) -> Vec<(GroupId, Result<Res>)>
where
    F: Future<Output = Result<Res>>,
{
    let mut seen = HashSet::new();
    let mut calls = Vec::new();
    for (group, request) in asked {
        if seen.insert(group.clone()) {
            calls.push((group, request));
        }
    }
    let calls = stream::iter(calls).map(|(group, request)| {
        let answer = call(group.to_string(), request);
        async move { (group, answer.await) }
    });
    calls.buffered(CALLS_IN_FLIGHT).collect().await
}

//! The classic protocol: JoinGroup, SyncGroup, Heartbeat, LeaveGroup and DescribeGroups.

use anabranch_api::internal::{
    ClassicMember, ClassicProtocol, DescribeClassicRequest, DescribeClassicResponse, HeartbeatClassicRequest,
    JoinClassicRequest, LeaveClassicRequest, SyncClassicRequest,
};
use anabranch_api::{Error, ErrorCode};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_groups_response::{DescribedGroup, DescribedGroupMember};
use kafka_protocol::messages::join_group_response::JoinGroupResponseMember;
use kafka_protocol::messages::leave_group_response::MemberResponse;
use kafka_protocol::messages::{
    DescribeGroupsRequest, DescribeGroupsResponse, HeartbeatRequest, HeartbeatResponse, JoinGroupRequest,
    JoinGroupResponse, LeaveGroupRequest, LeaveGroupResponse, SyncGroupRequest, SyncGroupResponse,
};
use kafka_protocol::protocol::StrBytes;

use super::admin::state_name;
use super::{code, for_each_group, identity, nullable, operations};
use crate::call::{Call, message};

pub(super) async fn join_group(call: &Call, request: JoinGroupRequest) -> JoinGroupResponse {
    let protocols = request.protocols.into_iter();
    let join = JoinClassicRequest {
        group: request.group_id.to_string(),
        member: Some(identity(&request.member_id, &request.group_instance_id)),
        session_timeout_ms: request.session_timeout_ms,
        rebalance_timeout_ms: if call.version == 0 {
            request.session_timeout_ms
        } else {
            request.rebalance_timeout_ms
        },
        protocol_type: request.protocol_type.to_string(),
        protocols: protocols
            .map(|one| ClassicProtocol { name: one.name.to_string(), metadata: one.metadata })
            .collect(),
        reason: request.reason.as_deref().unwrap_or("").to_owned(),
        takes_id_first: call.version >= 4,
        can_skip_assignment: call.version >= 9,
    };
    let response = JoinGroupResponse::default().with_protocol_name((call.version < 7).then(StrBytes::new));
    let joined = match call.gateway.join_classic(&call.caller, join).await {
        Ok(joined) => joined,
        Err(error) => return response.with_error_code(code(error.code())).with_member_id(request.member_id),
    };
    let response = response.with_member_id(joined.member_id.into());
    if joined.id_only {
        return response.with_error_code(ResponseError::MemberIdRequired.code());
    }
    let member = |member: ClassicMember| {
        let shown = JoinGroupResponseMember::default().with_member_id(member.member_id.into());
        shown.with_group_instance_id(nullable(member.instance_id)).with_metadata(member.metadata)
    };
    response
        .with_generation_id(joined.generation)
        .with_protocol_type(Some(joined.protocol_type.into()))
        .with_protocol_name(Some(joined.protocol.into()))
        .with_leader(joined.leader.into())
        .with_skip_assignment(joined.skip_assignment)
        .with_members(joined.members.into_iter().map(member).collect())
}

/// Kafka never answers a sync or a heartbeat with "loading", and clients take that as fatal there.
fn member_code(error: &Error) -> i16 {
    match error.code() {
        ErrorCode::CoordinatorLoading => ResponseError::NotCoordinator.code(),
        other => code(other),
    }
}

pub(super) async fn sync_group(call: &Call, request: SyncGroupRequest) -> SyncGroupResponse {
    let sync = SyncClassicRequest {
        group: request.group_id.to_string(),
        member: Some(identity(&request.member_id, &request.group_instance_id)),
        generation: request.generation_id,
        protocol_type: request.protocol_type.map(|name| name.to_string()),
        protocol: request.protocol_name.map(|name| name.to_string()),
        assignments: request
            .assignments
            .into_iter()
            .map(|one| (one.member_id.to_string(), one.assignment))
            .collect(),
    };
    match call.gateway.sync_classic(&call.caller, sync).await {
        Ok(synced) => SyncGroupResponse::default()
            .with_protocol_type(Some(synced.protocol_type.into()))
            .with_protocol_name(Some(synced.protocol.into()))
            .with_assignment(synced.assignment),
        Err(error) => SyncGroupResponse::default().with_error_code(member_code(&error)),
    }
}

pub(super) async fn heartbeat(call: &Call, request: HeartbeatRequest) -> HeartbeatResponse {
    let beat = HeartbeatClassicRequest {
        group: request.group_id.to_string(),
        member: Some(identity(&request.member_id, &request.group_instance_id)),
        generation: request.generation_id,
    };
    let outcome = call.gateway.heartbeat_classic(&call.caller, beat).await;
    HeartbeatResponse::default().with_error_code(outcome.err().as_ref().map_or(0, member_code))
}

pub(super) async fn leave_group(call: &Call, request: LeaveGroupRequest) -> LeaveGroupResponse {
    let members = match call.version {
        ..3 => vec![identity(&request.member_id, &None)],
        _ => request.members.iter().map(|one| identity(&one.member_id, &one.group_instance_id)).collect(),
    };
    let leave = LeaveClassicRequest { group: request.group_id.to_string(), members };
    let left = match call.gateway.leave_classic(&call.caller, leave).await {
        Ok(left) => left,
        Err(error) => return LeaveGroupResponse::default().with_error_code(code(error.code())),
    };
    let code_at = |place| left.get_refused(place).map_or(0, code);
    if call.version < 3 {
        return LeaveGroupResponse::default().with_error_code(code_at(0));
    }
    let members = (0..).zip(request.members).map(|(place, one)| {
        let response = MemberResponse::default().with_member_id(one.member_id);
        response.with_group_instance_id(one.group_instance_id).with_error_code(code_at(place))
    });
    LeaveGroupResponse::default().with_members(members.collect())
}

pub(super) async fn describe_groups(call: &Call, request: DescribeGroupsRequest) -> DescribeGroupsResponse {
    let outcomes = for_each_group(request.groups.into_iter().map(|group| (group, ())), |group, ()| {
        call.gateway.describe_classic(&call.caller, DescribeClassicRequest { group })
    });
    let groups = outcomes.await.into_iter().map(|(group, outcome)| {
        let mut described = outcome.map_or_else(|error| undescribed(&error, call.version), describe);
        if described.error_code == 0 {
            described.authorized_operations = operations(call, &group, request.include_authorized_operations);
        }
        described.with_group_id(group)
    });
    DescribeGroupsResponse::default().with_groups(groups.collect())
}

fn describe(group: DescribeClassicResponse) -> DescribedGroup {
    let member = |member: ClassicMember| {
        DescribedGroupMember::default()
            .with_member_id(member.member_id.into())
            .with_group_instance_id(nullable(member.instance_id))
            .with_client_id(member.client_id.into())
            .with_client_host(format!("/{}", member.host).into())
            .with_member_metadata(member.metadata)
            .with_member_assignment(member.assignment)
    };
    DescribedGroup::default()
        .with_group_state(state_name(group.state()).into())
        .with_protocol_type(group.protocol_type.into())
        .with_protocol_data(group.protocol.into())
        .with_members(group.members.into_iter().map(member).collect())
}

/// A group that is not there, or not classic, is dead. From version 6 that is an error too.
fn undescribed(error: &Error, version: i16) -> DescribedGroup {
    let is_unknown = error.code() == ErrorCode::UnknownGroup;
    DescribedGroup::default()
        .with_group_state(if is_unknown { "Dead" } else { "" }.into())
        .with_error_code(if is_unknown && version < 6 { 0 } else { code(error.code()) })
        .with_error_message(message(error).filter(|_| version >= 6))
}

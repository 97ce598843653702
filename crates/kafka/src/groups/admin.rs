//! Finding, listing and deleting groups of either type.

use std::collections::HashSet;

use anabranch_api::v1::{DeleteGroupRequest, GroupState, GroupSummary, GroupType};
use anabranch_api::{ErrorCode, NodeId};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::delete_groups_response::DeletableGroupResult;
use kafka_protocol::messages::find_coordinator_response::Coordinator;
use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::messages::{
    BrokerId, DeleteGroupsRequest, DeleteGroupsResponse, FindCoordinatorRequest, FindCoordinatorResponse,
    GroupId, ListGroupsRequest, ListGroupsResponse,
};
use kafka_protocol::protocol::StrBytes;

use super::{code, code_of, for_each_group};
use crate::call::{Call, Endpoint, message};
use crate::errors::Refusal;

const GROUP_KEY: i8 = 0;
const TRANSACTION_KEY: i8 = 1;

pub(super) async fn find_coordinator(
    call: &Call,
    request: FindCoordinatorRequest,
) -> FindCoordinatorResponse {
    let find = |key: StrBytes| {
        let found = advertised_coordinator(call, request.key_type, &key);
        let (error_code, error_message) = Refusal::of(&found);
        let (id, host, port) =
            found.map_or((BrokerId(-1), StrBytes::new(), -1), |at| (at.id, at.host, at.port));
        let coordinator =
            Coordinator::default().with_key(key).with_node_id(id).with_host(host).with_port(port);
        coordinator.with_error_code(error_code).with_error_message(error_message)
    };
    let response = FindCoordinatorResponse::default();
    if call.version >= 4 {
        return response.with_coordinators(request.coordinator_keys.into_iter().map(find).collect());
    }
    let Coordinator { node_id, host, port, error_code, error_message, .. } = find(request.key);
    let response = response.with_node_id(node_id).with_host(host).with_port(port);
    response.with_error_code(error_code).with_error_message(error_message)
}

fn advertised_coordinator(call: &Call, key_type: i8, key: &str) -> Result<Endpoint, Refusal> {
    let broker = match key_type {
        GROUP_KEY => call.gateway.find_coordinator(&call.caller, &call.network, key),
        TRANSACTION_KEY => call.gateway.find_transaction_coordinator(&call.caller, &call.network, key),
        _ => {
            return Err(Refusal::new(
                ResponseError::InvalidRequest,
                "only groups and transactions have coordinators",
            ));
        }
    };
    let broker =
        broker.map_err(|error| Refusal { code: lookup_code(error.code()), message: message(&error) })?;
    call.endpoint(&call.image(), NodeId(broker.id)).ok_or(ResponseError::CoordinatorNotAvailable.into())
}

/// For the calls that any broker takes in Kafka too, and which it is thus never the wrong broker for.
fn lookup_code(error: ErrorCode) -> i16 {
    match code(error) {
        code if code == ResponseError::NotCoordinator.code() => ResponseError::CoordinatorNotAvailable.code(),
        code => code,
    }
}

pub(super) fn state_name(state: GroupState) -> &'static str {
    match state {
        GroupState::Empty => "Empty",
        GroupState::Reconciling => "Reconciling",
        GroupState::Stable => "Stable",
        GroupState::PreparingRebalance => "PreparingRebalance",
        GroupState::CompletingRebalance => "CompletingRebalance",
        GroupState::Unspecified => "Unknown",
    }
}

fn type_name(kind: GroupType) -> &'static str {
    match kind {
        GroupType::Consumer => "consumer",
        GroupType::Classic => "classic",
        GroupType::Share => "share",
        GroupType::Unspecified => "unknown",
    }
}

/// Clients ask every broker and add up the answers, so each lists only the groups that it stands in for.
pub(super) async fn list_groups(call: &Call, request: ListGroupsRequest) -> ListGroupsResponse {
    let groups = match call.gateway.list_groups_here(&call.caller, &call.network).await {
        Ok(listed) => listed.groups,
        Err(error) => return ListGroupsResponse::default().with_error_code(lookup_code(error.code())),
    };
    let lowered =
        |names: &[StrBytes]| -> HashSet<_> { names.iter().map(|name| name.trim().to_lowercase()).collect() };
    let states = lowered(&request.states_filter);
    let types = lowered(&request.types_filter);
    let passes =
        |filter: &HashSet<String>, name: &str| filter.is_empty() || filter.contains(&name.to_lowercase());
    let listed = |summary: GroupSummary| {
        let state = state_name(summary.state());
        let kind = type_name(summary.r#type());
        let group = ListedGroup::default().with_group_id(GroupId(summary.group.into()));
        let group = group.with_protocol_type(summary.protocol_type.into());
        (passes(&states, state) && passes(&types, kind))
            .then(|| group.with_group_state(state.into()).with_group_type(kind.into()))
    };
    ListGroupsResponse::default().with_groups(groups.into_iter().filter_map(listed).collect())
}

pub(super) async fn delete_groups(call: &Call, request: DeleteGroupsRequest) -> DeleteGroupsResponse {
    let deleted = for_each_group(request.groups_names.into_iter().map(|group| (group, ())), |group, ()| {
        call.gateway.delete_group(&call.caller, DeleteGroupRequest { group, request_id: String::new() })
    });
    let result = |(group, outcome)| {
        DeletableGroupResult::default().with_group_id(group).with_error_code(code_of(&outcome))
    };
    DeleteGroupsResponse::default().with_results(deleted.await.into_iter().map(result).collect())
}

//! What each administrative request asks for, in the audit trail's words. Only the fields that are named here reach
//! the trail, so no password, verifier or key does.

use std::collections::BTreeMap;
use std::fmt::Display;

use anabranch_api::internal::UserEdit;
use anabranch_api::internal::alter_request::Request as Alteration;
use anabranch_api::internal::operate_request::Operation;
use anabranch_api::v1::config_resource::Resource as Configs;
use anabranch_api::v1::offset_reset::Target;
use anabranch_api::v1::offset_spec::Spec;
use anabranch_api::v1::{self, Acl, PartitionSelector};
use anabranch_cluster::security::Resource;
use anabranch_server::audit::resource_name;

#[derive(Debug)]
pub(crate) struct Action {
    pub(super) name: &'static str,
    pub(super) resource: String,
    pub(super) details: Vec<String>,
    /// Its details are `NAME=VALUE`, and a value is known to be no secret only once it has been accepted.
    pub(super) has_unchecked_values: bool,
}

impl Action {
    pub(crate) fn on(name: &'static str, resource: Resource<'_>) -> Self {
        Self { name, resource: resource_name(resource), details: Vec::new(), has_unchecked_values: false }
    }

    /// For a kind of resource that has no ACLs.
    pub(crate) fn on_other(name: &'static str, kind: &str, id: impl Display) -> Self {
        Self { resource: format!("{kind}:{id}"), ..Self::on(name, Resource::Cluster) }
    }

    pub(crate) fn with(mut self, name: &str, value: impl Display) -> Self {
        self.details.push(format!("{name}={value}"));
        self
    }

    pub(crate) fn with_optional(self, name: &str, value: Option<impl Display>) -> Self {
        value.into_iter().fold(self, |action, value| action.with(name, value))
    }

    pub(crate) fn with_details(mut self, details: impl IntoIterator<Item = String>) -> Self {
        self.details.extend(details);
        self
    }

    /// No partitions stand for all.
    pub(crate) fn with_topics(self, topics: &[v1::TopicPartitions]) -> Self {
        self.with_details(topics.iter().map(|one| partitions(&one.topic, &one.partitions)))
    }

    fn with_configs(self, set: &BTreeMap<String, impl Display>, unset: &[String]) -> Self {
        let set = set.iter().map(|(name, value)| format!("{name}={value}"));
        let details = set.chain(unset.iter().map(|name| format!("unset {name}")));
        Self { has_unchecked_values: true, ..self.with_details(details) }
    }

    fn with_selectors(self, selectors: &[PartitionSelector], all: bool) -> Self {
        let named = selectors.iter().map(|one| partitions(&one.topic, &one.partitions));
        self.with_details(named.chain(all.then(|| "all partitions".to_owned())))
    }

    /// `None` if it is only to be validated.
    pub(crate) fn of_alteration(alteration: &Alteration) -> Option<Self> {
        match alteration {
            Alteration::CreateTopic(request) => (!request.validate_only).then(|| {
                Self::on("CreateTopic", Resource::Topic(&request.name))
                    .with_optional("partitions", request.partitions)
                    .with_optional("replication-factor", request.replication_factor)
                    .with_optional("lanes-of", request.lanes.as_ref().map(|view| &view.source))
                    .with_configs(&request.configs, &[])
            }),
            Alteration::DeleteTopic(request) => Some(Self::on("DeleteTopic", Resource::Topic(&request.name))),
            Alteration::AddPartitions(request) => (!request.validate_only).then(|| {
                Self::on("AddPartitions", Resource::Topic(&request.topic))
                    .with("partitions", request.total_partitions)
            }),
            Alteration::AlterConfigs(request) => (!request.validate_only).then(|| alter_configs(request)),
            Alteration::EditUser(edit) => Some(edit_user(edit)),
            Alteration::EditAcls(edit) => {
                let name = if edit.add.is_empty() { "DeleteAcls" } else { "CreateAcls" };
                Some(
                    Self::on(name, Resource::Cluster)
                        .with_details(edit.add.iter().chain(&edit.remove).map(acl)),
                )
            }
            Alteration::EditQuota(edit) => {
                edit.change.as_ref().filter(|change| !change.validate_only).map(alter_quota)
            }
            Alteration::SetAuthentication(request) => {
                Some(Self::on("SetAuthentication", Resource::Cluster).with("required", request.required))
            }
            Alteration::EditMirror(edit) => Some(Self::on_mirror("AlterMirror", &edit.name)),
        }
    }

    /// `None` if it is only to be validated.
    pub(crate) fn of_operation(operation: &Operation) -> Option<Self> {
        let on_cluster = |name| Self::on(name, Resource::Cluster);
        let on_broker = |name, id: Option<i32>| Self::on_other(name, "Broker", id.unwrap_or(-1));
        match operation {
            Operation::MoveReplicas(request) => {
                let one =
                    |one: &v1::ReplicaMove| format!("{}-{} to {:?}", one.topic, one.partition, one.replicas);
                Some(on_cluster("MoveReplicas").with_details(request.moves.iter().map(one)))
            }
            Operation::CancelMoves(request) => {
                Some(on_cluster("CancelMoves").with_selectors(&request.selectors, request.all))
            }
            Operation::BalanceReplicas(request) => {
                (!request.validate_only).then(|| on_cluster("BalanceReplicas"))
            }
            Operation::ElectLeaders(request) => {
                let election =
                    on_cluster("ElectLeaders").with("type", format_args!("{:?}", request.r#type()));
                Some(election.with_selectors(&request.selectors, request.all))
            }
            Operation::DrainBroker(request) => Some(on_broker("DrainBroker", request.broker_id)),
            Operation::UndrainBroker(request) => Some(on_broker("UndrainBroker", request.broker_id)),
            Operation::RemoveBroker(request) => Some(on_broker("RemoveBroker", request.broker_id)),
            Operation::AcceptDiskLoss(request) => {
                (!request.validate_only).then(|| on_broker("AcceptDiskLoss", request.broker_id))
            }
            Operation::FinishRestore(request) => {
                (!request.validate_only).then(|| on_cluster("FinishRestore"))
            }
        }
    }

    /// `None` for a dry run.
    pub(crate) fn of_reset(request: &v1::ResetOffsetsRequest) -> Option<Self> {
        let one = |reset: &v1::OffsetReset| {
            let named = reset.partitions.as_ref().filter(|named| !named.topic.is_empty());
            let which = named
                .map_or_else(|| "all topics".to_owned(), |named| partitions(&named.topic, &named.partitions));
            format!("{which} {}", reset.target.as_ref().map(target).unwrap_or_default())
        };
        let action = || {
            Self::on("ResetOffsets", Resource::Group(&request.group))
                .with_details(request.resets.iter().map(one))
        };
        (!request.dry_run).then(action)
    }

    pub(crate) fn on_mirror(name: &'static str, mirror: &str) -> Self {
        Self::on_other(name, "Mirror", mirror)
    }

    pub(crate) fn with_mirror(
        self,
        source: Option<&v1::MirrorSource>,
        settings: Option<&v1::MirrorSettings>,
    ) -> Self {
        let settings = settings.cloned().unwrap_or_default();
        let action = self
            .with_optional("source", source.map(|source| &source.bootstrap_servers))
            .with_optional("topics", settings.topics)
            .with_optional("exclude-topics", settings.exclude_topics)
            .with_optional("groups", settings.groups)
            .with_optional("acls", settings.acls)
            .with_optional("max-bytes-per-second", settings.max_bytes_per_second)
            .with_optional("replication-factor", settings.replication_factor);
        Self { has_unchecked_values: true, ..action }
    }
}

fn partitions(topic: &str, indexes: &[i32]) -> String {
    if indexes.is_empty() { topic.to_owned() } else { format!("{topic} {indexes:?}") }
}

fn alter_configs(request: &v1::AlterConfigsRequest) -> Action {
    const NAME: &str = "AlterConfigs";
    let action = match request.resource.as_ref().and_then(|named| named.resource.as_ref()) {
        Some(Configs::Topic(name)) => Action::on(NAME, Resource::Topic(name)),
        Some(Configs::Group(name)) => Action::on(NAME, Resource::Group(name)),
        Some(Configs::Broker(id)) => Action::on_other(NAME, "Broker", id),
        Some(Configs::Cluster(_)) | None => Action::on(NAME, Resource::Cluster),
    };
    let others = request.unset_others.then(|| "unset all others".to_owned());
    action.with_configs(&request.set, &request.unset).with_details(others)
}

/// Kafka's API does not say whether the user is new.
fn edit_user(edit: &UserEdit) -> Action {
    let name = match edit.exists {
        Some(false) => "CreateUser",
        _ if !edit.set.is_empty() => "SetPassword",
        _ if edit.unset_others => "DeleteUser",
        _ => "DeleteCredentials",
    };
    let removed = edit.unset().map(|mechanism| format!("unset {mechanism:?}"));
    Action::on_other(name, "User", &edit.name).with_details(removed)
}

fn acl(acl: &Acl) -> String {
    let Acl { principal, host, resource_name, .. } = acl;
    let right = format!("{:?} {principal} from {host} to {:?}", acl.permission(), acl.operation());
    format!("{right} on {:?} {:?}:{resource_name}", acl.pattern_type(), acl.resource_type())
}

fn alter_quota(change: &v1::AlterQuotaRequest) -> Action {
    let entity = change.entity.clone().unwrap_or_default();
    let or_default = |name: String| if name.is_empty() { "<default>".to_owned() } else { name };
    let action = Action::on("AlterQuota", Resource::Cluster)
        .with_optional("user", entity.user.map(or_default))
        .with_optional("client-id", entity.client_id.map(or_default));
    Action { has_unchecked_values: false, ..action.with_configs(&change.set, &change.unset) }
}

fn target(target: &Target) -> String {
    match target {
        Target::Spec(v1::OffsetSpec { spec }) => match spec {
            Some(Spec::Earliest(_)) => "to earliest".to_owned(),
            Some(Spec::Latest(_)) => "to latest".to_owned(),
            Some(Spec::Stable(_)) => "to the last stable offset".to_owned(),
            Some(Spec::TimestampMs(ms)) => format!("to the time {ms}"),
            None => String::new(),
        },
        Target::Offset(offset) => format!("to offset {offset}"),
        Target::ShiftBy(count) => format!("shifted by {count}"),
        Target::Current(_) => "to current".to_owned(),
        Target::FromTopic(topic) => format!("from the topic {topic}"),
        Target::Skip(offset) => format!("past offset {offset}"),
    }
}

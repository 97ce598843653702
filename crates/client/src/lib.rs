//! Connections to an Anabranch cluster, and its admin API. The producer and consumer SDKs are built on a [`Client`].
//!
//! ```no_run
//! use anabranch_client::{Client, NewTopic};
//!
//! # async fn example() -> anabranch_client::Result<()> {
//! let client = Client::connect("localhost:9092").await?;
//! client.create_topic(NewTopic::new("orders").partitions(3)).await?;
//! for topic in client.list_topics().await? {
//!     println!("{} has {} partitions", topic.name, topic.partitions);
//! }
//! # Ok(()) }
//! ```
//!
//! Each call goes to any broker that answers, and is retried while that is safe and can help, up to the
//! client's request timeout.

#![warn(missing_docs)]

mod builder;
mod cluster;
mod connections;
mod groups;
mod mirrors;
#[doc(hidden)]
pub mod routing;
mod schemas;
#[doc(hidden)]
pub mod scram;
mod security;
mod tls;
mod tokens;
mod topics;
mod transactions;

#[doc(hidden)]
pub use anabranch_api::REDRIVE_GROUP_PREFIX;
pub use anabranch_api::v1::{
    Acl, AclOperation, AilingPartition, AilingPartitions, AutomaticMoves, Broker, BrokerStatus, BucketStatus,
    ChangedPartition, CommittedOffset, ConfigEntry, ConfigSource, ConfigSynonym, CoordinatorStatus,
    Credential, DescribeCallerResponse as CallerDescription, DescribeClusterResponse as ClusterDescription,
    DescribeGroupResponse as GroupDescription, DescribeMirrorResponse as MirrorStatus,
    DescribeStatusResponse as ClusterStatus, GetSchemaResponse as SchemaDescription, GroupMember, GroupState,
    GroupSummary, GroupType, LagHistory, LagSample, LaneView, ListMovesResponse as Moves, MetadataNodeState,
    MetadataNodeStatus, Mirror, MirrorState, MirroredGroup, MirroredPartition, MirroredTopic, MoveProgress,
    MoveReason, MovedOffset, Partition, PartitionChanges, PartitionLag, PatternType, Permission, PlannedMove,
    ProducerState, PromoteMirrorResponse as PromotionStep, QueueState, Quota, QuotaEntity, Rebalance,
    ReferencedSchema, RefusedPartition, ResetOffsetsResponse as ResetOutcome, ResourceType,
    ReturnGroupResponse as ReturnedGroup, ScramMechanism, Subject, SubjectVersion, Topic, TopicPartitions,
    TopicSummary, TopicWidth, Transaction as TransactionDescription, TransactionState,
    TransactionalProducer as ProducerIdentity, User, VersionRange,
};
pub use anabranch_api::{Error, ErrorCode, Result, TopicId};
pub use builder::ClientBuilder;
pub use cluster::PartitionScope;
pub use connections::Client;
pub use groups::{OffsetReset, ResetTarget, Selection};
pub use mirrors::{MirrorSettings, MirrorSource, Promotion};
pub use security::{AclSelection, NewAcl, QuotaChange};
pub use tls::Tls;
pub use tokens::ClientCredentials;
pub use topics::{ConfigChange, ConfigScope, FoundOffset, NewTopic, OffsetSpec};
pub use transactions::GroupOffsets;

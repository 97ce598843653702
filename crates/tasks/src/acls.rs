//! Which ACLs mean something. The cluster stores any, as Kafka's does, so its tools check.

use anabranch_client::AclOperation::{self, *};
use anabranch_client::ResourceType;

/// The name of the one resource of type cluster.
pub const CLUSTER_NAME: &str = "kafka-cluster";

/// Refuses an operation that nothing ever asks for on such a resource.
pub fn check_operation(kind: ResourceType, operation: AclOperation) -> Result<(), String> {
    let possible: &[_] = match kind {
        ResourceType::Topic => &[Read, Write, Create, Delete, Alter, Describe, DescribeConfigs, AlterConfigs],
        ResourceType::Group => &[Read, Delete, Describe, DescribeConfigs, AlterConfigs],
        ResourceType::TransactionalId => &[Write, Describe],
        _ => &[Create, Alter, Describe, ClusterAction, DescribeConfigs, AlterConfigs, IdempotentWrite],
    };
    if operation == All || possible.contains(&operation) {
        return Ok(());
    }
    Err(format!("{operation:?} is no operation on a resource of type {kind:?}; these are: {possible:?}"))
}

//! Anabranch's protobuf API: the generated gRPC stubs, topic ids, and errors with their retry class.
//!
//! Most programs want `anabranch-producer`, `anabranch-consumer` or `anabranch-client` instead.
//! Generated messages are `#[non_exhaustive]`, since they gain fields; build them with [`message!`].

mod error;
mod id;
mod secrets;

pub use error::{Error, Result};
pub use id::{NodeId, TopicId};
pub use v1::ErrorCode;

#[allow(clippy::all, missing_debug_implementations, unreachable_pub, rustdoc::all)]
mod generated {
    /// The public API, generated from `proto/anabranch/v1`.
    pub mod v1 {
        tonic::include_proto!("anabranch.v1");
    }

    #[cfg(feature = "internal")]
    pub mod internal {
        pub mod v1 {
            tonic::include_proto!("anabranch.internal.v1");
        }
    }
}

/// The service-to-service protocol. It promises nothing to other programs.
#[cfg(feature = "internal")]
#[doc(hidden)]
pub use generated::internal::v1 as internal;
pub use generated::v1;

/// The public API as an encoded `FileDescriptorSet`, for gRPC reflection.
pub const FILE_DESCRIPTOR_SET: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/public.bin"));

/// With a dead-letter topic's name, it names the group that remembers what has been redriven from that topic.
#[doc(hidden)]
pub const REDRIVE_GROUP_PREFIX: &str = "redrive.";

/// The internal topic that holds the audit trail, as one JSON object to a record.
pub const AUDIT_TOPIC: &str = "__anabranch_audit";

/// The internal topic that holds the schema registry's state.
pub const SCHEMAS_TOPIC: &str = "__anabranch_schemas";

/// Begins the metadata of a redrive's commit, which says which letters past the committed offset have been sent.
#[doc(hidden)]
pub const REDRIVE_METADATA_PREFIX: &str = "redrive/";

/// The public and the internal API as an encoded `FileDescriptorSet`.
#[cfg(feature = "internal")]
#[doc(hidden)]
pub const INTERNAL_FILE_DESCRIPTOR_SET: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/all.bin"));

/// Builds a generated message from the fields given, with the others at their defaults.
///
/// ```
/// use anabranch_api::{message, v1::CreateTopicRequest};
///
/// let name = "orders".to_owned();
/// let request = message!(CreateTopicRequest { name, partitions: Some(3) });
/// assert_eq!(request.replication_factor, None);
/// ```
#[macro_export]
macro_rules! message {
    ($($path:ident)::+ { $($field:ident $(: $value:expr)?),* $(,)? }) => {{
        #[allow(unused_mut)]
        let mut message = <$($path)::+ as ::core::default::Default>::default();
        $(message.$field = $crate::message!(@value $field $($value)?);)*
        message
    }};
    (@value $field:ident) => { $field };
    (@value $field:ident $value:expr) => { $value };
}

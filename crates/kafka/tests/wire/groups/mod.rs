//! Groups of both types, and their offsets.

mod admin;
mod classic;
mod consumer;
mod offsets;
mod transactions;

use anabranch_testkit::wire::groups::*;
use anabranch_testkit::wire::requests::{Topic, text};
use anabranch_testkit::{Wire, eventually};
use bytes::Bytes;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::StrBytes;

use crate::cluster::{InProcess, Target};

type Scene = GroupFixture<InProcess>;

//! Operators' tasks that the console and the command line both offer, without their presentation.

pub mod acls;
pub mod audit;
pub mod keys;
pub mod lag;
pub mod lanes;
pub mod queue;
pub mod redrive;
pub mod skip;
pub mod time;

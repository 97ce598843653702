//! Operators' tasks that the console and the command line both offer, without their presentation.

pub mod lanes;
pub mod redrive;
pub mod time;

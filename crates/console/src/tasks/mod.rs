//! What the console and the command line both do, without its presentation.

pub mod lanes;
pub mod redrive;
pub mod time;

#![allow(clippy::unwrap_used, reason = "these are tests")]

mod delivery;
mod histories;
mod rig;
mod stored;
mod waiting;

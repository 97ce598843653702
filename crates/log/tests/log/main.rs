//! The log store, from outside, mostly on the disk in memory.

mod compaction;
mod crashes;
mod damage;
mod faults;
mod following;
mod format;
mod fresh;
mod producers;
mod reading;
mod retention;
mod support;
mod threads;
mod transactions;

//! The log store, from outside, mostly on the disk in memory.

mod compaction;
mod crashes;
mod damage;
mod faults;
mod following;
mod format;
mod journal;
mod producers;
mod reading;
mod retention;
mod set_aside;
mod support;
mod sync_marks;
mod threads;
mod transactions;
mod zero_copy;

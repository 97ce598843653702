//! The topics that lately could not be created with the configs that were asked for.
//!
//! A program such as MirrorMaker only logs that refusal, and then writes to the topic. Were it created automatically, it
//! would have one partition and the default retention, and would lose records that it was meant to keep.

use std::collections::BTreeMap;
use std::time::Duration;

use anabranch_api::{Error, ErrorCode, Result};

/// MirrorMaker tries again every 10 minutes.
const REMEMBERED_FOR: Duration = Duration::from_secs(15 * 60);
const MAX_REMEMBERED: usize = 10_000;

#[derive(Debug, Default)]
pub(super) struct RefusedTopics {
    now: Duration,
    /// Each with when it is forgotten, and the refusal.
    by_name: BTreeMap<String, (Duration, Error)>,
}

impl RefusedTopics {
    pub(super) fn tick(&mut self, now: Duration) {
        self.now = now;
        self.by_name.retain(|_, (until, _)| *until > now);
    }

    /// Takes the outcome of a request to create the topic.
    pub(super) fn note(&mut self, name: &str, refusal: Option<&Error>) {
        let has_room = self.by_name.len() < MAX_REMEMBERED || self.by_name.contains_key(name);
        match refusal {
            None => _ = self.by_name.remove(name),
            Some(error) if error.code() == ErrorCode::InvalidConfig && has_room => {
                self.by_name.insert(name.to_owned(), (self.now + REMEMBERED_FOR, error.clone()));
            }
            Some(_) => {}
        }
    }

    pub(super) fn check_automatic_creation(&self, name: &str) -> Result<()> {
        let Some((_, refusal)) = self.by_name.get(name) else { return Ok(()) };
        let message = format!(
            "topic {name:?} does not exist, and is not created automatically, since creating it has just failed: {refusal}"
        );
        Err(Error::new(ErrorCode::UnknownTopic, message))
    }
}

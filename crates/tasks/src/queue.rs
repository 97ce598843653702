//! A share group's records, summed over its partitions, and what is wrong with them.

use anabranch_client::{GroupDescription, PartitionLag, QueueState};

/// What a share group has in all the partitions in which it has begun.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    /// Absent if it is known for no partition.
    pub waiting: Option<i64>,
    pub in_flight: i64,
    pub delayed: i64,
    pub blocked: i64,
    pub retried: i64,
    pub dead_lettered: i64,
    /// The age of the oldest unfinished record.
    pub oldest_ms: Option<i64>,
}

/// Something that an operator must know of a share group. Both texts are for people.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    pub title: String,
    pub advice: String,
}

fn queues(group: &GroupDescription) -> impl Iterator<Item = (&PartitionLag, &QueueState)> {
    group.partitions.iter().filter_map(|lag| Some((lag, lag.queue.as_ref()?)))
}

fn sum(group: &GroupDescription, figure: fn(&QueueState) -> i64) -> i64 {
    queues(group).map(|(_, queue)| figure(queue)).fold(0, i64::saturating_add)
}

pub fn totals(group: &GroupDescription) -> Totals {
    Totals {
        waiting: queues(group).filter_map(|(_, queue)| queue.waiting).reduce(i64::saturating_add),
        in_flight: sum(group, |queue| queue.in_flight),
        delayed: sum(group, |queue| queue.delayed),
        blocked: sum(group, |queue| queue.blocked),
        retried: sum(group, |queue| queue.retried),
        dead_lettered: sum(group, |queue| queue.dead_lettered),
        oldest_ms: queues(group).filter_map(|(lag, _)| lag.lag_ms).max(),
    }
}

fn records(count: i64) -> String {
    if count == 1 { "1 record".to_owned() } else { format!("{count} records") }
}

pub fn problems(group: &GroupDescription) -> Vec<Problem> {
    let mut problems = Vec::new();
    let mut add = |title, advice: &str| problems.push(Problem { title, advice: advice.to_owned() });
    if let Some((_, queue)) = queues(group).find(|(_, queue)| !queue.dead_letter_error.is_empty()) {
        let pending = records(sum(group, |queue| queue.dead_letters_pending));
        let advice =
            format!("They are kept, and tried again each second. The cause: {}.", queue.dead_letter_error);
        add(format!("{pending} cannot be dead-lettered"), &advice);
    }
    if let Some((lag, _)) = queues(group).find(|(_, queue)| queue.is_full) {
        let advice = "It has as many delayed and blocked records as its leader keeps track of. The records behind \
                      them wait until some are finished. There is a limit for each partition, and \
                      group.share.max.waiting.records for each broker.";
        add(format!("Records of {}-{} are delivered late", lag.topic, lag.partition), advice);
    }
    let expired = sum(group, |queue| queue.expired);
    if expired > 0 {
        let advice = "The topic's retention must be longer than the longest delay and backlog together.";
        add(format!("The topic deleted {} that the group had not finished", records(expired)), advice);
    }
    let discarded = sum(group, |queue| queue.discarded);
    if discarded > 0 {
        let advice = "They were rejected, or ran out of attempts. To keep such records, set the group's \
                      errors.deadletterqueue.topic.name.";
        add(format!("The group discarded {}", records(discarded)), advice);
    }
    problems
}

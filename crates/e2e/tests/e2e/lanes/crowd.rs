//! Many members of the group `g` under steady traffic, and the checks on what they were handed.

use std::collections::{BTreeSet, HashMap};
use std::ops::RangeInclusive;

use anabranch_client::{ConfigChange, ConfigScope, GroupState, OffsetReset, ResetTarget, Selection};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::*;

/// Which member got which number, in the order in which they were handed out.
pub(super) type Deliveries = Arc<Mutex<Vec<(usize, i32)>>>;

/// A member that leaves when it is sent to, and vanishes when the sender is dropped.
pub(super) async fn member(
    client: &Client,
    topic: &str,
    id: usize,
    deliveries: &Deliveries,
) -> (oneshot::Sender<()>, JoinHandle<()>) {
    let mut consumer = from_start(client, "g").subscribe([topic]).await.unwrap();
    let (stop, mut stopped) = oneshot::channel();
    let deliveries = deliveries.clone();
    let task = tokio::spawn(async move {
        loop {
            tokio::select! {
                record = consumer.recv() => deliveries.lock().push((id, number(&record.unwrap().unwrap()))),
                stop = &mut stopped => return if stop.is_ok() { consumer.close().await.unwrap() },
            }
        }
    });
    (stop, task)
}

/// Checks that no key skips a record, and counts those that came again.
pub(crate) fn repeats(deliveries: &[(usize, i32)]) -> usize {
    let mut next: HashMap<i32, i32> = HashMap::new();
    let is_repeat = |&&(member, number): &&(usize, i32)| {
        let next = next.entry(number % Traffic::KEYS).or_insert(number % Traffic::KEYS);
        assert!(number <= *next, "member {member} got {number} before anyone got {next}");
        let is_new = number == *next;
        *next += Traffic::KEYS * i32::from(is_new);
        !is_new
    };
    deliveries.iter().filter(is_repeat).count()
}

pub(crate) async fn configure(client: &Client, name: &str, value: &str) {
    client.alter_configs(ConfigChange::new(ConfigScope::Group("g".into())).set(name, value)).await.unwrap();
}

/// Waits until the group is stable, with so many members and lanes.
pub(crate) async fn settled(client: &Client, members: usize, lanes: usize) {
    settled_within(client, members, lanes..=lanes).await;
}

async fn settled_within(client: &Client, members: usize, lanes: RangeInclusive<usize>) {
    let state = async || {
        let group = client.describe_group("g").await.ok()?;
        let owned = group.members.iter().flat_map(|member| &member.lanes).map(|topic| topic.partitions.len());
        Some((group.state(), group.members.len(), owned.sum::<usize>(), group.widths))
    };
    let is_settled = |state: &Option<(_, _, _, _)>| {
        state.as_ref().is_some_and(|state| {
            (state.0, state.1) == (GroupState::Stable, members) && lanes.contains(&state.2)
        })
    };
    eventually(&format!("{members} members with {lanes:?} lanes"), state, is_settled).await;
}

/// Members of one kind, which read the topic under its own name.
pub(crate) trait Crowd {
    /// Starts members, or has the newest leave.
    async fn resize(&mut self, members: usize);

    /// Which member got which number, in the order in which they were handed out.
    fn deliveries(&self) -> Vec<(usize, i32)>;

    /// Whether a member that leaves during a rebalance does not send its last commit.
    fn leaves_only_in_a_lull(&self) -> bool {
        false
    }

    async fn all_work(&self, members: usize) {
        let from = self.deliveries().len();
        let working =
            async || BTreeSet::from_iter(self.deliveries()[from..].iter().map(|(member, _)| *member)).len();
        eventually("every member to get work", working, |working| *working >= members).await;
    }

    /// Checks that the deliveries from `from` on are all `sent` numbers, once each and in the order of their keys.
    async fn has_each_once(&self, from: usize, sent: i32) {
        let distinct =
            async || BTreeSet::from_iter(self.deliveries()[from..].iter().map(|(_, number)| *number)).len();
        eventually("every record", distinct, |count| *count == sent as usize).await;
        assert_eq!(repeats(&self.deliveries()[from..]), 0, "from delivery {from} on");
    }
}

/// The topic has 3 partitions.
pub(crate) async fn grow_shrink_and_rewind(client: &Client, crowd: &mut impl Crowd) {
    crowd.resize(3).await;
    settled(client, 3, 0).await;
    let traffic = Traffic::start(client);
    crowd.all_work(3).await;
    configure(client, "lanes", "auto").await;
    for members in [12, 48, 3] {
        let lull =
            if members == 3 && crowd.leaves_only_in_a_lull() { Some(traffic.pause().await) } else { None };
        if let Some(sent) = &lull {
            crowd.has_each_once(0, **sent).await;
            caught_up(client, "g", 3).await;
        }
        crowd.resize(members).await;
        drop(lull);
        // The width depends on how many had joined when the lanes ran out.
        settled_within(client, members, members.max(6)..=768).await;
        crowd.all_work(members).await;
        assert_eq!(repeats(&crowd.deliveries()), 0, "on the way to {members} members");
    }
    // `auto` would wait a minute before it narrowed.
    configure(client, "lanes", "2").await;
    // The lanes of a client that is always busy may never be level, so the traffic gives it a moment if need be.
    let _ = tokio::time::timeout(Duration::from_secs(3), settled(client, 3, 6)).await;
    let lull = traffic.pause().await;
    settled(client, 3, 6).await;
    drop(lull);
    crowd.all_work(3).await;
    let sent = traffic.stop().await;
    crowd.has_each_once(0, sent).await;
    caught_up(client, "g", 3).await;

    let rewind = OffsetReset::new("g").select(Selection::topic(TOPIC), ResetTarget::Earliest);
    client.reset_offsets(rewind).await.unwrap();
    crowd.has_each_once(sent as usize, sent).await;
    assert_eq!(client.describe_topic(TOPIC).await.unwrap().partitions.len(), 3);
}

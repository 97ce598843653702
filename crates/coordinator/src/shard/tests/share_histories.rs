//! Seeded histories of a share group. After each step, replay must give the live state.

use super::share_state::Writer;
use super::*;

const MEMBERS: [&str; 5] = ["a", "b", "c", "d", "e"];
const SUBSCRIPTIONS: [&[&str]; 3] = [&["t"], &["u"], &["t", "u"]];

/// Every member reads some of each topic that it subscribes to, or of those that have the same subscribers, and every
/// partition of such a topic has a reader.
fn check_assignments(rig: &Rig) {
    let Ok(Description { response: group, .. }) = rig.shard.describe(GROUP, rig.now) else { return };
    let mut unread = BTreeSet::new();
    for member in &group.members {
        let subscribed = &member.subscription.as_ref().unwrap().topics;
        let topics: Vec<_> = subscribed.iter().filter_map(|name| rig.image.topic(name)).collect();
        assert_eq!(member.assignment.is_empty(), topics.is_empty(), "{member:?}");
        assert!(member.assignment.iter().all(|held| subscribed.contains(&held.topic)), "{member:?}");
        for topic in topics {
            unread.extend((0..topic.partition_count() as i32).map(|index| (topic.name.as_str(), index)));
        }
    }
    for held in group.members.iter().flat_map(|member| &member.assignment) {
        held.partitions.iter().for_each(|index| _ = unread.remove(&(held.topic.as_str(), *index)));
    }
    assert_eq!(unread, [].into());
}

#[test]
fn any_history_replays_to_the_live_state_and_only_the_last_load_may_write() {
    let mut stored_writes = 0;
    for seed in 0..60 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut rig = Rig::for_share_groups(&[("t", 2), ("u", 1)]);
        let mut writers = Vec::<Writer>::new();
        for step in 1..=120 {
            let member = MEMBERS[rng.usize(..MEMBERS.len())];
            match rng.u8(..14) {
                0 | 1 => _ = rig.share_join(member, SUBSCRIPTIONS[rng.usize(..SUBSCRIPTIONS.len())]),
                2 => _ = rig.share_beat(member, 1, None),
                3 => _ = rig.share_beat(member, -1, None),
                4 => rig.pass(rng.i64(0..60_000)),
                5 => rig.fail_over(),
                6 => {
                    let topic = if rng.bool() { "t" } else { "u" };
                    let count = rig.image.topic(topic).map_or(0, |topic| topic.partition_count());
                    rig.put_topic(topic, count + 1);
                }
                7 if rng.bool() => rig.delete_topic("u"),
                7 => {
                    rig.delete_topic("t");
                    rig.put_topic("t", 2);
                }
                8 if rng.bool() => _ = rig.delete_share_group(),
                8 => _ = rig.alter_start(rng.i32(0..2), rng.i64(-1..5)),
                9 | 10 => {
                    let writer = rig.writer(step, rng.i32(0..2));
                    writers.extend(rig.load(writer).map(|_| writer));
                }
                _ => {
                    let Some(&writer) = rng.choice(writers.iter().rev().take(3)) else { continue };
                    let chunk = (rng.i64(0..3), if rng.bool() { "x" } else { "" });
                    if rig.store(writer, step, rng.i64(0..100), &[chunk]).is_ok() {
                        let latest = writers.iter().rfind(|other| other.partition == writer.partition);
                        assert_eq!(latest.unwrap().id, writer.id, "seed {seed}");
                        stored_writes += 1;
                    }
                }
            }
            check_assignments(&rig);
            rig.check_replay(&mut rng);
        }
    }
    assert!(stored_writes > 200, "{stored_writes}");
}

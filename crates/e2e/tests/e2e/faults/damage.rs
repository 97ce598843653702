//! The faults in which a node comes back wrong: with a disk that is damaged, full or older, or with a false clock.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use anabranch_testkit::{DEADLINE, Node};

use super::disks::{self, Flip};
use super::nemesis::Nemesis;
use super::rig::{BROKERS, Rig};

pub(super) fn wipe(nemesis: &mut Nemesis<'_>) {
    let broker = nemesis.any_broker();
    nemesis.kill(broker);
    disks::wipe(&nemesis.rig.cluster.data_dir(broker));
}

pub(super) async fn fill_disk(nemesis: &mut Nemesis<'_>) {
    let node = *nemesis.random.choice(nemesis.rig.small_disks.keys()).unwrap();
    nemesis.rig.say(format!("  fill the disk of {node:?}"));
    nemesis.rig.small_disks[&node].fill();
    // A failover makes the metadata nodes write, and moves leaders onto and off the full disk.
    let broker = nemesis.any_broker();
    nemesis.hold(0..2000).await;
    nemesis.kill(broker);
    nemesis.hold(0..1000).await;
    nemesis.start(broker);
    nemesis.hold(1000..3000).await;
    nemesis.rig.small_disks[&node].free();
}

/// The broker goes on, or starts again, with bytes that are only in the page cache. Later the cache is lost.
pub(super) async fn fail_sync(nemesis: &mut Nemesis<'_>) {
    let broker = *nemesis.random.choice(nemesis.rig.thin_disks.keys()).unwrap();
    let failures = |rig: &mut Rig| rig.cluster.process(broker).output().matches("cannot sync").count();
    let earlier = failures(nemesis.rig);
    nemesis.rig.say(format!("  fill the store behind the disk of {broker:?}"));
    nemesis.rig.thin_disks[&broker].fill_store();
    let unharmed =
        async |rig: &mut Rig| Vec::from_iter((failures(rig) == earlier).then(|| format!("{broker:?}")));
    nemesis.rig.until("a sync to fail", DEADLINE, unharmed).await;
    nemesis.hold(0..500).await;
    if nemesis.random.bool() {
        nemesis.kill(broker);
    }
    nemesis.rig.thin_disks[&broker].free_store();
    nemesis.heal().await;
    nemesis.rig.expect_recovery().await;

    nemesis.stop_either_way(broker).await;
    nemesis.rig.thin_disks[&broker].remount();
    nemesis.heal().await;
}

pub(super) async fn flip_in_segment(nemesis: &mut Nemesis<'_>) {
    let broker = nemesis.any_broker();
    nemesis.stop_either_way(broker).await;
    let segment = nemesis.random.choice(segments(nemesis.rig, broker)).unwrap();
    flip_and_expect_repair(nemesis, segment).await;
}

pub(super) async fn flip_after_crash(nemesis: &mut Nemesis<'_>) {
    let broker = nemesis.any_broker();
    nemesis.kill(broker);
    let segments = segments(nemesis.rig, broker);
    let of_each_log = segments.chunk_by(|one, next| one.parent() == next.parent());
    let newest: Vec<_> = of_each_log.filter_map(<[_]>::last).collect();
    let segment = nemesis.random.choice(newest).unwrap().clone();
    flip_and_expect_repair(nemesis, segment).await;
}

fn segments(rig: &Rig, broker: Node) -> Vec<PathBuf> {
    let mut files = disks::files(&rig.cluster.data_dir(broker));
    files.retain(|file| disks::is_segment(file));
    files
}

/// No reader goes back to old records, so it is recovery or the scrub after it that must find the damage.
async fn flip_and_expect_repair(nemesis: &mut Nemesis<'_>, segment: PathBuf) {
    let flip = Flip::make(segment, &mut nemesis.random);
    nemesis.rig.say(format!("  {flip}"));
    nemesis.heal().await;
    let damage = async |_: &mut Rig| Vec::from_iter(flip.remains().then(|| flip.to_string()));
    nemesis.rig.until("a repair", DEADLINE, damage).await;
}

/// The node must get over the damage, or refuse to start and say where it is. Then we do as an operator would.
pub(super) async fn flip_in_other_file(nemesis: &mut Nemesis<'_>) {
    let node = if nemesis.random.bool() { nemesis.any_broker() } else { any_metadata_node(nemesis) };
    nemesis.stop_either_way(node).await;
    let data_dir = nemesis.rig.cluster.data_dir(node);
    let mut files = disks::files(&data_dir);
    files.retain(|file| !disks::is_segment(file) && !file.ends_with("reserve"));
    // By kind first, or it would nearly always be an index.
    let kinds: BTreeSet<_> = files.iter().map(|file| file.extension()).collect();
    let kind = nemesis.random.choice(kinds).unwrap();
    let of_kind: Vec<_> = files.iter().filter(|file| file.extension() == kind).collect();
    let flip = Flip::make(nemesis.random.choice(of_kind).unwrap().clone(), &mut nemesis.random);
    nemesis.rig.say(format!("  {flip}"));

    nemesis.rig.cluster.spawn(node);
    let undecided = async |rig: &mut Rig| {
        let process = rig.cluster.process(node);
        let has_decided = process.has_ended() || process.output().contains(" is ready");
        Vec::from_iter((!has_decided).then(|| format!("{node:?}")))
    };
    nemesis.rig.until("a start or a refusal", DEADLINE, undecided).await;
    let process = nemesis.rig.cluster.process(node);
    if !process.has_ended() {
        nemesis.rig.down.remove(&node);
        return;
    }
    let refusal = process.output();
    assert!(refusal.contains(&*data_dir.to_string_lossy()), "{flip} was not named in: {refusal}");
    nemesis.rig.say(format!("  it refused: {}", refusal.lines().last().unwrap()));
    replace_disk(nemesis, node).await;
}

/// Half of the time every broker is down, and the older copy is the first to start.
pub(super) async fn put_back_broker(nemesis: &mut Nemesis<'_>) {
    let broker = nemesis.any_broker();
    let data_dir = nemesis.rig.cluster.data_dir(broker);
    let copy = tempfile::tempdir().unwrap();
    if nemesis.random.bool() {
        nemesis.freeze(broker);
    } else {
        nemesis.stop_either_way(broker).await;
    }
    disks::copy(&data_dir, copy.path());
    nemesis.heal().await;
    nemesis.rig.expect_recovery().await;
    nemesis.hold(0..1000).await;

    let mut stopped = vec![broker];
    if nemesis.random.bool() {
        stopped = (1..=BROKERS).map(Node::Broker).collect();
        nemesis.random.shuffle(&mut stopped);
    }
    for node in stopped {
        nemesis.stop_either_way(node).await;
    }
    nemesis.rig.say(format!("  put back the copy of {broker:?}"));
    disks::wipe(&data_dir);
    disks::copy(copy.path(), &data_dir);
    nemesis.start(broker);
    nemesis.hold(0..4000).await;
}

/// The node must stop and name the remedy.
pub(super) async fn put_back_metadata(nemesis: &mut Nemesis<'_>) {
    let node = any_metadata_node(nemesis);
    let data_dir = nemesis.rig.cluster.data_dir(node);
    let copy = tempfile::tempdir().unwrap();
    nemesis.stop_either_way(node).await;
    disks::copy(&data_dir, copy.path());
    nemesis.heal().await;
    // A broker that leaves and comes back changes the metadata.
    let broker = nemesis.any_broker();
    nemesis.terminate(broker).await;
    nemesis.heal().await;
    nemesis.rig.expect_recovery().await;
    nemesis.rig.expect_health().await;

    nemesis.stop_either_way(node).await;
    nemesis.rig.say(format!("  put back the copy of {node:?}"));
    disks::wipe(&data_dir);
    disks::copy(copy.path(), &data_dir);
    nemesis.rig.cluster.spawn(node);
    let refusal = expect_end(nemesis.rig, node).await;
    assert!(refusal.contains("older copy") && refusal.contains("replace-metadata"), "{refusal}");
    replace_disk(nemesis, node).await;
}

/// The node's clock is 8 days ahead, which is past the retention of records and offsets: from its start, or from
/// a little later.
pub(super) async fn jump_clock(nemesis: &mut Nemesis<'_>, node: Node) {
    let setting = nemesis.rig.cluster.dir().join("clock");
    let set = |offset: &str| {
        let next = setting.with_extension("next");
        fs::write(&next, offset).and_then(|()| fs::rename(&next, &setting)).unwrap();
    };
    nemesis.stop_either_way(node).await;
    set(if nemesis.random.bool() { "+8d" } else { "+0" });
    let mut command = nemesis.rig.cluster.command(node);
    command.env("LD_PRELOAD", faketime_library()).env("FAKETIME_TIMESTAMP_FILE", &setting);
    command.envs(
        ["FAKETIME_CACHE_DURATION", "FAKETIME_DONT_FAKE_MONOTONIC", "NO_FAKE_STAT"].map(|name| (name, "1")),
    );
    nemesis.rig.cluster.spawn_with(node, &mut command);
    nemesis.rig.down.remove(&node);
    nemesis.rig.expect_recovery().await;

    nemesis.rig.say(format!("  the clock of {node:?} is 8 days ahead"));
    set("+8d");
    if !matches!(node, Node::Metadata(_)) {
        let unnoticed = async |rig: &mut Rig| {
            let is_noticed = rig.problems().await.iter().any(|problem| problem.contains("its clock is"));
            Vec::from_iter((!is_noticed).then(|| format!("{node:?}")))
        };
        nemesis.rig.until("health to name the clock", DEADLINE, unnoticed).await;
    }
    nemesis.hold(2000..6000).await;
    nemesis.stop_either_way(node).await;
}

fn faketime_library() -> PathBuf {
    let folders = fs::read_dir("/usr/lib").unwrap().flatten().map(|entry| entry.path());
    let mut places = folders.chain(["/usr/lib".into()]).map(|dir| dir.join("faketime/libfaketimeMT.so.1"));
    places.find(|place| place.exists()).expect("a clock that jumps needs libfaketime; install that package")
}

fn any_metadata_node(nemesis: &mut Nemesis<'_>) -> Node {
    Node::Metadata(nemesis.random.u32(1..=3))
}

/// Waits for a node to stop by itself, and returns all that it printed.
async fn expect_end(rig: &mut Rig, node: Node) -> String {
    let running = async |rig: &mut Rig| {
        Vec::from_iter((!rig.cluster.process(node).has_ended()).then(|| format!("{node:?}")))
    };
    rig.until("a node to stop", DEADLINE, running).await;
    let output = rig.cluster.process(node).output();
    rig.say(format!("  it stopped: {}", output.lines().last().unwrap()));
    output
}

/// A broker rebuilds from its peers when it starts. A metadata node needs an operator's command too.
async fn replace_disk(nemesis: &mut Nemesis<'_>, node: Node) {
    disks::wipe(&nemesis.rig.cluster.data_dir(node));
    if let Node::Metadata(id) = node {
        nemesis.start(node);
        nemesis.rig.cluster.process(node).wait_for_line("replace-metadata").await;
        nemesis.rig.admins[0].replace_metadata_node(id as i32).await.unwrap();
    }
}

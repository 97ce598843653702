//! Faults while the brokers upload to MinIO, and their disks hold only the last second of the records.

use anabranch_client::ConfigScope;
use anabranch_testkit::{DEADLINE, Minio, Node};
use fastrand::Rng;
use rustix::process::Signal;

use super::nemesis::{Fault, LONGEST_FAILOVER, Nemesis};
use super::rig::{Rig, Setup};
use super::{Seed, load, setting, transactions};
use crate::bucket::{disaster, set, until_offloaded};

const TIERED: [&str; 3] = [load::SYNCED, transactions::TOPICS[0], transactions::TOPICS[1]];
const OTHER_FAULTS: [Fault; 6] =
    [Fault::Kill, Fault::Freeze, Fault::Strand, Fault::KillAll, Fault::Wipe, Fault::Overlap];

/// MinIO is frozen, so that uploads are under way when a leader dies. It then stores what the dead leader had sent.
async fn kill_leader_in_upload(rig: &mut Rig, minio: &mut Minio, mut random: Rng) {
    rig.say("SIGSTOP MinIO");
    minio.process.signal(Signal::STOP);
    // Clients carry on without the bucket.
    rig.expect_progress(DEADLINE, None).await;
    let mut nemesis = Nemesis::new(rig, random.fork());
    nemesis.hold(1500..2500).await;
    let partitions = nemesis.rig.describe(load::SYNCED).await;
    nemesis.kill(Node::Broker(random.choice(partitions).unwrap().leader.unwrap() as u32));
    nemesis.hold(0..500).await;
    minio.process.signal(Signal::CONT);
    nemesis.rig.expect_progress(LONGEST_FAILOVER, None).await;
    nemesis.heal().await;
    rig.expect_recovery().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn leaders_that_are_killed_during_uploads_lose_nothing() {
    let seed = Seed(setting("SEED").unwrap_or_else(|| fastrand::u32(..).into()));
    let mut random = Rng::with_seed(seed.0);
    let mut minio = Minio::start(&std::env::temp_dir()).await;
    let mut rig = Rig::start(Setup { variables: minio.variables(), ..Setup::default() }).await;
    let admin = rig.admins[0].clone();
    for (name, value) in
        [("remote.storage.url", &*minio.url("faults")), ("remote.upload.interval.ms", "1000")]
    {
        set(&admin, ConfigScope::Cluster, name, value).await.unwrap();
    }
    for topic in TIERED {
        for (name, value) in
            [("segment.ms", "500"), ("local.retention.ms", "500"), ("remote.storage.enable", "true")]
        {
            set(&admin, ConfigScope::Topic(topic.to_owned()), name, value).await.unwrap();
        }
    }
    rig.tiered_topics = TIERED.to_vec();
    rig.expect_recovery().await;

    let mut others = OTHER_FAULTS;
    random.shuffle(&mut others);
    let rounds = setting("FAULTS").map_or(others.len(), |faults| faults as usize / 4);
    for other in others.into_iter().cycle().take(rounds) {
        kill_leader_in_upload(&mut rig, &mut minio, random.fork()).await;
        Nemesis::new(&mut rig, random.fork()).inflict(other).await;
    }
    admin.flush(DEADLINE).await.unwrap();
    // So the check reads every record from the bucket.
    rig.ledger.end_writes();
    until_offloaded(&admin, load::SYNCED).await;
    rig.finish().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_cluster_whose_every_disk_is_destroyed_under_load_is_restored_from_minio() {
    let minio = Minio::start(&std::env::temp_dir()).await;
    disaster::strike(&minio.url("live"), minio.variables()).await;
}

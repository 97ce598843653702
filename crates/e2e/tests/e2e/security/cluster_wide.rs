//! Authentication belongs to the cluster, and not to one broker's flags.

use std::process::Command;

use anabranch_testkit::{Node, Process};

use super::*;
use crate::operating::cli;
use crate::servers::{dev, ready_field};
use crate::support::*;

/// Starts broker 2 as the cluster would, but without `--auth`.
fn start_without_auth(cluster: &Cluster) -> Process {
    let usual = cluster.command(Node::Broker(2));
    let mut arguments: Vec<_> = usual.get_args().collect();
    let place = arguments.iter().position(|argument| *argument == "--auth").unwrap();
    // The password file's flag and its value follow.
    arguments.drain(place..place + 3);
    Process::spawn(Command::new(usual.get_program()).args(arguments), &cluster.dir().join("open.log"))
}

#[tokio::test]
async fn a_broker_without_auth_is_refused_until_an_administrator_turns_authentication_off() {
    let mut secured = Secured::plaintext(cluster().brokers(2), &[]).await;
    let cluster = &mut secured.cluster;
    cluster.process(Node::Broker(2)).terminate().await;
    let mut refused = start_without_auth(cluster);
    assert!(!refused.wait().await.success());
    assert!(refused.output().contains("anabranch cluster authentication off"), "{}", refused.output());

    fs::write(cluster.dir().join("password"), ADMIN_PASSWORD).unwrap();
    cli(cluster, "cluster authentication off --user admin --password-file password").await.unwrap();
    start_without_auth(cluster).wait_for_line(" is ready").await;
}

#[tokio::test]
async fn dev_follows_its_own_flag() {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("password"), ADMIN_PASSWORD).unwrap();
    let mut secured = dev(dir.path(), &["--auth", "--admin-password-file", "password"]);
    secured.wait_for_line(" is ready").await;
    secured.terminate().await;

    let mut open = dev(dir.path(), &[]);
    let client = Client::builder(ready_field(&mut open, "clients").await).connect_timeout(DEADLINE);
    let client = client.connect().await.unwrap();
    assert!(!client.describe_caller().await.unwrap().authenticated);
    let refusal = client.set_authentication_required(true).await.unwrap_err();
    assert!(refusal.message().contains("follows its own flag"), "{refusal}");
}

//! A stored data directory with transactions in every state, lanes, a user, an ACL and a quota.

use std::process::Command;

use anabranch_client::AclSelection;

use super::*;
use crate::servers::{dev, ready_field};

/// The sample is what `kill -9` left of a `dev` in which 0 and 1 committed, and 1,100 transactions of 2 and 3 aborted,
/// before a checkpoint. After it 4 and 5 committed with the offsets 1, and 6 and 7 stayed open with the offsets 2.
#[tokio::test]
async fn a_data_directory_of_format_1_with_transactions_opens_whole() {
    let dir = tempfile::tempdir().unwrap();
    let sample = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/format-1-transactions.tar.gz");
    assert!(Command::new("tar").args(["-xzf", sample]).current_dir(&dir).status().unwrap().success());
    let mut process = dev(dir.path(), &[]);
    let client = Client::connect(ready_field(&mut process, "clients").await).await.unwrap();
    assert_eq!(client.describe_transaction(ID).await.unwrap().timeout_ms, 900_000);

    begin_with(&mut transactional(&client).await, 8..10).await.commit().await.unwrap();
    for topic in [TOPIC, LANES] {
        assert_eq!(visible(&client, topic, Isolation::ReadCommitted).await, [0, 1, 4, 5, 8, 9]);
        assert_eq!(visible(&client, topic, Isolation::ReadUncommitted).await.len(), 2208);
    }
    assert_eq!(committed(&client, "g").await, [1, 1]);
    assert_eq!(client.list_users().await.unwrap()[0].name, "ann");
    assert_eq!(client.list_acls(AclSelection::all()).await.unwrap()[0].principal, "User:ann");
    assert_eq!(client.list_quotas().await.unwrap().len(), 1);
}

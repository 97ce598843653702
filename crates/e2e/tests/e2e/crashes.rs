//! Damaged files on a broker with no peer to rebuild from. `faults` has the crashes of a whole cluster.

use anabranch_client::ErrorCode;
use anabranch_consumer::{Consumer, StartFrom};
use anabranch_testkit::{Node, eventually};

use crate::support::*;

#[tokio::test]
async fn a_damaged_segment_takes_its_partition_offline_by_name_and_no_other() {
    let (mut cluster, client) = with_topic(2).await;
    send(&client, 0..10, 2).await;
    assert!(cluster.process(Node::Broker(1)).terminate().await.success());
    let entries = |dir| std::fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    let dir = entries(cluster.data_dir(Node::Broker(1)).join("logs"))
        .find(|dir| dir.to_string_lossy().contains("orders-0"))
        .unwrap();
    let segment =
        entries(dir).find(|file| file.extension().is_some_and(|extension| extension == "log")).unwrap();
    let mut bytes = std::fs::read(&segment).unwrap();
    bytes[65] ^= 1;
    std::fs::write(&segment, bytes).unwrap();
    cluster.restart(Node::Broker(1)).await;

    let partition = |index| [anabranch_consumer::TopicPartition::new(TOPIC, index)];
    let reader = || Consumer::builder(&client).start_from(StartFrom::Earliest).stop_at_end(true);
    let error = reader().assign(partition(0)).await.unwrap().recv().await.unwrap_err();
    assert!(
        error.code() == ErrorCode::StorageFailed && error.message().contains(&*segment.to_string_lossy()),
        "{error}"
    );
    assert_eq!(sorted_numbers(&drain(reader().assign(partition(1)).await.unwrap()).await), [1, 3, 5, 7, 9]);
    let problems = async || client.cluster_status().await.unwrap().problems.concat();
    eventually("health to name the file", problems, |text| text.contains(&*segment.to_string_lossy())).await;
}

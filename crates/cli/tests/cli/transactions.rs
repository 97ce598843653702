//! Looking at transactions, aborting one, and reading around it.

use anabranch_producer::{Producer, Record};

use crate::harness::{Cli, column};

#[tokio::test]
async fn an_operator_finds_the_transaction_that_holds_readers_up_and_aborts_it() {
    let cli = Cli::start().await;
    cli.produce("before\n", "--topic t").await;
    let mut producer = Producer::builder(&cli.cluster.client().await).transactional("stuck").await.unwrap();
    let transaction = producer.begin().await.unwrap();
    transaction.send(Record::new("t").value("open")).await.unwrap().await.unwrap();
    cli.produce("after\n", "--topic t").await;
    let committed = async || cli.read_all("--topic t --isolation-level read_committed").await.stdout();
    assert_eq!(committed().await, "before\n");
    assert_eq!(cli.read_all("--topic t").await.stdout(), "before\nopen\nafter\n");

    assert_eq!(column(&cli.ok("transactions list").await, "TransactionState"), ["Ongoing"]);
    assert_eq!(
        cli.run("transactions list --duration-filter 600000 --output json").await.json(),
        serde_json::json!([])
    );
    assert_eq!(
        column(&cli.ok("transactions describe --transactional-id stuck").await, "TopicPartitions"),
        ["t-0"]
    );
    let producers = cli.ok("transactions describe-producers --topic t --partition 0").await;
    assert!(column(&producers, "CurrentTransactionStartOffset").contains(&"1".to_owned()), "{producers}");
    cli.run("transactions abort --topic t --partition 0 --start-offset 1")
        .await
        .fails_with(&["not hanging", "stuck"]);

    cli.ok("transactions abort --transactional-id stuck").await;
    assert_eq!(committed().await, "before\nafter\n");
    cli.run("transactions abort --transactional-id stuck").await.fails_with(&["no transaction that is open"]);
    cli.run("transactions describe --transactional-id nobody").await.fails_with(&["never initialised"]);
    cli.run("consume --topic t --isolation-level some")
        .await
        .fails_with(&["read_committed or read_uncommitted"]);
}

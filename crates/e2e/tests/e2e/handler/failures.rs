//! `Consumer::run` with a handler that fails: retries and dead letters.

use anabranch_client::NewTopic;
use anabranch_consumer::{Consumer, DeadLetter, TopicPartition};

use super::*;

const DEAD: &str = "orders.dead";
const BRIEFLY: Duration = Duration::from_millis(1);

async fn reader(client: &Client) -> Consumer {
    member(client).stop_at_end(true).subscribe([TOPIC]).await.unwrap()
}

/// Fails for this number every time, and succeeds for all others.
async fn failing_at(client: &Client, bad: i32) -> Run {
    let handler =
        move |record| async move { if number(&record) == bad { Err("no stock".into()) } else { Ok(()) } };
    reader(client).await.run(handler).backoff(BRIEFLY, BRIEFLY).max_attempts(3)
}

#[tokio::test]
async fn a_failing_record_is_retried_and_holds_up_only_its_own_key() {
    let (_cluster, client) = with_topic(1).await;
    send_keyed(&client, 0..100, 10, 1).await;
    let desk = Desk::default();
    let handling = desk.clone();
    let failures = Arc::new(Mutex::new(0));
    let run = reader(&client).await.run(move |record| {
        let desk = handling.clone();
        let failures = failures.clone();
        async move {
            if number(&record) == 3 && (desk.finished.lock().len() < 90 || *failures.lock() < 3) {
                *failures.lock() += 1;
                return Err("not before the other keys".into());
            }
            desk.handle(record).await
        }
    });
    // A record that is pausing must leave its place to the others.
    to_the_end(run.concurrency(1).max_attempts(u32::MAX).backoff(BRIEFLY, BRIEFLY)).await.unwrap();
    desk.assert_complete(100, 10);
    assert_eq!(committed(&client, GROUP).await, [100]);
}

#[tokio::test]
async fn after_its_last_attempt_a_record_is_a_dead_letter_and_its_key_goes_on() {
    let (_cluster, client) = with_topic(2).await;
    let producer = producer(&client);
    for value in ["0", "1", "2"] {
        let record = anabranch_producer::Record::new(TOPIC).partition(1).key("alice").value(value);
        producer.send(record.timestamp_ms(1234).header("trace", b"\xff").null_header("trace")).await.unwrap();
    }
    producer.close().await.unwrap();
    to_the_end(failing_at(&client, 1).await.dead_letter_topic(DEAD)).await.unwrap();
    assert_eq!(committed(&client, GROUP).await, [0, 3]);

    let [record] = read_all(&client, DEAD).await.try_into().unwrap();
    let letter = DeadLetter::parse(&record).unwrap();
    assert_eq!(
        (record.key(), number(&record), letter.original_timestamp_ms()),
        (Some(&b"alice"[..]), 1, 1234)
    );
    assert!(record.timestamp_ms() > 1 << 40);
    assert_eq!((letter.origin(), letter.origin_offset()), (&TopicPartition::new(TOPIC, 1), 1));
    assert_eq!((letter.group(), letter.attempts(), letter.error()), (Some(GROUP), Some(3), Some("no stock")));
    assert!(letter.original_headers().eq(read_all(&client, TOPIC).await[1].headers()));
}

#[tokio::test]
async fn a_panic_or_a_hang_is_a_failed_attempt_and_a_permanent_error_is_the_last() {
    let (_cluster, client) = with_topic(1).await;
    send(&client, 0..4, 1).await;
    // Without a group, so that a busy machine cannot get it fenced within so short a timeout.
    let builder =
        Consumer::builder(&client).start_from(anabranch_consumer::StartFrom::Earliest).stop_at_end(true);
    let consumer = builder.progress_timeout(Duration::from_millis(100)).assign_topic(TOPIC).await.unwrap();
    let run = consumer.run(|record| {
        assert!(number(&record) != 0, "at once");
        async move {
            match number(&record) {
                1 => panic!("at offset {}", record.offset()),
                2 => std::future::pending().await,
                _ => Err(HandlerError::permanent("malformed")),
            }
        }
    });
    to_the_end(run.max_attempts(2).backoff(BRIEFLY, BRIEFLY).dead_letter_topic(DEAD)).await.unwrap();

    let mut records = read_all(&client, DEAD).await;
    records.sort_by_key(number);
    let letters = records.iter().map(|record| DeadLetter::parse(record).unwrap());
    assert_eq!(
        Vec::from_iter(letters.map(|letter| (letter.attempts().unwrap(), letter.error().unwrap()))),
        [
            (2, "the handler panicked: at once"),
            (2, "the handler panicked: at offset 1"),
            (2, "the handler took longer than the progress timeout of 100ms"),
            (1, "malformed"),
        ]
    );
}

#[tokio::test]
async fn with_nowhere_to_put_a_failed_record_the_run_ends_and_the_group_stays_before_it() {
    let (_cluster, client) = with_topic(1).await;
    send_keyed(&client, 0..100, 10, 1).await;
    client.create_topic(NewTopic::new("small").config("max.message.bytes", "200")).await.unwrap();
    let cases = [
        (None, ErrorCode::HandlerFailed, "there is no dead-letter topic"),
        (Some(TOPIC), ErrorCode::HandlerFailed, "it is in the dead-letter topic already"),
        (Some("small"), ErrorCode::RecordTooLarge, "over the topic's max.message.bytes (200)"),
    ];
    for (topic, code, why) in cases {
        let run = topic.into_iter().fold(failing_at(&client, 42).await, Run::dead_letter_topic);
        let error = to_the_end(run).await.unwrap_err();
        let named = error.message().starts_with("orders-0 offset 42 failed on attempt 3 (no stock)");
        assert!(error.code() == code && named && error.message().ends_with(why), "{error:?}");
        assert_eq!(committed(&client, GROUP).await, [42]);
    }
}

#[tokio::test]
async fn a_dead_letter_topic_that_cannot_exist_is_refused_before_any_record_runs() {
    let (_cluster, client) = with_topic(1).await;
    send(&client, 0..1, 1).await;
    let desk = Desk::default();
    let error =
        to_the_end(desk.join(member(&client)).await.dead_letter_topic("no such name")).await.unwrap_err();
    assert_eq!((error.code(), desk.sorted()), (ErrorCode::InvalidTopic, vec![]));
}

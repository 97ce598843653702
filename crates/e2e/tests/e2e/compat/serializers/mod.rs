//! Unmodified serializers against the schema registry. Their bytes go through topics with `schema.validation=full`.

mod driver;
mod rig;

use std::fs;
use std::process::Command;

use anabranch_client::ErrorCode;
use anabranch_testkit::Process;
use serde_json::{Value, json};

use self::driver::Serializer::{self, Apicurio, ConfluentJs, ConfluentPython, FranzGo, KafkaJs};
use self::rig::{Rig, Sample};
use crate::security::{ADMIN_PASSWORD, PASSWORD, Secured, fails};
use crate::servers::ready_field;
use crate::support::{TOPIC, binary, cluster};

const ALL: [Serializer; 5] = [ConfluentPython, ConfluentJs, KafkaJs, FranzGo, Apicurio];
const EXTENSIONS: [&str; 3] = ["avsc", "json", "proto"];

/// Version 2 adds a field. `refused` then makes the quantity a string.
fn order(version: &str, extension: &str) -> Sample {
    let mut value = json!({ "id": "a-1", "quantity": 3, "tags": ["gift", "été"] });
    if version != "1" {
        value["note"] = json!("ring twice");
    }
    if version == "refused" {
        value["quantity"] = json!("three");
    }
    Sample::new(format!("order-{version}.{extension}"), "shop.Order", value)
}

/// It refers to a customer's schema, which this registers.
async fn invoice(rig: &Rig, extension: &str) -> Sample {
    let customer = Sample::new(format!("customer.{extension}"), "shop.Customer", Value::Null);
    rig.registry.register(&customer.file, &customer.as_text(), false).await.unwrap();
    let mut value = json!({ "customer": { "name": "Ann" }, "discounts": { "spring": 5 }, "state": "PAID" });
    if extension == "proto" {
        value["lines"] = json!([{ "item": "tea", "count": -2 }]);
        value["sent"] = json!("2024-01-02T03:04:05Z");
        value["due"] = json!({ "year": 2024, "month": 2, "day": 1 });
        value["note"] = json!("late");
        value["iban"] = json!("XX00");
    } else {
        value["rate"] = json!(0.25);
    }
    let name = match extension {
        "avsc" => "shop.Customer",
        "json" => "urn:shop:customer",
        _ => "customer.proto",
    };
    let references = vec![json!({ "name": name, "subject": customer.file, "version": 1 })];
    Sample { references, ..Sample::new(format!("invoice.{extension}"), "shop.Invoice", value) }
}

/// KafkaJS writes no message indexes before a Protobuf payload, so only it can read that, and `full` refuses it.
fn validation_and_readers(writer: Serializer, extension: &str) -> (&'static str, &'static [Serializer]) {
    if (writer, extension) == (KafkaJs, "proto") { ("id", &[KafkaJs]) } else { ("full", &ALL) }
}

#[tokio::test]
async fn each_reads_what_the_next_writes() {
    let mut rig = Rig::start(&ALL).await;
    let rounds = [
        (ConfluentPython, "proto", Apicurio),
        (Apicurio, "avsc", KafkaJs),
        (KafkaJs, "json", FranzGo),
        (FranzGo, "proto", ConfluentJs),
        (ConfluentJs, "avsc", ConfluentPython),
    ];
    for (writer, extension, reader) in rounds {
        let topic = rig.topic("full").await;
        rig.cross(writer, "register", &topic, &order("1", extension), &[reader]).await;
    }
}

/// Each writer has a subject of its own. All must come to the same two ids, in whatever form they send the schemas.
async fn evolves(extension: &str) {
    let mut rig = Rig::start(&ALL).await;
    for writer in ALL {
        let (validation, readers) = validation_and_readers(writer, extension);
        let topic = rig.topic(validation).await;
        let old = order("1", extension);
        let new = order("2", extension);
        let first = rig.cross(writer, "register", &topic, &old, readers).await;
        let second = rig.cross(writer, "register", &topic, &new, readers).await;
        assert_eq!((first.id(), second.id()), (1, 2), "{writer:?}");

        let refusal =
            rig.serialize(writer, "register", &topic, &order("refused", extension)).await.unwrap_err();
        assert!(refusal.contains("incompatible") && refusal.contains("Order.quantity"), "{refusal}");
        assert_eq!(rig.versions(&topic).await, [1, 2]);
        assert_eq!(rig.deserialize(writer, &topic, &new, &first).await, Ok(old.value));
    }
}

#[tokio::test]
async fn avro_evolves_and_a_breaking_change_is_refused() {
    evolves("avsc").await;
}

#[tokio::test]
async fn json_schema_evolves_and_a_breaking_change_is_refused() {
    evolves("json").await;
}

#[tokio::test]
async fn protobuf_evolves_and_a_breaking_change_is_refused() {
    evolves("proto").await;
}

#[tokio::test]
async fn a_schema_that_was_registered_as_text_is_found_without_registering() {
    let mut rig = Rig::start(&ALL).await;
    for extension in EXTENSIONS {
        let topic = rig.topic("id").await;
        let subject = format!("{topic}-value");
        let old = order("1", extension);
        let new = order("2", extension);
        let old_id = rig.registry.register(&subject, &old.as_text(), false).await.unwrap().id.unwrap();
        let new_id = rig.registry.register(&subject, &new.as_text(), false).await.unwrap().id.unwrap();
        for writer in ALL {
            assert_eq!(rig.cross(writer, "latest", &topic, &new, &[writer]).await.id(), new_id);
            // Apicurio's JSON Schema serializer has no lookup, and takes the latest version.
            if (writer, extension) != (Apicurio, "json") {
                assert_eq!(rig.cross(writer, "look-up", &topic, &old, &[writer]).await.id(), old_id);
                let unknown = rig.serialize(writer, "look-up", &topic, &order("refused", extension)).await;
                assert!(unknown.as_ref().is_err_and(|error| error.contains("not found")), "{unknown:?}");
            }
        }
        assert_eq!(rig.versions(&topic).await, [1, 2]);
    }
}

#[tokio::test]
async fn the_id_may_be_in_a_header() {
    let confluent = [ConfluentPython, ConfluentJs];
    let mut rig = Rig::start(&confluent).await;
    for extension in EXTENSIONS {
        let topic = rig.topic("full").await;
        for writer in confluent {
            let written = rig.cross(writer, "header", &topic, &order("1", extension), &confluent).await;
            let guid = rig.latest(&topic).await.guid.unwrap();
            let (name, value) = &written.headers[0];
            assert_eq!((name.as_str(), &value[1..17]), ("__value_schema_id", &guid.as_bytes()[..]));
        }
    }
}

/// Python's serializer asks before its first record, and fails on any other error than a 404.
#[tokio::test]
async fn a_topic_has_no_associations_so_its_subject_is_named_after_it() {
    let mut rig = Rig::start(&[ConfluentPython]).await;
    let topic = rig.topic("full").await;
    let probe = rig.registry.get::<Value>(&["associations", "resources", "-", &topic], &[]).await;
    assert!(probe.unwrap_err().message.contains("HTTP 404"));
    rig.cross(ConfluentPython, "register", &topic, &order("1", "avsc"), &[ConfluentPython]).await;
    assert_eq!(rig.registry.subjects(true).await.unwrap(), [format!("{topic}-value")]);
}

#[tokio::test]
async fn avro_and_json_schema_may_refer_to_another_subject() {
    let mut rig = Rig::start(&ALL).await;
    for extension in ["avsc", "json"] {
        let topic = rig.topic("full").await;
        let sample = invoice(&rig, extension).await;
        // Apicurio's serializers cannot be given a list of references.
        for writer in [ConfluentPython, ConfluentJs, KafkaJs, FranzGo] {
            rig.cross(writer, "register", &topic, &sample, &ALL).await;
        }
        assert_eq!(rig.versions(&topic).await, [1]);
    }
}

/// Confluent's serializers send and ask for descriptors, and the other two text.
#[tokio::test]
async fn protobuf_with_imports_has_one_id_as_text_and_as_a_descriptor() {
    let mut rig = Rig::start(&[ConfluentPython, ConfluentJs, FranzGo, Apicurio]).await;
    let sample = invoice(&rig, "proto").await;
    let three = [ConfluentPython, ConfluentJs, FranzGo];
    let mut ids = Vec::new();
    for writer in three {
        let topic = rig.topic("full").await;
        ids.push(rig.cross(writer, "register", &topic, &sample, &three).await.id());
    }
    assert_eq!(ids, [2, 2, 2]);

    // Apicurio registers Google's files too. It cannot read a schema that has both references and imports without one.
    let topic = rig.topic("full").await;
    let readers = [ConfluentPython, ConfluentJs, FranzGo, Apicurio];
    rig.cross(Apicurio, "register", &topic, &sample, &readers).await;
    assert_eq!(rig.latest(&topic).await.references.unwrap().len(), 3);
}

#[tokio::test]
async fn confluents_own_imports_need_not_be_sent() {
    let mut rig = Rig::start(&[ConfluentPython, ConfluentJs, FranzGo]).await;
    let value = json!({ "card": "4242", "total": { "value": "BNI=", "scale": 2 } });
    let sample = Sample::new("payment.proto", "shop.Payment", value);
    let topic = rig.topic("full").await;
    for writer in [ConfluentPython, ConfluentJs, FranzGo] {
        // JavaScript's deserializer has `decimal.proto` under another name than it looks for.
        rig.cross(writer, "register", &topic, &sample, &[ConfluentPython, FranzGo]).await;
    }
    assert_eq!(rig.registry.subjects(true).await.unwrap(), [format!("{topic}-value")]);
    assert_eq!(rig.versions(&topic).await, [1]);
}

/// JavaScript's indexes leave out a map's entry type, which the others count.
#[tokio::test]
async fn a_message_that_is_nested_after_a_map_passes_however_it_is_counted() {
    let mut rig = Rig::start(&[ConfluentPython, ConfluentJs, FranzGo]).await;
    let invoice = invoice(&rig, "proto").await;
    let topic = rig.topic("full").await;
    let nested = [
        ("shop.Invoice.Line", json!({ "item": "tea", "count": -2 })),
        ("shop.Invoice.Reminder", json!({ "days": 14 })),
    ];
    for (message, value) in nested {
        let sample = Sample { message, value, ..invoice.clone() };
        rig.cross(ConfluentPython, "register", &topic, &sample, &[ConfluentPython, FranzGo]).await;
        rig.cross(ConfluentJs, "register", &topic, &sample, &[ConfluentJs]).await;
    }
}

#[tokio::test]
async fn full_validation_refuses_the_protobuf_of_kafkajs_which_others_cannot_read() {
    let mut rig = Rig::start(&[KafkaJs, ConfluentPython]).await;
    let topic = rig.topic("full").await;
    let sample = order("1", "proto");
    let written = rig.serialize(KafkaJs, "register", &topic, &sample).await.unwrap();
    rig.deserialize(ConfluentPython, &topic, &sample, &written).await.unwrap_err();
    fails(rig.carry(&topic, &written).await, ErrorCode::InvalidRecord, "indexes");
}

#[tokio::test]
async fn serializers_log_in_as_the_clusters_users() {
    let secured = Secured::plaintext(cluster(), &[]).await;
    secured.let_ann_work().await;
    let password_file = secured.cluster.dir().join("password");
    fs::write(&password_file, ADMIN_PASSWORD).unwrap();
    let mut command = Command::new(binary());
    command.args([
        "registry",
        "--http-listen",
        "127.0.0.1:0",
        "--bootstrap-server",
        &secured.cluster.bootstrap(),
    ]);
    command.args(["--user", "admin", "--password-file"]).arg(password_file);
    let mut registry = Process::spawn(&mut command, &secured.cluster.dir().join("registry.log"));
    let url = format!("http://{}", ready_field(&mut registry, "http").await);

    let serializers = [ConfluentPython, ConfluentJs, KafkaJs, FranzGo];
    let mut rig = Rig::on(secured.ann().await, url, &serializers);
    let sample = order("1", "avsc");
    for serializer in serializers {
        rig.login = Some("ann:guess".to_owned());
        let refusal = rig.serialize(serializer, "register", TOPIC, &sample).await.unwrap_err();
        assert!(refusal.contains("wrong user name or password"), "{refusal}");

        rig.login = Some(format!("ann:{PASSWORD}"));
        let written = rig.serialize(serializer, "register", TOPIC, &sample).await.unwrap();
        assert_eq!(rig.deserialize(serializer, TOPIC, &sample, &written).await.as_ref(), Ok(&sample.value));
    }
}

//! `anabranch schemas`.

use anabranch_testkit::Process;
use serde_json::json;

use crate::harness::{Cli, column};

const CUSTOMER: &str = "syntax = \"proto3\";\n// Who pays, in €.\nmessage Customer { string name = 1; }\n";

fn order(fields: &str) -> String {
    format!(
        "syntax = \"proto3\";\nimport \"customer.proto\";\nmessage Order {{ Customer by = 1; {fields} }}\n"
    )
}

async fn register_order(cli: &Cli, fields: &str) -> String {
    cli.save("order.proto", order(fields));
    cli.ok("schemas register orders-value order.proto --reference customer.proto=shop/customer").await
}

async fn with_orders() -> Cli {
    let cli = Cli::start().await;
    cli.save("customer.proto", CUSTOMER);
    cli.ok("schemas register shop/customer customer.proto").await;
    assert_eq!(
        register_order(&cli, "int64 total = 2;").await,
        "The schema is version 1 of orders-value, with id 2.\n"
    );
    cli
}

async fn serve_registry(cli: &Cli) -> (Process, String) {
    let mut process = cli.spawn("registry --http-listen 127.0.0.1:0", "registry.log");
    let ready = process.wait_for_line("registry is ready").await;
    (process, format!("http://{}", ready.rsplit_once("http=").unwrap().1.trim()))
}

#[tokio::test]
async fn schemas_are_registered_listed_shown_checked_and_deleted() {
    let cli = with_orders().await;
    let (_registry, url) = serve_registry(&cli).await;
    cli.save("changed.proto", order("string total = 2;"));
    for flags in [String::new(), format!(" --registry {url}")] {
        let listed = cli.ok(&format!("schemas list{flags}")).await;
        assert_eq!(column(&listed, "SUBJECT"), ["orders-value", "shop/customer"]);
        assert_eq!(column(&listed, "COMPATIBILITY"), ["BACKWARD", "BACKWARD"]);
        assert!(
            cli.ok(&format!("schemas show orders-value{flags}")).await.contains("\n  int64 total = 2;\n")
        );
        let shown = cli.run(&format!("schemas show --id 2 --output json{flags}")).await.json();
        assert_eq!(
            shown["references"],
            json!([{ "name": "customer.proto", "subject": "shop/customer", "version": 1 }])
        );
        cli.run(&format!("schemas show nobody{flags}")).await.fails_with(&["'nobody' not found"]);

        let checked = cli
            .run(&format!(
                "schemas check orders-value changed.proto --reference customer.proto=shop/customer:1{flags}"
            ))
            .await;
        checked.fails_with(&["cannot be registered"]);
        assert!(
            String::from_utf8_lossy(&checked.0.stdout).contains("FIELD_SCALAR_KIND_CHANGED at Order.total"),
            "{checked:?}"
        );
    }
    assert_eq!(cli.ok("schemas compatibility orders-value --set none").await, "NONE\n");
    register_order(&cli, "string total = 2;").await;
    assert_eq!(
        cli.ok("schemas delete orders-value --version 1").await,
        "Deleted version 1 of orders-value.\n"
    );
    assert_eq!(column(&cli.ok("schemas list orders-value").await, "STATE"), ["deleted", "live"]);
    cli.run("schemas delete orders-value --permanent").await.fails_with(&["was not deleted first"]);
}

#[tokio::test]
async fn a_file_as_people_save_it_is_the_same_schema_or_is_refused_with_the_cause() {
    let cli = with_orders().await;
    let windows = format!("\u{feff}{}", CUSTOMER.replace('\n', "\r\n"));
    let utf16 = Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes));
    for bytes in [windows.into_bytes(), utf16] {
        cli.save("Saved.PROTO", bytes);
        assert!(cli.ok("schemas register shop/customer Saved.PROTO").await.contains("version 1 of"));
    }
    cli.save("latin.avsc", b"{\n\"type\": \"string\", \"doc\": \"caf\xe9\"}");
    cli.run("schemas register other latin.avsc").await.fails_with(&["line 2", "UTF-8"]);
    cli.save("either.json", "{}");
    cli.run("schemas register other either.json").await.fails_with(&["--type"]);
}

#[tokio::test]
async fn an_import_keeps_the_ids_and_can_be_repeated_during_a_move() {
    let source = with_orders().await;
    let (_registry, url) = serve_registry(&source).await;
    source.ok("schemas compatibility orders-value --set FULL").await;
    let target = Cli::start().await;
    let import = async || target.run(&format!("schemas import --from {url} --output json")).await;
    let counts = |report: serde_json::Value| {
        ["copied", "present", "deleted"].map(|name| report[name].as_u64().unwrap())
    };
    assert_eq!(counts(import().await.json()), [2, 0, 0]);

    register_order(&source, "int64 total = 2; string note = 3;").await;
    source.ok("schemas delete orders-value --version 1").await;
    assert_eq!(counts(import().await.json()), [1, 2, 1]);
    assert_eq!(counts(import().await.json()), [0, 3, 0]);
    for command in ["schemas list", "schemas list orders-value", "schemas show --id 2 --output json"] {
        assert_eq!(target.ok(command).await, source.ok(command).await);
    }

    for flag in ["", " --permanent"] {
        target.ok(&format!("schemas delete orders-value{flag}")).await;
        assert_eq!(counts(import().await.json()), [0, 3, 0]);
        assert_eq!(column(&target.ok("schemas list").await, "SUBJECT"), ["shop/customer"]);
    }

    // Each side gives the id 4 to a schema of its own.
    for (cli, kind) in [(&source, "int"), (&target, "long")] {
        cli.save("plain.avsc", format!("\"{kind}\""));
        cli.ok(&format!("schemas register {kind}-value plain.avsc")).await;
    }
    let clashed = import().await;
    clashed.fails_with(&["1 item could not be copied"]);
    assert!(
        clashed.stderr().contains("int-value version 1: The id 4 has been given to another schema here.")
    );
    assert_eq!(target.ok("schemas show --id 4").await, "\"long\"\n");
}

#[tokio::test]
async fn an_id_that_the_source_has_given_is_never_given_here_even_if_it_was_not_copied() {
    let source = with_orders().await;
    let (_registry, url) = serve_registry(&source).await;
    source.ok("schemas delete orders-value").await;
    source.ok("schemas delete orders-value --permanent").await;
    let target = Cli::start().await;
    target.ok(&format!("schemas import --from {url}")).await;
    target.save("new.avsc", "\"int\"");
    assert!(target.ok("schemas register new-value new.avsc").await.ends_with("with id 3.\n"));
}

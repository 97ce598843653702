//! A secured `dev`, used as its documentation says.

use std::fs;

use anabranch_testkit::{Authority, Process};

use crate::harness::{BINARY, column, command, run};

#[tokio::test]
async fn an_administrator_sets_up_a_user_who_then_produces_and_consumes() {
    let dir = tempfile::tempdir().unwrap();
    let authority = Authority::new("ours");
    let own = authority.issue("broker");
    let holder = authority.issue("billing");
    let ca = &authority.certificate;
    let line = format!(
        "dev --listen 127.0.0.1:0 --http-listen 127.0.0.1:0 --auth --tls-cert {} --tls-key {} --tls-client-ca {ca} \
         --tls-client-auth requested",
        own.certificate, own.key
    );
    let mut dev = std::process::Command::new(BINARY);
    dev.args(line.split(' ')).current_dir(&dir).env("ANABRANCH_ADMIN_PASSWORD", "admin-secret");
    let mut dev = Process::spawn(&mut dev, &dir.path().join("log"));
    let ready = dev.wait_for_line("is ready").await;
    let servers = ready.split(' ').find_map(|field| field.strip_prefix("clients=")).unwrap();
    let as_user = async |user: &str, input: &str, line: &str| {
        let mut command = command(servers, &format!("{line} --tls-ca {ca} --user {user}"));
        command
            .env("ANABRANCH_PASSWORD", format!("{user}-secret"))
            .env("ANABRANCH_ADMIN_PASSWORD", "admin-secret");
        run(command, input.as_bytes()).await
    };
    let admin = async |line: &str| as_user("admin", "", line).await;

    assert_eq!(as_user("admin", "ann-secret\n", "users --create ann").await.stdout(), "Created user ann.\n");
    assert_eq!(column(&admin("users --list").await.stdout(), "USER"), ["admin", "ann"]);
    as_user("ann", "hello\n", "produce --topic news").await.fails_with(&[
        "User:ann lacks",
        "\"news\"",
        "anabranch acls",
    ]);
    as_user("bob", "", "topics --list").await.fails_with(&["wrong user name or password"]);
    admin("acls --add --allow-principal User:ann --producer --consumer --topic news --group g")
        .await
        .stdout();
    as_user("ann", "hello\n", "produce --topic news").await.stdout();
    let consume = "consume --topic news --from-beginning --max-messages 1";
    assert_eq!(as_user("ann", "", &format!("{consume} --group g")).await.stdout(), "hello\n");
    assert_eq!(as_user("ann", "", consume).await.stdout(), "hello\n");

    admin("acls --add --allow-principal ann --topic news").await.fails_with(&["User:NAME"]);
    admin("acls --add --allow-principal User:ann --group g --operation Write")
        .await
        .fails_with(&["Write is no operation"]);
    admin("acls --remove --topic news").await.fails_with(&["give --force"]);
    assert_eq!(
        admin("acls --remove --topic news --force --output json").await.json().as_array().unwrap().len(),
        4
    );
    assert_eq!(admin("acls --list --output json").await.json()[0]["resource_name"], "g");

    let entity = "--entity-type users --entity-default --entity-type clients --entity-name app";
    admin(&format!("configs --alter {entity} --add-config consumer_byte_rate=2048")).await.stdout();
    assert_eq!(
        admin("configs --describe --entity-type users --entity-type clients").await.stdout(),
        "Quota configs for the default user-principal, client-id 'app' are consumer_byte_rate=2048.0\n"
    );
    let refused = admin("configs --alter --entity-type users --entity-name ann --add-config SCRAM-SHA-256=[password=new-secret]").await;
    refused.fails_with(&["anabranch users"]);
    for printed in [refused.stderr(), admin("users --help").await.stdout(), dev.output()] {
        assert!(!printed.replace("--oidc-client-secret-file", "").contains("-secret"), "{printed}");
    }

    // As Java takes a key and certificates in the file itself.
    let inline = |path: &str| fs::read_to_string(path).unwrap().trim().replace('\n', " \\\n  ");
    let properties = format!(
        "security.protocol=SSL\nssl.truststore.type=PEM\nssl.truststore.certificates={}\nssl.keystore.type=PEM\n\
         ssl.keystore.certificate.chain={}\nssl.keystore.key={}\n",
        inline(ca),
        inline(&holder.certificate),
        inline(&holder.key)
    );
    let file = dir.path().join("client.properties");
    let whoami = async |properties: &str| {
        fs::write(&file, properties).unwrap();
        run(command(servers, &format!("users --whoami --command-config {}", file.display())), b"").await
    };
    assert_eq!(whoami(&properties).await.stdout(), "User:CN=billing\n");
    for versions in
        ["ssl.protocol=TLSv1.2", "ssl.enabled.protocols=TLSv1.3", "ssl.enabled.protocols=TLSv1.2, TLSv1.1"]
    {
        assert_eq!(whoami(&format!("{properties}{versions}")).await.stdout(), "User:CN=billing\n");
    }
    let mut in_admins_shell =
        command(servers, &format!("users --whoami --command-config {}", file.display()));
    in_admins_shell.env("ANABRANCH_USER", "admin").env("ANABRANCH_PASSWORD", "admin-secret");
    assert_eq!(run(in_admins_shell, b"").await.stdout(), "User:CN=billing\n");
    whoami("security.protocol=SSL\nssl.truststore.type=PKCS11")
        .await
        .fails_with(&["expected PEM, PKCS12 or JKS"]);
    whoami("").await.fails_with(&["this port needs TLS"]);
}

#[tokio::test]
async fn a_server_and_the_cli_read_stores_that_hold_version_1_certificates() {
    let dir = tempfile::tempdir().unwrap();
    let authority = Authority::new("ours");
    let save = |name: &str, content: &[u8]| fs::write(dir.path().join(name), content).unwrap();
    save("broker.p12", &authority.issue_version_1("localhost").to_pkcs12("of-broker"));
    save("client.p12", &authority.issue_version_1("billing").to_pkcs12("of-client"));
    save("trust.jks", &authority.to_jks("of-trust"));
    save(
        "server.properties",
        b"broker.id=1\nssl.keystore.password=of-broker\nssl.truststore.password=of-trust\n",
    );
    let line = "dev --listen 127.0.0.1:0 --http-listen 127.0.0.1:0 --auth --tls-cert broker.p12 --tls-client-ca trust.jks \
        --tls-passwords server.properties";
    let mut dev = std::process::Command::new(BINARY);
    dev.args(line.split(' ')).current_dir(&dir).env("ANABRANCH_ADMIN_PASSWORD", "admin-secret");
    let mut dev = Process::spawn(&mut dev, &dir.path().join("log"));
    let ready = dev.wait_for_line("is ready").await;
    let address = ready.split(' ').find_map(|field| field.strip_prefix("clients=")).unwrap();
    let servers = format!("localhost:{}", address.rsplit_once(':').unwrap().1);

    let whoami = async |more: &str| {
        let common =
            "security.protocol=SSL\nssl.truststore.location=trust.jks\nssl.keystore.location=client.p12";
        save("client.properties", format!("{common}\n{more}").as_bytes());
        let mut command = command(&servers, "users --whoami --command-config client.properties");
        command.current_dir(&dir);
        run(command, b"").await
    };
    for version in ["TLSv1.2", "TLSv1.3"] {
        let ran = whoami(&format!("ssl.keystore.password=of-client\nssl.protocol={version}")).await;
        assert_eq!(ran.stdout(), "User:CN=billing\n");
    }
    whoami("ssl.keystore.password=other").await.fails_with(&["client.p12: ssl.keystore.password is wrong"]);
}

//! Kafka's clients and our SDK with a real OIDC provider. These do not run against Kafka.

use std::process::Stdio;
use std::time::Duration;

use anabranch_client::{Client as Sdk, ClientCredentials};
use anabranch_testkit::{Node, eventually, in_repository, within_deadline};
use anabranch_transport::oidc::{self, Application, Endpoint};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};

use super::driver::{Driver, EARLIEST, received};
use super::libraries::{Client, Library};
use super::record::Record;
use crate::security::Secured;
use crate::support::{self, Member, TOPIC, cluster, from_start};

cases! {
    goes_on_across_expiry_and_rotation: java4 java4_kip848 confluent franz_go kafkajs;
}

/// KafkaJS authenticates again 10 seconds before the end.
const TOKEN_SECONDS: &str = "15";
const CLIENT: &str = "billing";
const SECRET: &str = "client-secret";

/// `provider.js`, which ends with its input.
struct Provider {
    child: Child,
    lines: Lines<BufReader<ChildStdout>>,
    issuer: String,
    token_endpoint: oidc::Url,
}

impl Provider {
    async fn start() -> Self {
        let program = std::env::var_os("OIDC_PROVIDER").map(Command::new);
        let mut command = program.unwrap_or_else(|| {
            let mut node = Command::new("node");
            node.arg(in_repository("target/clients/js/provider.js"));
            node
        });
        let mut child =
            command.arg(TOKEN_SECONDS).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let issuer = within_deadline("the provider", lines.next_line()).await.unwrap().unwrap();
        let token_endpoint = oidc::Provider::new(&[]).discover(&issuer, Endpoint::Token).await.unwrap();
        Self { child, lines, issuer, token_endpoint }
    }

    async fn rotate_keys(&mut self) {
        self.child.stdin.as_mut().unwrap().write_all(b"rotate\n").await.unwrap();
        assert_eq!(within_deadline("a new key", self.lines.next_line()).await.unwrap().unwrap(), "rotated");
    }

    /// A client with a token of this moment, which it does not renew.
    async fn witness(&self, cluster: &Sdk) -> Sdk {
        let application = Application { id: CLIENT.into(), secret: Some(SECRET.into()) };
        let provider = oidc::Provider::new(&[]);
        let grant = provider.request_token(
            &self.token_endpoint,
            &application,
            &[("grant_type", "client_credentials")],
        );
        cluster.with_token(grant.await.unwrap().access_token).unwrap()
    }

    /// OAUTHBEARER as each library spells it.
    fn settings(&self, library: Library) -> Vec<String> {
        let url = &self.token_endpoint;
        let own = match library {
            Library::KafkaJs => {
                let sasl = serde_json::json!({ "mechanism": "oauthbearer", "url": url.as_str(), "login": format!("{CLIENT}:{SECRET}") });
                return vec![format!("sasl={sasl}")];
            }
            Library::FranzGo => {
                let url = url.as_str().replace("://", &format!("://{CLIENT}:{SECRET}@"));
                return vec![format!("sasl.oauthbearer.token.endpoint.url={url}")];
            }
            Library::Confluent => format!(
                "sasl.oauthbearer.method=oidc\nsasl.oauthbearer.client.id={CLIENT}\nsasl.oauthbearer.client.secret={SECRET}"
            ),
            // By default it would renew so short a token only in its last second or two.
            _ => format!(
                "sasl.login.callback.handler.class=org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginCallbackHandler\n\
                 sasl.jaas.config=org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required;\n\
                 sasl.oauthbearer.client.credentials.client.id={CLIENT}\n\
                 sasl.oauthbearer.client.credentials.client.secret={SECRET}\n\
                 sasl.login.refresh.window.factor=0.5"
            ),
        };
        let all = format!(
            "security.protocol=SASL_PLAINTEXT\nsasl.mechanism=OAUTHBEARER\nsasl.oauthbearer.token.endpoint.url={url}\n{own}"
        );
        all.lines().map(str::to_owned).collect()
    }
}

async fn start() -> (Provider, Secured) {
    let provider = Provider::start().await;
    let flags =
        ["--oidc-issuer", &provider.issuer, "--oidc-audience", "kafka", "--oidc-clock-skew-seconds", "2"];
    let secured =
        Secured::plaintext(cluster().coordinator_flags(&["--initial-rebalance-delay-ms", "0"]), &flags).await;
    secured.let_work("Group:staff").await;
    (provider, secured)
}

/// Writes records 0, 1 and so on until every token of the first key has expired, and returns how many.
async fn write_across_rotation(provider: &mut Provider, secured: &Secured, write: impl AsyncFn(i32)) -> i32 {
    write(0).await;
    let witness = provider.witness(&secured.admin).await;
    witness.describe_caller().await.unwrap();
    provider.rotate_keys().await;
    let mut count = 1;
    let mut pace = tokio::time::interval(Duration::from_millis(200));
    let step = async || {
        pace.tick().await;
        let refusal = witness.describe_caller().await.err();
        write(count).await;
        count += 1;
        refusal
    };
    let refusal = eventually("the expiry", step, Option::is_some).await.unwrap();
    assert!(refusal.message().contains("has expired"), "{refusal}");
    count
}

async fn goes_on_across_expiry_and_rotation(client: Client) {
    let (mut provider, mut secured) = start().await;
    let mut command = client.library.command();
    command.env(
        "JAVA_TOOL_OPTIONS",
        format!("-Dorg.apache.kafka.sasl.oauthbearer.allowed.urls={}", provider.token_endpoint),
    );
    let driver = Driver::start(client, secured.cluster.bootstrap(), command);
    let settings = provider.settings(client.library);
    let settings: Vec<_> = settings.iter().map(String::as_str).collect();
    let member = driver.subscribe(TOPIC, "g", &[&settings[..], &[EARLIEST]].concat()).await;
    let producer = driver.producer(&settings).await;
    eventually("the member", async || member.seen().partitions.len(), |count| *count == 2).await;

    let write = async |number| producer.send(TOPIC, &Record::numbered(number..number + 1, 2)).await;
    let count = write_across_rotation(&mut provider, &secured, write).await;
    assert_eq!(received(&[&member], count as usize).await, Vec::from_iter(0..count));
    assert_eq!(member.seen().revoked, [0; 0]);
    let log = secured.cluster.process(Node::Broker(1)).output();
    assert!(!log.contains("did not authenticate again"), "{log}");
}

#[tokio::test]
async fn our_sdk_goes_on_across_expiry_and_rotation_in_one_generation_of_its_group() {
    let (mut provider, secured) = start().await;
    let credentials = ClientCredentials::at_issuer(&provider.issuer, CLIENT, SECRET);
    let client = secured.builder().client_credentials(credentials).connect().await.unwrap();
    let member = Member::join(from_start(&client, "g")).await;
    let before = support::stable(&client, "g", &[2]).await;
    let producer = support::producer(&client);
    let write = async |number: i32| {
        let value = number.to_string();
        let record = anabranch_producer::Record::new(TOPIC).value(&value);
        producer.send(record).await.unwrap().await.unwrap();
    };
    let count = write_across_rotation(&mut provider, &secured, write).await;
    let records = support::received(&[&member], count as usize).await;
    assert_eq!(support::sorted_numbers(&records), Vec::from_iter(0..count));
    assert_eq!(support::stable(&client, "g", &[2]).await.epoch, before.epoch);
}

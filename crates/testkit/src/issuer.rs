//! An OIDC provider in the test's own process, for what a real one will not do on demand.

use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use axum::Router;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::routing::{get, post};
use base64::prelude::*;
use parking_lot::Mutex;
use ring::signature::{Ed25519KeyPair, KeyPair};
use serde_json::{Value, json};
use tokio::net::TcpListener;

/// It gives any client whose secret is [`SECRET`](Self::SECRET) tokens for the audience `kafka`, with the client's id as
/// their subject and `staff` as their group.
#[derive(Clone, Debug)]
pub struct Issuer {
    pub url: String,
    state: Arc<Mutex<Settings>>,
}

#[derive(Debug)]
struct Settings {
    key_number: u8,
    lifetime: Duration,
    is_down: bool,
    tokens_given: usize,
}

type Answer = Result<String, (StatusCode, String)>;

impl Issuer {
    pub const SECRET: &str = "client-secret";

    /// The tokens that its endpoint gives last for `lifetime`.
    pub async fn start(lifetime: Duration) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.expect("loopback has a free port");
        let url = format!("http://{}", listener.local_addr().expect("it is bound"));
        let settings = Settings { key_number: 0, lifetime, is_down: false, tokens_given: 0 };
        let issuer = Self { url, state: Arc::new(Mutex::new(settings)) };
        let routes = Router::new()
            .route("/.well-known/openid-configuration", get(discovery))
            .route("/keys", get(keys))
            .route("/token", post(grant));
        tokio::spawn(axum::serve(listener, routes.with_state(issuer.clone())).into_future());
        issuer
    }

    /// With these, a broker takes its tokens, and allows for no clock skew.
    pub fn broker_flags(&self) -> [&str; 6] {
        ["--oidc-issuer", &self.url, "--oidc-audience", "kafka", "--oidc-clock-skew-seconds", "0"]
    }

    pub fn token(&self, user: &str, groups: &[&str], lifetime: Duration) -> String {
        let (id, key) = self.key();
        let expires = (SystemTime::now() + lifetime).duration_since(UNIX_EPOCH).expect("it is after 1970");
        let claims = json!({"iss": self.url, "aud": "kafka", "sub": user, "groups": groups, "exp": expires.as_secs_f64()});
        let encode = |part: Value| BASE64_URL_SAFE_NO_PAD.encode(part.to_string());
        let message = format!("{}.{}", encode(json!({"alg": "EdDSA", "kid": id})), encode(claims));
        format!("{message}.{}", BASE64_URL_SAFE_NO_PAD.encode(key.sign(message.as_bytes())))
    }

    /// Signs with a new key from now on, and withdraws the old one.
    pub fn replace_key(&self) {
        self.state.lock().key_number += 1;
    }

    pub fn set_down(&self, is_down: bool) {
        self.state.lock().is_down = is_down;
    }

    /// How many its endpoint has given.
    pub fn tokens_given(&self) -> usize {
        self.state.lock().tokens_given
    }

    fn key(&self) -> (String, Ed25519KeyPair) {
        let number = self.state.lock().key_number;
        (number.to_string(), Ed25519KeyPair::from_seed_unchecked(&[number; 32]).expect("a seed has 32 bytes"))
    }

    fn answer(&self, body: Value) -> Answer {
        if self.state.lock().is_down {
            Err((StatusCode::BAD_GATEWAY, String::new()))
        } else {
            Ok(body.to_string())
        }
    }
}

async fn discovery(State(issuer): State<Issuer>) -> Answer {
    let url = &issuer.url;
    issuer.answer(
        json!({"issuer": url, "jwks_uri": format!("{url}/keys"), "token_endpoint": format!("{url}/token")}),
    )
}

async fn keys(State(issuer): State<Issuer>) -> Answer {
    let (id, key) = issuer.key();
    let point = BASE64_URL_SAFE_NO_PAD.encode(key.public_key());
    issuer.answer(json!({"keys": [{"kty": "OKP", "crv": "Ed25519", "kid": id, "x": point}]}))
}

async fn grant(State(issuer): State<Issuer>, headers: HeaderMap) -> Answer {
    let login = headers.get("authorization").and_then(|header| header.as_bytes().strip_prefix(b"Basic "));
    let login = BASE64_STANDARD.decode(login.unwrap_or_default()).unwrap_or_default();
    let login = String::from_utf8_lossy(&login);
    let Some((client, Issuer::SECRET)) = login.split_once(':') else {
        return Err((StatusCode::UNAUTHORIZED, json!({"error": "invalid_client"}).to_string()));
    };
    let lifetime = issuer.state.lock().lifetime;
    let token = issuer.token(client, &["staff"], lifetime);
    let answer = issuer.answer(json!({"access_token": token, "expires_in": lifetime.as_secs()}))?;
    issuer.state.lock().tokens_given += 1;
    Ok(answer)
}

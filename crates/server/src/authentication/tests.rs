//! Tokens, against a provider that serves only its keys.

use std::sync::atomic::AtomicUsize;

use anabranch_api::internal::OidcSettings;
use axum::http::StatusCode;
use ring::rand::SystemRandom;
use ring::signature::{ECDSA_P256_SHA256_FIXED_SIGNING as P256, EcdsaKeyPair, KeyPair};
use serde_json::{Value, json};

use super::key_set::{MIN_FETCH_INTERVAL, REFRESH_INTERVAL};
use super::*;

struct Key(&'static str, EcdsaKeyPair);

fn encode(bytes: impl AsRef<[u8]>) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(bytes)
}

impl Key {
    fn new(id: &'static str) -> Self {
        let random = SystemRandom::new();
        let stored = EcdsaKeyPair::generate_pkcs8(&P256, &random).unwrap();
        Self(id, EcdsaKeyPair::from_pkcs8(&P256, stored.as_ref(), &random).unwrap())
    }

    fn public(&self, purpose: &str) -> Value {
        let (x, y) = self.1.public_key().as_ref()[1..].split_at(32);
        json!({"kty": "EC", "crv": "P-256", "kid": self.0, "use": purpose, "x": encode(x), "y": encode(y)})
    }

    /// A good token, but for `changes` to its claims.
    fn sign(&self, changes: Value) -> String {
        let message = message(&json!({"alg": "ES256", "kid": self.0}), changes);
        format!("{message}.{}", encode(self.1.sign(&SystemRandom::new(), message.as_bytes()).unwrap()))
    }
}

fn in_seconds(seconds: i64) -> i64 {
    crate::now_ms() / 1000 + seconds
}

fn message(header: &Value, changes: Value) -> String {
    let mut claims =
        json!({"iss": "https://idp", "aud": ["other", "kafka"], "sub": "ann", "exp": in_seconds(600)});
    claims.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    format!("{}.{}", encode(header.to_string()), encode(claims.to_string()))
}

struct Rig {
    authenticator: Authenticator,
    /// Absent while the provider is down.
    keys: Arc<Mutex<Option<Vec<Value>>>>,
    fetches: Arc<AtomicUsize>,
}

impl Rig {
    async fn new(keys: Vec<Value>) -> Self {
        let keys = Arc::new(Mutex::new(Some(keys)));
        let fetches = Arc::new(AtomicUsize::new(0));
        let served = keys.clone();
        let counted = fetches.clone();
        let routes = axum::Router::new().fallback(async move || {
            counted.fetch_add(1, Ordering::Relaxed);
            served
                .lock()
                .as_ref()
                .map(|keys| json!({"keys": keys}).to_string())
                .ok_or(StatusCode::BAD_GATEWAY)
        });
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut image = Image::default();
        image.security.oidc = Some(Arc::new(OidcSettings {
            issuer: "https://idp".into(),
            audiences: vec!["kafka".into()],
            jwks_url: format!("http://{}", listener.local_addr().unwrap()),
            principal_claim: "sub".into(),
            groups_claim: "realm.roles".into(),
            clock_skew_seconds: 30,
            ..OidcSettings::default()
        }));
        tokio::spawn(axum::serve(listener, routes).into_future());
        let image = Arc::new(image);
        Self { authenticator: Authenticator::new(move || image.clone(), Arc::default()), keys, fetches }
    }

    async fn log_in(&self, token: &str) -> Result<Login> {
        self.authenticator.log_in_with_token(Caller::anonymous([127, 0, 0, 1].into(), b""), token).await
    }
}

#[tokio::test]
async fn a_token_gives_its_user_its_groups_and_its_lifetime() {
    let key = Key::new("a");
    let rig = Rig::new(vec![json!({"kty": "of the future"}), key.public("sig")]).await;
    let login = rig.log_in(&key.sign(json!({"realm": {"roles": ["b", "a", "b", "a\nc"]}}))).await.unwrap();
    assert_eq!(&*login.caller.principal, "User:ann");
    assert_eq!(*login.caller.groups, ["Group:a", "Group:b"]);
    assert!(login.expiry.unwrap().lifetime <= Duration::from_secs(600));

    let login = rig.log_in(&key.sign(json!({"realm.roles": "c", "aud": "kafka"}))).await.unwrap();
    assert_eq!(*login.caller.groups, ["Group:c"]);
    for within_skew in [json!({"exp": in_seconds(-1)}), json!({"nbf": in_seconds(25)}), json!({"exp": 1e300})]
    {
        rig.log_in(&key.sign(within_skew)).await.unwrap();
    }
}

#[tokio::test]
async fn a_token_that_is_unsigned_forged_expired_early_or_for_another_is_refused_with_the_cause() {
    let [key, for_encryption] = ["a", "b"].map(Key::new);
    let secret = json!({"kty": "oct", "kid": "c", "k": encode("secret")});
    let rig = Rig::new(vec![key.public("sig"), for_encryption.public("enc"), secret]).await;
    let with_secret = message(&json!({"alg": "HS256", "kid": "c"}), json!({}));
    let tag =
        ring::hmac::sign(&ring::hmac::Key::new(ring::hmac::HMAC_SHA256, b"secret"), with_secret.as_bytes());
    let cases = [
        (format!("{}.", message(&json!({"alg": "none"}), json!({}))), "not a JWT that is signed"),
        (format!("{with_secret}.{}", encode(tag)), "not a JWT that is signed"),
        ("opaque".to_owned(), "not a JWT that is signed"),
        (format!("{}.", message(&json!({"alg": "ES256", "kid": "a"}), json!({}))), "signature is wrong"),
        (format!("{}.AA", message(&json!({"alg": "RS256", "kid": "a"}), json!({}))), "signature is wrong"),
        (Key::new("a").sign(json!({})), "signature is wrong"),
        (for_encryption.sign(json!({})), "a key that the provider does not have"),
        (key.sign(json!({"exp": in_seconds(-31)})), "has expired"),
        (key.sign(json!({"exp": -1e300})), "has expired"),
        (key.sign(json!({"exp": null})), "no time as its claim \"exp\""),
        (key.sign(json!({"nbf": in_seconds(3600)})), "not valid for another"),
        (key.sign(json!({"nbf": "soon"})), "no time as its claim \"nbf\""),
        (key.sign(json!({"aud": "account"})), "audience is \"account\", and must include kafka"),
        (key.sign(json!({"aud": null})), "must include kafka"),
        (key.sign(json!({"iss": "https://idp/"})), "issuer is \"https://idp/\""),
        (key.sign(json!({"sub": "*"})), "no user's name"),
        (key.sign(json!({"sub": null})), "no user's name"),
        (key.sign(json!({"realm": {"roles": [{"name": "a"}]}})), "not a list of names"),
        (key.sign(json!({"padding": "a".repeat(12 << 10)})), "at most 12288 bytes"),
    ];
    let refusals = futures_util::future::join_all(cases.iter().map(|(token, _)| rig.log_in(token))).await;
    for ((_, cause), refusal) in cases.iter().zip(refusals) {
        let error = refusal.expect_err(cause);
        assert!(error.message().contains(cause), "{error} should say {cause}");
    }
}

#[tokio::test]
async fn a_flood_of_unknown_keys_neither_floods_the_provider_nor_keeps_a_new_key_out() {
    let [old, new, forged] = ["old", "new", "forged"].map(Key::new);
    let rig = Rig::new(vec![old.public("sig")]).await;
    let began = std::time::Instant::now();
    let forged = forged.sign(json!({}));
    let refusals = futures_util::future::join_all((0..500).map(|_| rig.log_in(&forged))).await;
    assert!(refusals.iter().all(Result::is_err));

    *rig.keys.lock() = Some(vec![new.public("sig")]);
    rig.log_in(&new.sign(json!({}))).await.unwrap();
    let allowed = 1 + began.elapsed().div_duration_f32(MIN_FETCH_INTERVAL) as usize;
    assert!(rig.fetches.load(Ordering::Relaxed) <= allowed);
}

#[tokio::test]
async fn known_keys_serve_while_the_provider_is_down_and_end_when_it_withdraws_them() {
    let [old, new] = ["old", "new"].map(Key::new);
    let rig = Rig::new(vec![old.public("sig")]).await;
    let token = old.sign(json!({}));
    rig.log_in(&token).await.unwrap();
    let refresh = async || {
        tokio::time::pause();
        tokio::time::advance(REFRESH_INTERVAL).await;
        tokio::time::resume();
        rig.authenticator.key_set().unwrap().refresh_if_due().await;
    };

    *rig.keys.lock() = None;
    refresh().await;
    rig.log_in(&old.sign(json!({"sub": "bob"}))).await.unwrap();
    assert_eq!(rig.log_in(&new.sign(json!({}))).await.unwrap_err().code(), ErrorCode::Unavailable);

    *rig.keys.lock() = Some(vec![new.public("sig")]);
    refresh().await;
    assert_eq!(rig.log_in(&token).await.unwrap_err().code(), ErrorCode::Unauthenticated);
}

#[tokio::test]
async fn a_client_that_hangs_up_during_a_fetch_does_not_put_off_the_refresh() {
    let [old, new] = ["old", "new"].map(Key::new);
    let rig = Rig::new(vec![old.public("sig")]).await;
    let token = old.sign(json!({}));
    rig.log_in(&token).await.unwrap();
    *rig.keys.lock() = Some(Vec::new());
    tokio::time::pause();
    tokio::time::advance(REFRESH_INTERVAL).await;
    tokio::time::resume();

    assert!(futures_util::FutureExt::now_or_never(rig.log_in(&new.sign(json!({})))).is_none());
    rig.authenticator.key_set().unwrap().refresh_if_due().await;
    assert!(rig.log_in(&token).await.is_err());
}

//! TLS and the user for a client command, from its own flags or from the properties that Kafka's clients read.

use std::path::{Path, PathBuf};

use anabranch_client::{ClientBuilder, MirrorSource, ScramMechanism, Tls};
use anabranch_server::tls::stores::{keystore_to_pem, truststore_to_pem};

use super::failure::{Context, Result, fail};
use super::oidc::{self, OidcClient, OidcProvider};
use super::output::flag;
use super::properties::Properties;
use super::secret;
use super::tls_files::{self, ToPem};

/// It is no flag, since a command line shows in `ps`, and a flag's variable in `--help`.
const PASSWORD_VARIABLE: &str = "ANABRANCH_PASSWORD";
/// It ranks below a properties file, so that trying another user's file in an administrator's shell does try it.
const USER_VARIABLE: &str = "ANABRANCH_USER";
const USER_WITHOUT_SASL: &str =
    "the properties give a user; set security.protocol to SASL_SSL or SASL_PLAINTEXT";

#[derive(Debug, Default, clap::Args)]
pub(super) struct Credentials {
    /// Connect over TLS, trusting the system's authorities
    #[arg(long, global = true, env = "ANABRANCH_TLS", value_parser = clap::builder::BoolishValueParser::new())]
    tls: bool,
    /// Connect over TLS, trusting the certificates in this PEM file or truststore
    #[arg(long, global = true, env = "ANABRANCH_TLS_CA", value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    /// Connect over TLS, and show the certificate in this PEM file or keystore
    #[arg(long, global = true, env = "ANABRANCH_TLS_CLIENT_CERT", value_name = "FILE")]
    tls_client_cert: Option<PathBuf>,
    /// Its private key [default: in the certificate's file]
    #[arg(
        long,
        global = true,
        env = "ANABRANCH_TLS_CLIENT_KEY",
        value_name = "FILE",
        requires = "tls_client_cert"
    )]
    tls_client_key: Option<PathBuf>,
    /// The user to act as [default: that of --command-config, or else ANABRANCH_USER]. The password comes from
    /// --password-file, ANABRANCH_PASSWORD or the terminal
    #[arg(long, global = true, value_name = "NAME")]
    user: Option<String>,
    /// A file that holds the user's password
    #[arg(long, global = true, env = "ANABRANCH_PASSWORD_FILE", value_name = "FILE")]
    password_file: Option<PathBuf>,
    #[command(flatten)]
    pub(super) provider: OidcProvider,
    #[command(flatten)]
    pub(super) oidc_client: OidcClient,
    #[arg(skip)]
    has_no_user: bool,
}

impl Credentials {
    /// These flags again, each with a space before it.
    pub(super) fn flags(&self) -> String {
        let files = [
            ("tls-ca", &self.tls_ca),
            ("tls-client-cert", &self.tls_client_cert),
            ("tls-client-key", &self.tls_client_key),
            ("password-file", &self.password_file),
        ];
        let files =
            files.into_iter().filter_map(|(name, path)| Some(flag(name, &path.as_ref()?.to_string_lossy())));
        let flags = self.tls.then(|| "--tls".to_owned()).into_iter().chain(files);
        let flags = flags.chain(self.oidc_client.flags(&self.provider));
        flags.chain(self.user.iter().map(|user| flag("user", user))).map(|flag| format!(" {flag}")).collect()
    }

    /// Has [`apply`](Self::apply) pass over any user that a variable or a properties file names.
    pub(super) fn drop_user(&mut self) -> Result<()> {
        self.has_no_user = true;
        match self.user {
            Some(_) => fail("the console takes no --user: people log in to it as themselves"),
            None => Ok(()),
        }
    }

    pub(super) fn forget_user(&mut self) {
        self.user = None;
    }

    /// The flags win over the properties.
    pub(super) fn apply(
        &self,
        properties: &mut Properties,
        mut builder: ClientBuilder,
    ) -> Result<ClientBuilder> {
        let protocol = security_protocol(properties)?;
        let (uses_tls, uses_sasl) = protocol.unwrap_or_default();
        let mechanism = mechanism(properties)?;
        let scram = mechanism.scram();
        let mut login = None;
        let mut token_login = None;
        match mechanism {
            Mechanism::OAuthBearer => token_login = Some(oidc::from_properties(properties, &self.provider)),
            _ => login = password_login(properties)?,
        }
        let uses_tls = uses_tls || self.tls || self.tls_ca.is_some() || self.tls_client_cert.is_some();
        if uses_tls {
            builder = builder.tls(self.tls_settings(properties)?);
        }
        properties.refuse(|name, value| objection(name, value, uses_tls, uses_sasl))?;
        if self.has_no_user && scram.is_some() && !uses_tls {
            return fail(
                "this server would send its callers' passwords in clear; connect over TLS, or set sasl.mechanism=PLAIN",
            );
        }
        if self.has_no_user {
            return Ok(builder);
        }
        if self.user.is_none() {
            if let Some(credentials) = self.oidc_client.credentials(&self.provider)? {
                return Ok(builder.client_credentials(credentials));
            }
            match token_login {
                Some(_) if !uses_sasl => return fail(USER_WITHOUT_SASL),
                Some(credentials) => return Ok(builder.client_credentials(credentials?)),
                None => {}
            }
        }
        let as_user = |builder: ClientBuilder, user: &str, password: String| match scram {
            Some(mechanism) => builder.scram_credentials(mechanism, user, password),
            None => builder.credentials(user, password),
        };
        let inherited = std::env::var(USER_VARIABLE).ok().filter(|user| !user.is_empty());
        let is_left_open = login.is_none() && (protocol.is_none() || uses_sasl);
        Ok(match (self.user.as_ref().or(inherited.as_ref().filter(|_| is_left_open)), login) {
            (Some(user), _) => as_user(builder, user, self.password(user)?),
            (None, Some((user, password))) if uses_sasl => as_user(builder, &user, password),
            (None, None) if uses_sasl => {
                return fail("security.protocol asks for SASL; give sasl.jaas.config or --user");
            }
            (None, Some(_)) => return fail(USER_WITHOUT_SASL),
            (None, None) if self.password_file.is_some() && inherited.is_none() => {
                return fail("--password-file needs --user");
            }
            (None, None) => builder,
        })
    }

    /// For a mirror's source, to which no flag or variable applies.
    pub(super) fn apply_to_source(
        properties: &mut Properties,
        mut source: MirrorSource,
    ) -> Result<MirrorSource> {
        let (uses_tls, uses_sasl) = security_protocol(properties)?.unwrap_or_default();
        let scram = match mechanism(properties)? {
            Mechanism::OAuthBearer => {
                return fail(
                    "a mirror cannot log in to its source with OAUTHBEARER; use PLAIN, SCRAM or a certificate",
                );
            }
            mechanism => mechanism.scram(),
        };
        let login = password_login(properties)?;
        if uses_tls {
            source = source.tls(Self::default().tls_settings(properties)?);
        }
        properties.refuse(|name, value| objection(name, value, uses_tls, uses_sasl))?;
        match (login, scram) {
            (None, _) if uses_sasl => {
                fail("the source's security.protocol asks for SASL; give sasl.jaas.config")
            }
            (None, _) => Ok(source),
            (Some(_), _) if !uses_sasl => fail(USER_WITHOUT_SASL),
            (Some((user, password)), Some(mechanism)) => {
                Ok(source.scram_credentials(mechanism, user, password))
            }
            (Some((user, password)), None) => Ok(source.credentials(user, password)),
        }
    }

    fn password(&self, user: &str) -> Result<String> {
        match (&self.password_file, std::env::var(PASSWORD_VARIABLE)) {
            (Some(path), _) => secret::from_file(path),
            (None, Ok(password)) => Ok(password),
            (None, Err(_)) => secret::ask(&format!("Password for {user}: ")).context(format_args!(
                "--user needs a password; set {PASSWORD_VARIABLE}, or give --password-file"
            )),
        }
    }

    /// It takes Java's names and librdkafka's.
    fn tls_settings(&self, properties: &mut Properties) -> Result<Tls> {
        for name in ["ssl.truststore.type", "ssl.keystore.type"] {
            // A file's first bytes tell which of these it is.
            properties.take(name, |kind| match kind.trim().to_uppercase().as_str() {
                "" | "PEM" | "JKS" | "PKCS12" => Ok(()),
                _ => Err("expected PEM, PKCS12 or JKS"),
            })?;
        }
        let passwords = tls_files::store_passwords(properties)?;
        let mut pem = |flag: &Option<PathBuf>, inline, files: [&'static str; 2], to_pem: ToPem| {
            let text = properties.text(inline)?.filter(|text| !text.is_empty());
            let files = [properties.word(files[0])?, properties.word(files[1])?];
            let named = files.iter().flatten().find(|file| !file.is_empty());
            match (flag.as_deref().or(named.map(Path::new)), text) {
                (Some(path), _) => tls_files::from_file(path, to_pem, &passwords).map(Some),
                (None, Some(text)) => to_pem(tls_files::with_line_breaks(&text).as_bytes(), &passwords)
                    .map(Some)
                    .context(inline),
                (None, None) => Ok(None),
            }
        };
        let trusted = pem(
            &self.tls_ca,
            "ssl.truststore.certificates",
            ["ssl.truststore.location", "ssl.ca.location"],
            truststore_to_pem,
        )?;
        let chain = pem(
            &self.tls_client_cert,
            "ssl.keystore.certificate.chain",
            ["ssl.keystore.location", "ssl.certificate.location"],
            keystore_to_pem,
        )?;
        let key = pem(&self.tls_client_key, "ssl.keystore.key", ["ssl.key.location"; 2], keystore_to_pem)?;
        let checks_name = properties.word("ssl.endpoint.identification.algorithm")?;
        let tls = Tls::new().verify_host_name(!matches!(checks_name.as_deref(), Some("" | "none")));
        let tls = limit_versions(properties, tls)?;
        let tls = trusted.into_iter().fold(tls, Tls::trust_pem);
        Ok(match chain {
            Some(chain) => tls.identity_pem(chain.clone(), key.unwrap_or(chain)),
            None => tls,
        })
    }
}

/// Whether it asks for TLS, and whether for SASL.
fn security_protocol(properties: &mut Properties) -> Result<Option<(bool, bool)>> {
    properties.take("security.protocol", |protocol| match &*protocol.trim().to_uppercase() {
        "PLAINTEXT" => Ok((false, false)),
        "SSL" => Ok((true, false)),
        "SASL_PLAINTEXT" => Ok((false, true)),
        "SASL_SSL" => Ok((true, true)),
        _ => Err("expected PLAINTEXT, SSL, SASL_PLAINTEXT or SASL_SSL"),
    })
}

fn limit_versions(properties: &mut Properties, tls: Tls) -> Result<Tls> {
    let allows_1_3 = properties.take("ssl.protocol", |newest| match newest.trim() {
        "" | "TLS" | "TLSv1.3" => Ok(true),
        "TLSv1.2" => Ok(false),
        _ => Err("expected TLSv1.2 or TLSv1.3"),
    })?;
    let enabled = properties.word("ssl.enabled.protocols")?.filter(|list| !list.is_empty());
    let is_enabled =
        |version| enabled.as_ref().is_none_or(|list| list.split(',').any(|one| one.trim() == version));
    match (is_enabled("TLSv1.2"), is_enabled("TLSv1.3") && allows_1_3 != Some(false)) {
        (false, false) => fail("ssl.enabled.protocols and ssl.protocol must allow TLSv1.2 or TLSv1.3"),
        (tls_1_2, tls_1_3) => Ok(tls.versions(tls_1_2, tls_1_3)),
    }
}

/// What speaks against passing over a property that nothing has taken. Only security settings have anything.
fn objection(name: &str, value: &str, uses_tls: bool, uses_sasl: bool) -> Option<&'static str> {
    /// For brokers, for other mechanisms, or for the timing of what is done here in another way.
    const NO_EFFECT: [&str; 10] = [
        "ssl.client.auth",
        "ssl.principal.",
        "security.inter.broker.",
        "sasl.enabled.mechanisms",
        "sasl.mechanism.",
        "sasl.kerberos.",
        "sasl.oauthbearer.",
        "sasl.login.refresh.",
        "sasl.login.retry.",
        "sasl.server.",
    ];
    /// They ask for what happens anyway.
    const DEFAULTS: [(&str, &str); 4] = [
        ("ssl.keymanager.algorithm", "SunX509"),
        ("ssl.keymanager.algorithm", "PKIX"),
        ("ssl.trustmanager.algorithm", "PKIX"),
        ("enable.ssl.certificate.verification", "true"),
    ];
    let name = name.to_lowercase();
    let applies = match name.trim_start_matches("enable.").split('.').next() {
        Some("ssl") => uses_tls,
        Some("sasl") => uses_sasl && !name.ends_with(".timeout.ms"),
        Some("security") => true,
        _ => false,
    };
    let is_harmless =
        NO_EFFECT.iter().any(|start| name.starts_with(start)) || DEFAULTS.contains(&(name.as_str(), value));
    (applies && !is_harmless).then_some("it is a security setting that this command cannot honour")
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Mechanism {
    Plain,
    Scram(ScramMechanism),
    OAuthBearer,
}

impl Mechanism {
    fn scram(self) -> Option<ScramMechanism> {
        match self {
            Self::Scram(mechanism) => Some(mechanism),
            Self::Plain | Self::OAuthBearer => None,
        }
    }
}

/// PLAIN is the default. It takes Java's name and librdkafka's.
fn mechanism(properties: &mut Properties) -> Result<Mechanism> {
    let mut chosen = None;
    for name in ["sasl.mechanism", "sasl.mechanisms"] {
        let named = properties.take(name, |mechanism| match mechanism.trim() {
            "PLAIN" => Ok(Mechanism::Plain),
            "SCRAM-SHA-256" => Ok(Mechanism::Scram(ScramMechanism::Sha256)),
            "SCRAM-SHA-512" => Ok(Mechanism::Scram(ScramMechanism::Sha512)),
            "OAUTHBEARER" => Ok(Mechanism::OAuthBearer),
            _ => Err("expected PLAIN, SCRAM-SHA-256, SCRAM-SHA-512 or OAUTHBEARER"),
        })?;
        chosen = chosen.or(named.filter(|named| *named != Mechanism::Plain));
    }
    Ok(chosen.unwrap_or(Mechanism::Plain))
}

/// The user and password. No error quotes them.
fn password_login(properties: &mut Properties) -> Result<Option<(String, String)>> {
    let plain = properties.word("sasl.username")?.zip(properties.text("sasl.password")?);
    let Some(jaas) = properties.text("sasl.jaas.config")? else { return Ok(plain) };
    match jaas_option(&jaas, "username").zip(jaas_option(&jaas, "password")) {
        None => fail(
            "sasl.jaas.config must have the form MODULE required username=\"NAME\" password=\"PASSWORD\";",
        ),
        login => Ok(login),
    }
}

/// Reads `module flag name=value name="value" ... ;`.
pub(super) fn jaas_option(mut text: &str, wanted: &str) -> Option<String> {
    loop {
        let (before, rest) = text.split_once('=')?;
        let mut chars = rest.trim_start().chars();
        let mut value = String::new();
        let quote = chars.clone().next().filter(|c| matches!(c, '"' | '\''));
        quote.and_then(|_| chars.next());
        loop {
            match (chars.next(), quote) {
                (Some('\\'), Some(_)) => value.push(chars.next()?),
                (Some(c), Some(quote)) if c == quote => break,
                (None | Some(' ' | '\t' | ';'), None) => break,
                (c, _) => value.push(c?),
            }
        }
        if before.split_whitespace().next_back() == Some(wanted) {
            return Some(value);
        }
        text = chars.as_str();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_jaas_option_may_be_quoted_and_hold_anything() {
        let jaas = r#"a.ScramLoginModule required password = "p \"username=x\";" username=ann;"#;
        assert_eq!(jaas_option(jaas, "password").unwrap(), r#"p "username=x";"#);
        assert_eq!(jaas_option(jaas, "username").unwrap(), "ann");
        assert_eq!(jaas_option("a required password='open", "password"), None);
    }
}

//! Who is asking. A client listener decides it, and forwarded calls carry it to the internal port.

use std::borrow::Cow;
use std::hash::{Hash, Hasher};
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use crate::security::USER_PREFIX;

const ANONYMOUS: &str = "User:ANONYMOUS";
/// The principal of a change that nobody asked for.
pub const CLUSTER_PRINCIPAL: &str = "Cluster";
const MAX_CLIENT_ID_CHARS: usize = 255;

#[derive(Clone, Debug)]
pub struct Caller {
    pub principal: Arc<str>,
    /// The `Group:` principals of its token, in order.
    pub groups: Arc<[String]>,
    /// The label that the client gave itself. It proves nothing, and holds no control characters.
    pub client_id: Arc<str>,
    pub address: IpAddr,
    pub proof: Proof,
    /// The Kafka API or gRPC method that it is calling, for the audit trail. It is no part of who the caller is.
    pub api: Cow<'static, str>,
}

impl PartialEq for Caller {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for Caller {}

impl Hash for Caller {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
    }
}

/// Why a caller is believed, and so whether ACLs bind it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Proof {
    /// A service, or a client of a broker that does not authenticate. It may do anything.
    NotNeeded,
    /// It has yet to authenticate, and may do nothing.
    Missing,
    Certificate,
    /// A token of the cluster's OIDC provider. The client port sees to it that the caller ends with the token.
    Token,
    /// The password of the user that this version of the image created. It counts while that user exists.
    Password {
        created_version: u64,
    },
}

impl Caller {
    /// A client that has proved nothing, with the label that it gave itself.
    pub fn anonymous(peer: IpAddr, label: &[u8]) -> Self {
        let client_id = tidy(label);
        let address = peer.to_canonical();
        Self {
            principal: ANONYMOUS.into(),
            groups: Arc::default(),
            client_id,
            address,
            proof: Proof::NotNeeded,
            api: "".into(),
        }
    }

    /// The cluster itself, as when a broker creates a dead-letter topic.
    pub fn cluster() -> Self {
        Self {
            principal: CLUSTER_PRINCIPAL.into(),
            ..Self::anonymous(Ipv4Addr::LOCALHOST.into(), b"anabranch-broker")
        }
    }

    fn identity(&self) -> (&str, &[String], &str, IpAddr, Proof) {
        (&self.principal, &self.groups, &self.client_id, self.address, self.proof)
    }

    pub fn relabel(&mut self, label: &[u8]) {
        self.client_id = tidy(label);
    }

    /// The same client, as the user that it has proved to be.
    #[must_use]
    pub fn proved(self, user: &str, proof: Proof) -> Self {
        Self { principal: format!("{USER_PREFIX}{user}").into(), groups: Arc::default(), proof, ..self }
    }

    /// The same client, as the holder of a token for this user and these `Group:` principals.
    #[must_use]
    pub fn with_token(self, user: &str, groups: Arc<[String]>) -> Self {
        Self { groups, ..self.proved(user, Proof::Token) }
    }

    /// The principal without its type.
    pub fn user(&self) -> &str {
        self.principal.strip_prefix(USER_PREFIX).unwrap_or(&self.principal)
    }

    /// Whether it may do anything, so that nothing need be looked up.
    pub fn is_unchecked(&self) -> bool {
        self.proof == Proof::NotNeeded
    }
}

fn tidy(label: &[u8]) -> Arc<str> {
    let label = String::from_utf8_lossy(label);
    label.chars().filter(|c| !c.is_control()).take(MAX_CLIENT_ID_CHARS).collect::<String>().into()
}

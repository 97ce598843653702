//! Who is asking. A client listener decides it, and forwarded calls carry it to the internal port.

use std::net::IpAddr;
use std::sync::Arc;

use anabranch_api::transport::CLIENT_ID_HEADER;
use http::HeaderMap;
use tonic::metadata::{MetadataMap, MetadataValue};

use crate::security::USER_PREFIX;

const PRINCIPAL_HEADER: &str = "anabranch-caller-principal-bin";
const LABEL_HEADER: &str = "anabranch-caller-client-id-bin";
const ADDRESS_HEADER: &str = "anabranch-caller-address";
const PROOF_HEADER: &str = "anabranch-caller-proof";
const ANONYMOUS: &str = "User:ANONYMOUS";
const MAX_CLIENT_ID_CHARS: usize = 255;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Caller {
    pub principal: Arc<str>,
    /// The label that the client gave itself. It proves nothing, and holds no control characters.
    pub client_id: Arc<str>,
    pub address: IpAddr,
    pub proof: Proof,
}

/// Why a caller is believed, and so whether ACLs bind it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Proof {
    /// A service, or a client of a broker that does not authenticate. It may do anything.
    NotNeeded,
    /// It has yet to authenticate, and may do nothing.
    Missing,
    Certificate,
    /// The password of the user that this version of the image created. It counts while that user exists.
    Password {
        created_version: u64,
    },
}

impl Proof {
    fn encode(self) -> String {
        match self {
            Self::NotNeeded => "not-needed".to_owned(),
            Self::Missing => "missing".to_owned(),
            Self::Certificate => "certificate".to_owned(),
            Self::Password { created_version } => created_version.to_string(),
        }
    }

    fn decode(text: &str) -> Self {
        match text {
            "not-needed" => Self::NotNeeded,
            "certificate" => Self::Certificate,
            _ => text.parse().map_or(Self::Missing, |created_version| Self::Password { created_version }),
        }
    }
}

impl Caller {
    /// The caller of a request that came through [`serve_grpc`](crate::serve_grpc).
    pub fn of<T>(request: &tonic::Request<T>) -> Self {
        request.extensions().get::<Self>().expect("the listener gives every request a caller").clone()
    }

    /// A client's own connection. Of its headers, only the label counts.
    pub(crate) fn connected(peer: IpAddr, headers: &HeaderMap) -> Self {
        let label = headers.get(CLIENT_ID_HEADER).or_else(|| headers.get(http::header::USER_AGENT));
        Self::anonymous(peer, label.map_or(&[], |value| value.as_bytes()))
    }

    /// A client that has proved nothing, with the label that it gave itself.
    pub fn anonymous(peer: IpAddr, label: &[u8]) -> Self {
        let (client_id, address) = (tidy(label), peer.to_canonical());
        Self { principal: ANONYMOUS.into(), client_id, address, proof: Proof::NotNeeded }
    }

    pub fn relabel(&mut self, label: &[u8]) {
        self.client_id = tidy(label);
    }

    /// The same client, as the user that it has proved to be.
    #[must_use]
    pub fn proved(self, user: &str, proof: Proof) -> Self {
        Self { principal: format!("{USER_PREFIX}{user}").into(), proof, ..self }
    }

    /// The principal without its type.
    pub fn user(&self) -> &str {
        self.principal.strip_prefix(USER_PREFIX).unwrap_or(&self.principal)
    }

    /// Whether it may do anything, so that nothing need be looked up.
    pub fn is_unchecked(&self) -> bool {
        self.proof == Proof::NotNeeded
    }

    /// The caller that another service wrote into a request with [`Caller::metadata`].
    pub(crate) fn forwarded(headers: &HeaderMap) -> Option<Self> {
        let address = headers.get(ADDRESS_HEADER)?.to_str().ok()?.parse().ok()?;
        let metadata = MetadataMap::from_headers(headers.clone());
        let text = |name| Some(String::from_utf8_lossy(&metadata.get_bin(name)?.to_bytes().ok()?).into());
        let proof =
            Proof::decode(headers.get(PROOF_HEADER).and_then(|proof| proof.to_str().ok()).unwrap_or(""));
        Some(Self { principal: text(PRINCIPAL_HEADER)?, client_id: text(LABEL_HEADER)?, address, proof })
    }

    /// The headers that carry this caller to an internal port.
    pub fn metadata(&self) -> MetadataMap {
        let mut metadata = MetadataMap::new();
        metadata.insert_bin(PRINCIPAL_HEADER, MetadataValue::from_bytes(self.principal.as_bytes()));
        metadata.insert_bin(LABEL_HEADER, MetadataValue::from_bytes(self.client_id.as_bytes()));
        metadata.insert(ADDRESS_HEADER, self.address.to_string().parse().expect("an IP address is ASCII"));
        metadata.insert(PROOF_HEADER, self.proof.encode().parse().expect("a proof is ASCII"));
        metadata
    }

    /// A request to an internal port on this caller's behalf.
    pub fn request<T>(&self, message: T) -> tonic::Request<T> {
        tonic::Request::from_parts(self.metadata(), tonic::Extensions::default(), message)
    }
}

fn tidy(label: &[u8]) -> Arc<str> {
    let label = String::from_utf8_lossy(label);
    label.chars().filter(|c| !c.is_control()).take(MAX_CLIENT_ID_CHARS).collect::<String>().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_forwarded_caller_counts_on_the_internal_port_alone() {
        let proof = Proof::Password { created_version: 7 };
        let caller = Caller::anonymous([127, 0, 0, 9].into(), b"app").proved("zoë", proof);
        let headers = caller.metadata().into_headers();
        assert_eq!(Caller::forwarded(&headers), Some(caller));

        let peer = IpAddr::from([127, 0, 0, 1]);
        let direct = Caller::connected(peer, &headers);
        assert_eq!((&*direct.principal, direct.address), (ANONYMOUS, peer));
    }
}

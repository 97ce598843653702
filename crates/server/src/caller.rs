//! The headers that carry a caller from a client port to another service's internal port.

use std::borrow::Cow;
use std::net::IpAddr;
use std::sync::Arc;

use anabranch_cluster::security::GROUP_PREFIX;
use anabranch_cluster::{Caller, Proof};
use anabranch_transport::CLIENT_ID_HEADER;
use http::HeaderMap;
use tonic::Request;
use tonic::metadata::{MetadataMap, MetadataValue};

const PRINCIPAL_HEADER: &str = "anabranch-caller-principal-bin";
const GROUPS_HEADER: &str = "anabranch-caller-groups-bin";
const LABEL_HEADER: &str = "anabranch-caller-client-id-bin";
const ADDRESS_HEADER: &str = "anabranch-caller-address";
const PROOF_HEADER: &str = "anabranch-caller-proof";

/// A [`Caller`] in gRPC's requests.
pub trait GrpcCaller: Sized {
    /// The caller that the listener gave a request.
    fn of<T>(request: &Request<T>) -> Self;

    /// A client on its own connection. Of its headers, only the client id counts.
    fn connected(peer: IpAddr, headers: &HeaderMap, path: &str) -> Self;

    /// The headers that carry this caller to an internal port.
    fn metadata(&self) -> MetadataMap;

    /// A request to an internal port on this caller's behalf.
    fn request<T>(&self, message: T) -> Request<T> {
        Request::from_parts(self.metadata(), tonic::Extensions::default(), message)
    }
}

impl GrpcCaller for Caller {
    fn of<T>(request: &Request<T>) -> Self {
        request.extensions().get::<Self>().expect("the listener gives every request a caller").clone()
    }

    fn connected(peer: IpAddr, headers: &HeaderMap, path: &str) -> Self {
        let label = headers.get(CLIENT_ID_HEADER).or_else(|| headers.get(http::header::USER_AGENT));
        Self { api: method_of(path), ..Self::anonymous(peer, label.map_or(&[], |value| value.as_bytes())) }
    }

    fn metadata(&self) -> MetadataMap {
        let mut metadata = MetadataMap::new();
        metadata.insert_bin(PRINCIPAL_HEADER, MetadataValue::from_bytes(self.principal.as_bytes()));
        if !self.groups.is_empty() {
            let names: Vec<_> =
                self.groups.iter().filter_map(|group| group.strip_prefix(GROUP_PREFIX)).collect();
            metadata.insert_bin(GROUPS_HEADER, MetadataValue::from_bytes(names.join("\n").as_bytes()));
        }
        metadata.insert_bin(LABEL_HEADER, MetadataValue::from_bytes(self.client_id.as_bytes()));
        metadata.insert(ADDRESS_HEADER, self.address.to_string().parse().expect("an IP address is ASCII"));
        metadata.insert(PROOF_HEADER, encode_proof(self.proof).parse().expect("a proof is ASCII"));
        metadata
    }
}

/// The caller that another service wrote into a request with [`GrpcCaller::metadata`].
pub(crate) fn forwarded(headers: &HeaderMap, path: &str) -> Option<Caller> {
    let address = headers.get(ADDRESS_HEADER)?.to_str().ok()?.parse().ok()?;
    let metadata = MetadataMap::from_headers(headers.clone());
    let text =
        |name| Some::<Arc<str>>(String::from_utf8_lossy(&metadata.get_bin(name)?.to_bytes().ok()?).into());
    let proof = decode_proof(headers.get(PROOF_HEADER).and_then(|proof| proof.to_str().ok()).unwrap_or(""));
    let groups =
        text(GROUPS_HEADER).unwrap_or_default().lines().map(|name| format!("{GROUP_PREFIX}{name}")).collect();
    Some(Caller {
        principal: text(PRINCIPAL_HEADER)?,
        groups,
        client_id: text(LABEL_HEADER)?,
        address,
        proof,
        api: method_of(path),
    })
}

fn method_of(path: &str) -> Cow<'static, str> {
    path.rsplit('/').next().unwrap_or_default().to_owned().into()
}

fn encode_proof(proof: Proof) -> String {
    match proof {
        Proof::NotNeeded => "not-needed".to_owned(),
        Proof::Missing => "missing".to_owned(),
        Proof::Certificate => "certificate".to_owned(),
        Proof::Token => "token".to_owned(),
        Proof::Password { created_version } => created_version.to_string(),
    }
}

fn decode_proof(text: &str) -> Proof {
    match text {
        "not-needed" => Proof::NotNeeded,
        "certificate" => Proof::Certificate,
        "token" => Proof::Token,
        _ => text.parse().map_or(Proof::Missing, |created_version| Proof::Password { created_version }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_forwarded_caller_counts_on_the_internal_port_alone() {
        let proof = Proof::Password { created_version: 7 };
        let caller = Caller::anonymous([127, 0, 0, 9].into(), b"app").proved("zoë", proof);
        let headers = caller.metadata().into_headers();
        assert_eq!(forwarded(&headers, ""), Some(caller.clone()));
        let holder = caller.with_token("zoë", ["Group:/a b".into(), "Group:Group:ë".into()].into());
        assert_eq!(forwarded(&holder.metadata().into_headers(), ""), Some(holder));

        let peer = IpAddr::from([127, 0, 0, 1]);
        let direct = Caller::connected(peer, &headers, "");
        assert_eq!((&*direct.principal, direct.address), ("User:ANONYMOUS", peer));
    }
}

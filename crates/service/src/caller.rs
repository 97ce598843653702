//! Who is asking. A client listener decides it, and forwarded calls carry it to the internal port.

use std::net::IpAddr;
use std::sync::Arc;

use anabranch_api::transport::CLIENT_ID_HEADER;
use http::HeaderMap;
use tonic::metadata::{MetadataMap, MetadataValue};

const PRINCIPAL_HEADER: &str = "anabranch-caller-principal-bin";
const LABEL_HEADER: &str = "anabranch-caller-client-id-bin";
const ADDRESS_HEADER: &str = "anabranch-caller-address";
const ANONYMOUS: &str = "User:ANONYMOUS";
const MAX_CLIENT_ID_CHARS: usize = 255;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Caller {
    pub principal: Arc<str>,
    /// The label that the client gave itself. It proves nothing, and holds no control characters.
    pub client_id: Arc<str>,
    pub address: IpAddr,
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
        let label = String::from_utf8_lossy(label);
        let client_id: String = label.chars().filter(|c| !c.is_control()).take(MAX_CLIENT_ID_CHARS).collect();
        Self { principal: ANONYMOUS.into(), client_id: client_id.into(), address: peer.to_canonical() }
    }

    /// The caller that another service wrote into a request with [`Caller::metadata`].
    pub(crate) fn forwarded(headers: &HeaderMap) -> Option<Self> {
        let address = headers.get(ADDRESS_HEADER)?.to_str().ok()?.parse().ok()?;
        let metadata = MetadataMap::from_headers(headers.clone());
        let text = |name| Some(String::from_utf8_lossy(&metadata.get_bin(name)?.to_bytes().ok()?).into());
        Some(Self { principal: text(PRINCIPAL_HEADER)?, client_id: text(LABEL_HEADER)?, address })
    }

    /// The headers that carry this caller to an internal port.
    pub fn metadata(&self) -> MetadataMap {
        let mut metadata = MetadataMap::new();
        metadata.insert_bin(PRINCIPAL_HEADER, MetadataValue::from_bytes(self.principal.as_bytes()));
        metadata.insert_bin(LABEL_HEADER, MetadataValue::from_bytes(self.client_id.as_bytes()));
        metadata.insert(ADDRESS_HEADER, self.address.to_string().parse().expect("an IP address is ASCII"));
        metadata
    }

    /// A request to an internal port on this caller's behalf.
    pub fn request<T>(&self, message: T) -> tonic::Request<T> {
        tonic::Request::from_parts(self.metadata(), tonic::Extensions::default(), message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_forwarded_caller_counts_on_the_internal_port_alone() {
        let caller =
            Caller { principal: "User:zoë".into(), client_id: "app".into(), address: [127, 0, 0, 9].into() };
        let headers = caller.metadata().into_headers();
        assert_eq!(Caller::forwarded(&headers), Some(caller));

        let peer = IpAddr::from([127, 0, 0, 1]);
        let direct = Caller::connected(peer, &headers);
        assert_eq!((&*direct.principal, direct.address), (ANONYMOUS, peer));
    }
}

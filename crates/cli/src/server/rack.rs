//! A broker's rack: given, or the zone of its Kubernetes node.

use anabranch_api::Result;

use super::invalid;

#[derive(Debug, clap::Args)]
pub(super) struct Rack {
    /// Its rack or zone. A partition's replicas go to different ones where they can
    #[arg(long, env = "ANABRANCH_RACK", value_name = "NAME", value_parser = parse_rack)]
    rack: Option<String>,

    /// In a pod and without --rack, take the label topology.kubernetes.io/zone of this Kubernetes node as the rack
    #[arg(long, env = "ANABRANCH_RACK_FROM_NODE", value_name = "NODE", value_parser = parse_node)]
    rack_from_node: Option<String>,
}

impl Rack {
    /// Empty if there is none, and absent if that cannot be found out. A broker must start even while the Kubernetes
    /// API is down.
    pub(super) async fn find(self) -> Option<String> {
        let (None, Some(node)) = (&self.rack, &self.rack_from_node) else {
            return Some(self.rack.unwrap_or_default());
        };
        match anabranch_kubernetes::zone_of(node).await {
            Ok(Some(zone)) => Some(zone),
            Ok(None) => {
                tracing::info!("this broker has no rack, since node {node} has no zone");
                Some(String::new())
            }
            Err(error) => {
                tracing::warn!(
                    "this broker keeps its last rack, if it had one, since it cannot read the zone of node {node}: {error}"
                );
                None
            }
        }
    }
}

fn parse_rack(text: &str) -> Result<String> {
    let is_plain = text.len() <= 255 && !text.chars().any(char::is_control);
    is_plain
        .then(|| text.to_owned())
        .ok_or_else(|| invalid("a rack has at most 255 bytes, and no control characters"))
}

fn parse_node(text: &str) -> Result<String> {
    let is_name = text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '.' | '-'));
    is_name
        .then(|| text.to_owned())
        .ok_or_else(|| invalid("a node's name is made of letters, digits, '.' and '-'"))
}

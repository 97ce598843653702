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
    /// Empty if there is none. A broker with no rack is better than none at all, so a failure is only logged.
    pub(super) async fn find(self) -> String {
        let (None, Some(node)) = (&self.rack, &self.rack_from_node) else {
            return self.rack.unwrap_or_default();
        };
        match anabranch_kubernetes::zone_of(node).await {
            Ok(Some(zone)) => return zone,
            Ok(None) => tracing::info!("this broker has no rack, since node {node} has no zone"),
            Err(error) => tracing::warn!(
                "this broker has no rack until it restarts, since it cannot read the zone of node {node}: {error}"
            ),
        }
        String::new()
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

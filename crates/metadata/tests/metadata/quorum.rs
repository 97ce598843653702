//! Three metadata nodes.

use std::fs;
use std::path::PathBuf;

use anabranch_api::internal::raft_service_client::RaftServiceClient;
use anabranch_api::internal::{
    HeartbeatRequest, LatestVersionRequest, NodeKey, ProbeRequest, RaftMember, RaftVote, RequestVoteRequest,
    Role,
};
use anabranch_api::{Error, ErrorCode, NodeId};
use anabranch_metadata::Config;
use anabranch_server::Running;
use tempfile::TempDir;
use tokio::net::{TcpListener, TcpSocket};
use tokio_util::sync::CancellationToken;
use tonic::transport::Channel;

use crate::harness::*;

struct Trio {
    dir: TempDir,
    addresses: Vec<String>,
    /// Bound and never listening, so that no other test takes the port of a node that is down.
    ports: Vec<TcpSocket>,
    nodes: [Option<Running>; 3],
}

fn shared_socket(address: std::net::SocketAddr) -> TcpSocket {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_reuseport(true).unwrap();
    socket.bind(address).unwrap();
    socket
}

impl Trio {
    async fn start() -> Self {
        let ports: Vec<_> = (0..3).map(|_| shared_socket(([127, 0, 0, 1], 0).into())).collect();
        let addresses = ports.iter().map(|port| port.local_addr().unwrap().to_string()).collect();
        let mut trio = Self { dir: TempDir::new().unwrap(), addresses, ports, nodes: Default::default() };
        for node in 0..3 {
            trio.restart(node).await;
        }
        trio
    }

    fn data_dir(&self, node: usize) -> PathBuf {
        self.dir.path().join(node.to_string())
    }

    async fn restart(&mut self, node: usize) {
        let peers = (0..).map(NodeId).zip(self.addresses.iter().cloned()).collect();
        let mut config = Config::new(NodeId(node as i32), self.data_dir(node), peers);
        config.snapshot_interval = 8;
        let running = eventually(async || {
            let listener: TcpListener =
                shared_socket(self.ports[node].local_addr().unwrap()).listen(64).unwrap();
            match anabranch_metadata::start(config.clone(), listener, CancellationToken::new()).await {
                // A killed node lets go of its files in its own time.
                Err(error) if error.message().contains("in use") => None,
                outcome => Some(outcome.unwrap()),
            }
        });
        self.nodes[node] = Some(running.await);
    }

    /// Ends a node's tasks wherever they are, so that it hands nothing over.
    fn kill(&mut self, node: usize) {
        self.nodes[node] = None;
    }

    async fn stop(&mut self, node: usize) {
        stop(self.nodes[node].take().unwrap()).await;
    }

    async fn leader(&self) -> usize {
        eventually(async || {
            for node in (0..3).filter(|&node| self.nodes[node].is_some()) {
                if watch(&self.addresses[node]).await.is_ok() {
                    return Some(node);
                }
            }
            None
        })
        .await
    }

    fn raft(&self, node: usize) -> RaftServiceClient<Channel> {
        RaftServiceClient::new(anabranch_transport::channel(&self.addresses[node]).unwrap())
    }

    async fn member(&self, node: usize) -> Option<RaftMember> {
        self.raft(node).probe(ProbeRequest {}).await.unwrap().into_inner().member
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn three_nodes_survive_the_loss_of_their_leader() {
    let mut trio = Trio::start().await;
    let broker = Follower::join(&trio.addresses, Role::Broker, 1).await;
    create(&trio.addresses, "before", 2).await.unwrap();
    let first = trio.leader().await;
    let refusal = watch(&trio.addresses[(first + 1) % 3]).await.unwrap_err();
    assert_eq!(refusal.code(), ErrorCode::NotMetadataLeader);

    trio.kill(first);
    create(&trio.addresses, "after", 2).await.unwrap();
    trio.restart(first).await;
    trio.stop(trio.leader().await).await;
    create(&trio.addresses, "last", 2).await.unwrap();
    broker.sees(|image| ["before", "after", "last"].iter().all(|name| image.topic(name).is_some())).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_that_the_log_no_longer_reaches_catches_up_from_a_snapshot() {
    let mut trio = Trio::start().await;
    let broker = Follower::join(&trio.addresses, Role::Broker, 1).await;
    let behind = (trio.leader().await + 1) % 3;
    trio.stop(behind).await;
    create(&trio.addresses, "wide", 20_000).await.unwrap();
    stop(broker.running).await;
    churn(&trio.addresses, 30).await;

    // A leader may keep entries that it is trying to send, but a follower has purged them. With
    // only that follower left, nothing commits until the node that was behind has its snapshot.
    let leader = trio.leader().await;
    trio.stop(leader).await;
    trio.restart(behind).await;
    churn(&trio.addresses, 1).await;
    assert!(fs::metadata(trio.data_dir(behind).join("snapshot")).unwrap().len() > 500_000);

    // Of the two that then run, only it has that last change, so it must lead.
    trio.stop(3 - leader - behind).await;
    trio.restart(leader).await;
    assert_eq!(trio.leader().await, behind);
    let image = image(&trio.addresses[behind]).await;
    assert_eq!(image.topic("wide").unwrap().partitions.len(), 20_000);
    assert!(image.next_producer_id >= 31_000);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_leader_without_a_quorum_gives_no_version_ends_its_watches_and_leads_again_with_one() {
    let mut trio = Trio::start().await;
    let leader = trio.leader().await;
    let (_, _, mut updates) = watch(&trio.addresses[leader]).await.unwrap();
    let mut node = stub(&trio.addresses[leader]);
    node.latest_version(LatestVersionRequest {}).await.unwrap();
    trio.stop((leader + 1) % 3).await;
    trio.stop((leader + 2) % 3).await;
    let refused = Error::from(within(node.latest_version(LatestVersionRequest {})).await.unwrap_err());
    assert_eq!(refused.code(), ErrorCode::NotMetadataLeader);
    let ended = Error::from(within(updates.message()).await.unwrap_err());
    assert_eq!(ended.code(), ErrorCode::NotMetadataLeader);

    trio.restart((leader + 1) % 3).await;
    churn(&trio.addresses, 1).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_leader_that_may_have_been_replaced_ends_no_session_that_is_later_than_its_image() {
    let mut trio = Trio::start().await;
    let leader = trio.leader().await;
    let mut node = stub(&trio.addresses[leader]);
    let broker = Some(NodeKey { role: Role::Broker.into(), id: 1 });
    let heartbeat = HeartbeatRequest { node: broker, epoch: 1_000_000, ..HeartbeatRequest::default() };
    let refused = Error::from(node.heartbeat(heartbeat.clone()).await.unwrap_err());
    assert_eq!(refused.code(), ErrorCode::NodeFenced);
    trio.stop((leader + 1) % 3).await;
    trio.stop((leader + 2) % 3).await;
    let refused = Error::from(within(node.heartbeat(heartbeat)).await.unwrap_err());
    assert_eq!(refused.code(), ErrorCode::NotMetadataLeader);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_with_an_emptied_directory_neither_founds_nor_votes() {
    let mut trio = Trio::start().await;
    churn(&trio.addresses, 1).await;
    let target = trio.member(0).await;
    trio.stop(0).await;
    fs::remove_dir_all(trio.data_dir(0)).unwrap();
    trio.restart(0).await;
    churn(&trio.addresses, 20).await;

    let vote = Some(RaftVote { term: 99, node_id: 1, committed: false });
    let refusal = trio.raft(0).request_vote(RequestVoteRequest { target, vote, ..Default::default() }).await;
    assert_eq!(refusal.unwrap_err().code(), tonic::Code::FailedPrecondition);
    assert!(trio.raft(0).probe(ProbeRequest {}).await.unwrap().into_inner().empty);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pre_vote_for_a_node_that_is_behind_is_refused_and_changes_no_term() {
    let trio = Trio::start().await;
    let leader = trio.leader().await;
    let vote = Some(RaftVote { term: 99, node_id: (leader as u64 + 1) % 3, committed: false });
    let request =
        RequestVoteRequest { target: trio.member(leader).await, vote, pre_vote: true, ..Default::default() };
    let answer = trio.raft(leader).request_vote(request).await.unwrap().into_inner();
    assert!(!answer.granted && answer.vote.unwrap().term < 99);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_replacement_catches_up_from_a_snapshot_and_votes_and_the_old_directory_stays_out() {
    let mut trio = Trio::start().await;
    let client = anabranch_server::MetadataClient::new(&trio.addresses).unwrap();
    let replace = async || {
        let request = anabranch_api::internal::ReplaceNodeRequest { id: 0 };
        client.call(TIMEOUT, async |mut stub| stub.replace_node(request).await).await
    };
    churn(&trio.addresses, 30).await;
    let old = trio.member(0).await;
    let aside = trio.dir.path().join("old");
    trio.stop(0).await;
    fs::rename(trio.data_dir(0), &aside).unwrap();
    trio.restart(0).await;
    replace().await.unwrap();
    assert_ne!(trio.member(0).await, old);
    assert!(trio.data_dir(0).join("snapshot").exists());

    // Nothing commits now without the replacement.
    trio.stop(1).await;
    churn(&trio.addresses, 1).await;

    trio.restart(1).await;
    trio.stop(0).await;
    fs::remove_dir_all(trio.data_dir(0)).unwrap();
    fs::rename(&aside, trio.data_dir(0)).unwrap();
    trio.restart(0).await;
    assert!(replace().await.unwrap_err().message().contains("neither empty nor this cluster's"));
    churn(&trio.addresses, 1).await;
    assert_ne!(trio.leader().await, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn peers_notice_an_older_copy_which_then_stays_out_until_it_is_replaced() {
    let mut trio = Trio::start().await;
    churn(&trio.addresses, 1).await;
    let older = trio.dir.path().join("older");
    trio.stop(0).await;
    copy_dir(&trio.data_dir(0), &older);
    trio.restart(0).await;
    // Only node 1 sees node 0 store these, and it is restarted too.
    trio.stop(2).await;
    churn(&trio.addresses, 3).await;
    trio.stop(0).await;
    trio.stop(1).await;

    copy_dir(&older, &trio.data_dir(0));
    trio.restart(1).await;
    trio.restart(0).await;
    let refusal = within(trio.nodes[0].take().unwrap().wait()).await.unwrap_err();
    assert!(refusal.message().contains("is an older copy") && refusal.message().contains("replace-metadata"));
    let as_node_0 = |config: &mut Config| {
        config.id = NodeId(0);
        config.peers = [(NodeId(0), config.peers[&NodeId(1)].clone())].into();
    };
    assert!(Lone::refusal(&trio.data_dir(0), as_node_0).await.contains("is an older copy"));

    fs::remove_dir_all(trio.data_dir(0)).unwrap();
    trio.restart(0).await;
    trio.restart(2).await;
    let client = anabranch_server::MetadataClient::new(&trio.addresses).unwrap();
    let request = anabranch_api::internal::ReplaceNodeRequest { id: 0 };
    client.call(TIMEOUT, async |mut stub| stub.replace_node(request).await).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn an_older_copy_and_a_node_that_was_away_elect_nobody_while_a_broker_has_seen_more() {
    let mut trio = Trio::start().await;
    let broker = Follower::join(&trio.addresses, Role::Broker, 1).await;
    for node in 0..3 {
        let stamp = trio.data_dir(node).join("node.properties");
        eventually(async || fs::read_to_string(&stamp).unwrap().contains("cluster.id").then_some(())).await;
    }
    let older = trio.dir.path().join("older");
    trio.stop(0).await;
    copy_dir(&trio.data_dir(0), &older);
    trio.stop(2).await;
    trio.restart(0).await;
    create(&trio.addresses, "committed", 1).await.unwrap();
    broker.sees(|image| image.topic("committed").is_some()).await;
    trio.stop(0).await;
    trio.stop(1).await;

    copy_dir(&older, &trio.data_dir(0));
    trio.restart(0).await;
    trio.restart(2).await;
    for node in [0, 2] {
        refuses_with(&trio.addresses[node], "waits for a peer that has it").await;
    }
    trio.restart(1).await;
    within(trio.nodes[0].take().unwrap().wait()).await.unwrap_err();
    assert_eq!(trio.leader().await, 1);
    assert!(image(&trio.addresses[1]).await.topic("committed").is_some());
    stop(broker.running).await;
}

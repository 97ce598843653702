//! This process plays both ends: it calls as broker 1, and answers as broker 2.

use super::*;
use crate::within_deadline;

const CALLER: Party = Party::Node(Node::Broker(1));
const CALLEE: Party = Party::Node(Node::Broker(2));

async fn connected() -> (Network, TcpStream, TcpStream) {
    let network = Network::new();
    let port = Port::free();
    network.note_process(Node::Broker(1), std::process::id());
    let listener = TcpListener::bind(port.to_string()).await.unwrap();
    let caller = TcpStream::connect(network.proxy(None, Node::Broker(2), &port).to_string()).await.unwrap();
    (network, caller, listener.accept().await.unwrap().0)
}

async fn expect_passes(from: &mut TcpStream, to: &mut TcpStream) {
    from.write_u8(1).await.unwrap();
    assert_eq!(within_deadline("a byte", to.read_u8()).await.unwrap(), 1);
}

async fn expect_held(from: &mut TcpStream, to: &mut TcpStream) {
    from.write_u8(2).await.unwrap();
    assert!(tokio::time::timeout(Duration::from_millis(500), to.read_u8()).await.is_err());
}

#[tokio::test]
async fn a_cut_of_bytes_holds_one_direction_until_it_heals() {
    let (network, mut caller, mut callee) = connected().await;
    network.cut([Cut::Bytes(CALLEE, CALLER), Cut::Bytes(Party::Node(Node::Broker(3)), CALLEE)]);
    expect_held(&mut callee, &mut caller).await;
    expect_passes(&mut caller, &mut callee).await;
    network.heal(Held::ArriveLate);
    assert_eq!(within_deadline("the held byte", caller.read_u8()).await.unwrap(), 2);
}

#[tokio::test]
async fn a_cut_of_calls_holds_only_the_callers_connections_and_what_it_held_can_be_lost() {
    let (network, mut caller, mut callee) = connected().await;
    network.cut([Cut::Calls(CALLEE, CALLER)]);
    expect_passes(&mut callee, &mut caller).await;
    network.cut([Cut::Calls(CALLER, CALLEE)]);
    expect_held(&mut callee, &mut caller).await;
    expect_held(&mut caller, &mut callee).await;
    network.heal(Held::AreLost);
    assert!(within_deadline("the end", callee.read_u8()).await.is_err());
}

//! What a broker's or coordinator's process does to stay in the cluster: registering, heartbeats and the watch.

use std::sync::Arc;

use anabranch_api::ErrorCode;
use anabranch_api::internal::{HeartbeatRequest, NodeDetails, NodeKey, RegisterRequest, Role};
use anabranch_cluster::{Image, MAX_CLUSTER_VERSION, MIN_CLUSTER_VERSION};
use anabranch_server::SessionListener;
use anabranch_server::clock::Clock;

use crate::net::{Address, Call, Message, Net, Stream};

#[derive(Debug)]
pub(crate) struct Session {
    address: Address,
    request: RegisterRequest,
    holder: Option<Arc<dyn SessionListener>>,
    pub(crate) clock: Arc<Clock>,
    /// The registration that has no answer yet.
    call: Option<Call>,
    pub(crate) epoch: u64,
    pub(crate) watch: Stream,
    pub(crate) image: Arc<Image>,
}

impl Session {
    pub(crate) fn new(
        net: &mut Net,
        address: Address,
        directory: u64,
        intact_since_epoch: u64,
        holder: Option<Arc<dyn SessionListener>>,
        clock: Arc<Clock>,
    ) -> Self {
        let (role, id) = match address {
            Address::Broker(id) => (Role::Broker, id),
            Address::Coordinator(id) => (Role::Coordinator, id),
            _ => unreachable!("clients do not register"),
        };
        let details = NodeDetails {
            incarnation: net.unique().to_string(),
            directory_id: directory.to_string(),
            internal_address: format!("{address:?}"),
            rack: if role == Role::Broker { net.rack(id) } else { "" }.to_owned(),
            min_version: MIN_CLUSTER_VERSION,
            max_version: MAX_CLUSTER_VERSION,
            ..NodeDetails::default()
        };
        let request = RegisterRequest {
            role: role.into(),
            id: Some(id as i32),
            details: Some(details),
            intact_since_epoch,
            ..RegisterRequest::default()
        };
        let mut session = Self {
            address,
            request,
            holder,
            clock,
            call: None,
            epoch: 0,
            watch: watch(net, address),
            image: Arc::default(),
        };
        session.register(net);
        session
    }

    pub(crate) fn incarnation(&self) -> &str {
        self.request.details.as_ref().map_or("", |details| &details.incarnation)
    }

    fn register(&mut self, net: &mut Net) {
        self.request.log_reports =
            self.holder.as_ref().map(|holder| holder.end_session()).unwrap_or_default();
        self.request.stored_version = self.holder.as_ref().and_then(|holder| holder.stored_version());
        self.call = Some(net.unique());
        self.tick(net);
    }

    pub(crate) fn tick(&mut self, net: &mut Net) {
        if net.notices_break(self.watch) {
            self.watch = watch(net, self.address);
        }
        match self.call {
            Some(call) => {
                net.send(self.address, Address::Metadata, Message::Register(call, self.request.clone()))
            }
            None => self.beat(net, false),
        }
    }

    pub(crate) fn beat(&self, net: &mut Net, stopping: bool) {
        let mut request = HeartbeatRequest {
            node: Some(NodeKey { role: self.request.role, id: self.request.id.unwrap_or_default() }),
            epoch: self.epoch,
            applied_version: self.image.version,
            seen: None,
            stopping,
            authenticates: self.request.authenticates,
            incarnation: self.incarnation().to_owned(),
            ..HeartbeatRequest::default()
        };
        let sent = self.clock.describe(&mut request);
        self.holder.iter().for_each(|holder| holder.describe(&mut request));
        net.send(self.address, Address::Metadata, Message::Heartbeat(sent, request));
    }

    /// Takes in a message from the metadata service.
    pub(crate) fn handle(&mut self, net: &mut Net, message: Message) {
        match message {
            Message::Registered(call, Ok(granted)) if self.call == Some(call) => {
                (self.call, self.epoch, self.request.intact_since_epoch) =
                    (None, granted.epoch, granted.epoch);
                self.holder.iter().for_each(|holder| holder.begin_session(&granted));
                self.beat(net, false);
            }
            Message::Registered(call, Err(error)) if self.call == Some(call) => {
                assert!(
                    error.code() == ErrorCode::NodeFenced || error.is_retriable(),
                    "{:?} is refused: {error}",
                    self.address
                );
            }
            Message::Heard(epoch, sent, response) if epoch == self.epoch => {
                self.clock.hear(sent, &response);
                self.holder.iter().for_each(|holder| holder.hear(sent.steady_ms, &response));
            }
            Message::Fenced(epoch) if epoch == self.epoch && self.call.is_none() => self.register(net),
            Message::Image(stream, image) if stream == self.watch => self.image = image,
            _ => {}
        }
    }
}

fn watch(net: &mut Net, address: Address) -> Stream {
    let stream = net.open(address, Address::Metadata);
    net.write(stream, address, Message::Watch(stream));
    stream
}

//! A coordinator: the real state machines for the two shards in use, claimed, replayed and written as its shell does.

mod errands;
mod groups;
mod load;
mod transactions;

use self::groups::Groups;
use self::load::Slot;
use self::transactions::Transactions;
use crate::checks::Checks;
use crate::net::{Address, Message, Net};
use crate::session::Session;

const TICK_MS: u64 = 250;

#[derive(Debug)]
pub(crate) struct Coordinator {
    id: usize,
    pub(crate) session: Option<Session>,
    groups: Slot<Groups>,
    /// Absent in a run without transactions.
    transactions: Option<Slot<Transactions>>,
}

impl Coordinator {
    pub(crate) fn new(net: &mut Net, id: usize, has_transactions: bool) -> Self {
        net.remind(Address::Coordinator(id), 0, Message::Tick);
        Self {
            id,
            session: None,
            groups: Slot::new(id),
            transactions: has_transactions.then(|| Slot::new(id)),
        }
    }

    pub(crate) fn start(&mut self, net: &mut Net) {
        if self.session.is_none() {
            let process_id = net.unique();
            let clock = net.clock.for_process(process_id);
            self.session = Some(Session::new(net, Address::Coordinator(self.id), 0, 0, None, clock));
        }
    }

    pub(crate) fn kill(&mut self, net: &mut Net) {
        (self.session, self.groups) = (None, Slot::new(self.id));
        self.transactions.iter_mut().for_each(|slot| *slot = Slot::new(self.id));
        net.close_all_of(Address::Coordinator(self.id));
    }

    pub(crate) fn handle(&mut self, net: &mut Net, checks: &mut Checks, from: Address, message: Message) {
        if let Message::Tick = message {
            net.remind(Address::Coordinator(self.id), TICK_MS, Message::Tick);
        }
        let Some(session) = &mut self.session else {
            return if let Message::Say(stream, _) = message {
                net.close(stream)
            };
        };
        match message {
            Message::Tick => session.tick(net),
            Message::Registered(..) | Message::Heard(..) | Message::Fenced(_) | Message::Image(..) => {
                session.handle(net, message.clone())
            }
            _ => {}
        }
        // Each shard takes what is meant for it.
        self.groups.handle(net, session, checks, from, &message);
        self.transactions.iter_mut().for_each(|slot| slot.handle(net, session, checks, from, &message));
    }
}

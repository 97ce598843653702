//! A leader's part in the mirror: the real copier, driven as a fetcher drives it, and sealing.

use std::sync::Arc;

use anabranch_api::internal::PromoteTopic;
use anabranch_api::internal::mirror_edit::Edit;
use anabranch_broker::{Copier, CopyError, Replicas, Want};
use anabranch_cluster::PartitionId;

use crate::mirror::{TOPIC, Told};
use crate::net::{Address, Call, Message, Net};

const TIMEOUT_MS: u64 = 1000;

#[derive(Debug, Default)]
pub(super) struct Copying {
    copier: Option<Copier>,
    /// The question that has no answer yet, and when it was sent.
    awaited: Option<(Call, u64)>,
}

impl Copying {
    pub(super) fn tick(&mut self, net: &mut Net, address: Address, replicas: &Arc<Replicas>) {
        let image = replicas.image();
        let Some(topic) = image.topic(TOPIC).filter(|topic| topic.mirrored().is_some()) else { return };
        let id = PartitionId::new(topic.id, 0);
        if topic.followed().is_none() {
            let progress = replicas.seal_mirrored(id).and_then(|()| replicas.mirror_progress(id));
            if let Some(sealed) = progress.ok().and_then(|progress| progress.sealed) {
                let promoted =
                    PromoteTopic { topic_id: topic.id.to_bytes(), logs: vec![sealed], ..Default::default() };
                net.send(address, Address::Metadata, Message::EditMirror(Edit::Promote(promoted)));
            }
            return;
        }
        if !self.copier.as_ref().is_some_and(Copier::is_current) {
            *self = Self { copier: Copier::open(replicas, id).ok(), awaited: None };
        }
        if self.awaited.take_if(|(_, sent_ms)| *sent_ms + TIMEOUT_MS <= net.now_ms).is_some() {
            self.copier.iter_mut().for_each(|copier| copier.fail("no answer".to_owned()));
        }
        self.ask(net, address);
    }

    fn ask(&mut self, net: &mut Net, address: Address) {
        let want = self.copier.as_mut().map_or(Want::Nothing, Copier::want);
        if self.awaited.is_none() && want != Want::Nothing {
            let call = net.unique();
            self.awaited = Some((call, net.now_ms));
            net.send(address, Address::Mirror, Message::Ask(call, want));
        }
    }

    pub(super) fn take(&mut self, net: &mut Net, address: Address, call: Call, told: Told) {
        let is_awaited = self.awaited.take_if(|(awaited, _)| *awaited == call).is_some();
        let Some(copier) = self.copier.as_mut().filter(|_| is_awaited) else { return };
        let has_more = !matches!(&told, Told::Records(records) if records.batches.is_empty());
        let taken = match told {
            Told::Ends(start, end) => copier.take_ends(start, end),
            Told::Records(records) => copier.take_records(records).and_then(|()| Ok(copier.follow_start()?)),
            Told::OutOfRange => return copier.out_of_range(),
        };
        match taken {
            Ok(()) if has_more => self.ask(net, address),
            Ok(()) => {}
            Err(CopyError::Failed(error)) => copier.fail(error.to_string()),
            Err(CopyError::Stop(reason)) => panic!("the mirror stopped, and its source is sound: {reason}"),
        }
    }
}

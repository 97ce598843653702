//! What the shard of groups asks of other services as it switches widths.

use std::collections::BTreeMap;

use anabranch_api::internal::ShowLanesRequest;
use anabranch_api::{Error, ErrorCode};
use anabranch_cluster::PartitionId;
use anabranch_coordinator::machine::{Errand, PartitionOffsets, Shard};

use super::load::Place;
use crate::net::{Address, Call, Message, leader_of};

const TIMEOUT_MS: u64 = 2000;

#[derive(Debug, Default)]
pub(super) struct Errands(BTreeMap<Call, Running>);

#[derive(Debug)]
struct Running {
    errand: Errand,
    sent_ms: u64,
    /// A survey's, by partition.
    answers: BTreeMap<i32, PartitionOffsets>,
}

impl Errands {
    pub(super) fn start(&mut self, at: &mut Place<'_>, errand: Errand) {
        let call = at.net.unique();
        match &errand {
            Errand::Show(show) => {
                let lanes = Some(show.lanes.clone());
                let request = ShowLanesRequest { lanes, partitions: show.partitions, shard_epoch: at.epoch };
                at.net.send(at.address, Address::Metadata, Message::Show(call, request));
            }
            Errand::Survey(survey) => {
                for inspection in survey.inspections() {
                    let id =
                        PartitionId::try_from(inspection.partition.clone()).expect("it names a partition");
                    if let Some(leader) = leader_of(&at.session.image, id) {
                        at.net.send(at.address, leader, Message::Inspect(call, inspection));
                    }
                }
            }
        }
        self.0.insert(call, Running { errand, sent_ms: at.net.now_ms, answers: BTreeMap::new() });
    }

    pub(super) fn tick(&mut self, at: &Place<'_>, shard: &mut Shard) {
        for (_, late) in self.0.extract_if(.., |_, running| at.net.now_ms >= running.sent_ms + TIMEOUT_MS) {
            let error = Error::new(ErrorCode::TimedOut, "no answer");
            match late.errand {
                Errand::Show(show) => shard.shown(&show, Err(error), at.time()),
                Errand::Survey(survey) => shard.surveyed(survey, Err(error), at.time()),
            }
        }
    }

    pub(super) fn hear(&mut self, at: &Place<'_>, shard: &mut Shard, message: &Message) {
        let (Message::Shown(call, _) | Message::Inspected(call, ..)) = message else { return };
        let Some(mut running) = self.0.remove(call) else { return };
        match (message, &running.errand) {
            (Message::Shown(_, outcome), Errand::Show(show)) => shard.shown(show, outcome.clone(), at.time()),
            (Message::Inspected(_, index, answer), Errand::Survey(survey)) => {
                match answer.clone().and_then(PartitionOffsets::try_from) {
                    Ok(answer) => _ = running.answers.insert(*index, answer),
                    Err(error) => return shard.surveyed(survey.clone(), Err(error), at.time()),
                }
                if running.answers.len() < survey.inspections().len() {
                    self.0.insert(*call, running);
                } else {
                    shard.surveyed(survey.clone(), Ok(running.answers.into_values().collect()), at.time());
                }
            }
            _ => unreachable!("an answer is of its call's kind"),
        }
    }
}

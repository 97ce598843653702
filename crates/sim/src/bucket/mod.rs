//! A bucket that fails, stalls and loses answers, and the brokers' real tasks that use it.

mod check;
mod host;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use anabranch_api::{Error, ErrorCode, Result};
use anabranch_bucket::names::RangeName;
use anabranch_cluster::Image;
use bytes::Bytes;

pub(crate) use self::host::{Reply, Tasks};
use crate::cases::Case;
use crate::checks::Checks;
use crate::net::{Address, Message, Net};

pub(crate) const URL: &str = "s3://simulated";

#[derive(Clone, Debug)]
pub(crate) enum Request {
    Put(String, Bytes),
    Get(String, Option<Range<u64>>),
    List(String),
    Delete(Vec<String>),
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Response {
    content: Option<Bytes>,
    names: Vec<String>,
}

type Objects = BTreeMap<String, Bytes>;

fn serve(objects: &mut Objects, request: Request) -> Response {
    let mut response = Response::default();
    match request {
        Request::Put(name, content) => drop(objects.insert(name, content)),
        Request::Get(name, range) => {
            let part = |whole: &Bytes| {
                range.map_or(whole.clone(), |range| whole.slice(range.start as usize..range.end as usize))
            };
            response.content = objects.get(&name).map(part);
        }
        Request::List(dir) => {
            response.names =
                objects.keys().filter(|name| name.starts_with(&format!("{dir}/"))).cloned().collect()
        }
        Request::Delete(names) => names.iter().for_each(|name| drop(objects.remove(name))),
    }
    response
}

/// How the bucket treats the requests that reach it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Mood {
    #[default]
    Working,
    Refusing,
    /// It does half of what it is asked, and says that it has failed.
    Failing,
    /// It does what it is asked, and half of the answers are lost.
    LosingAnswers,
}

#[derive(Debug, Default)]
pub(crate) struct Bucket {
    objects: Objects,
    mood: Mood,
    /// The objects that the metadata has ever pointed to.
    committed: BTreeSet<String>,
    /// The image with which the objects were last checked.
    checked: Image,
}

impl Bucket {
    /// Makes the bucket worse or better, and says whether that was a fault.
    pub(crate) fn disturb(&mut self, net: &mut Net) -> bool {
        self.mood = match net.random.u8(..12) {
            0 => Mood::Refusing,
            1 => Mood::Failing,
            2 => Mood::LosingAnswers,
            3 => {
                let until_ms = net.now_ms + net.random.u64(..6000);
                net.note(format_args!("FAULT the bucket stalls until {until_ms} ms"));
                net.paused.insert(Address::Bucket, until_ms);
                return true;
            }
            _ => Mood::Working,
        };
        net.note(format_args!("the bucket is {:?}", self.mood));
        self.mood != Mood::Working
    }

    pub(crate) fn repair(&mut self) {
        self.mood = Mood::Working;
    }

    pub(crate) fn handle(
        &mut self,
        net: &mut Net,
        image: &Image,
        checks: &Checks,
        from: Address,
        message: Message,
    ) {
        let Message::ToBucket(call, request) = message else { unreachable!("the bucket got {message:?}") };
        let failure = || Err(Error::new(ErrorCode::Unavailable, "503 Slow Down"));
        let is_served = self.mood != Mood::Refusing && (self.mood != Mood::Failing || net.random.bool());
        let response: Result<_> =
            if is_served { Ok(self.apply(net, image, checks, request)) } else { failure() };
        let response = if self.mood == Mood::Failing { failure() } else { response };
        if self.mood != Mood::LosingAnswers || net.random.bool() {
            net.send(Address::Bucket, from, Message::Replied(call, response.map(Reply::Bucket)));
        }
    }

    fn apply(&mut self, net: &mut Net, image: &Image, checks: &Checks, request: Request) -> Response {
        let Request::Delete(names) = &request else { return serve(&mut self.objects, request) };
        if names.iter().any(|name| RangeName::parse(name).is_some() && !self.committed.contains(name)) {
            net.reach(Case::UncommittedObjectSwept);
        }
        let response = serve(&mut self.objects, request);
        check::copies(&self.objects, image, &Image::default(), checks);
        check::restore_point(&self.objects, image, checks);
        response
    }

    /// Call it after each change of the metadata.
    pub(crate) fn observe(&mut self, image: &Image, checks: &Checks) {
        let manifests = image.remote_logs.values().filter_map(|log| log.copy.manifest.as_ref());
        self.committed.extend(manifests.map(|manifest| manifest.object.clone()));
        check::copies(&self.objects, image, &self.checked, checks);
        let latest = |image: &Image| image.bucket.as_ref().and_then(|bucket| bucket.latest.clone());
        if latest(image) != latest(&self.checked) {
            check::restore_point(&self.objects, image, checks);
        }
        self.checked = image.clone();
    }

    /// Whether the last restore point has every record, and nothing is left that a restore point does not need.
    pub(crate) fn is_settled(&self, image: &Image, checks: &Checks) -> bool {
        check::is_complete_and_tidy(&self.objects, image, checks)
    }
}

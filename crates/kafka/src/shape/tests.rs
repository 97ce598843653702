//! A seeded fuzzer for the guard. A request that it passed wrongly would end the test with a failed allocation, or
//! leave the decoder at another place than the guard.

use bytes::{BufMut, Bytes};
use fastrand::Rng;

use super::*;
use crate::apis::{self, Api};

/// `FUZZ_ROUNDS` lengthens the run.
fn rounds() -> u64 {
    std::env::var("FUZZ_ROUNDS").map_or(400, |rounds| rounds.parse().unwrap())
}

struct Maker {
    out: Vec<u8>,
    random: Rng,
    version: i16,
    flexible: bool,
    /// Only brokers send a tagged string, and it is not mended.
    is_tagged: bool,
}

impl Maker {
    fn length(&mut self, short: bool) -> usize {
        let length = self.random.usize(0..4);
        match (self.flexible, short) {
            (true, _) => self.out.put_u8(length as u8 + 1),
            (false, true) => self.out.put_i16(length as i16),
            (false, false) => self.out.put_i32(length as i32),
        }
        length
    }

    fn bytes(&mut self, len: usize) {
        (0..len).for_each(|_| self.out.push(self.random.u8(..128)));
    }

    /// Not UTF-8, as a rule.
    fn text(&mut self) {
        let len = self.length(true);
        (0..len).for_each(|_| self.out.push(self.random.u8(..if self.is_tagged { 0x80 } else { 0xff })));
    }

    fn structure(&mut self, fields: &[Shape]) {
        fields.iter().for_each(|field| self.field(field));
        if !self.flexible {
            return;
        }
        let mut tagged = Vec::new();
        for field in fields {
            if let Shape::Tagged(tag, shape) = field {
                let start = self.out.len();
                self.is_tagged = true;
                self.field(shape);
                self.is_tagged = false;
                tagged.push((*tag as u8, self.out.split_off(start)));
            }
        }
        // Every low tag that the shape does not list: the decoder had better not know it either.
        let unknown = (0..4).filter(|tag| tagged.iter().all(|(known, _)| known != tag));
        tagged.extend(unknown.map(|tag| (tag, vec![0xff; 3])).collect::<Vec<_>>());
        tagged.retain(|(_, value)| !value.is_empty() && self.random.u8(..4) == 0);
        self.out.push(tagged.len() as u8);
        tagged.iter().for_each(|(tag, value)| self.out.extend([*tag, value.len() as u8].iter().chain(value)));
    }

    fn field(&mut self, shape: &Shape) {
        match *shape {
            Shape::Fixed(len) => self.bytes(len),
            Shape::Text => self.text(),
            Shape::Blob => {
                let len = self.length(false);
                self.bytes(len);
            }
            Shape::List(item) => (0..self.length(false)).for_each(|_| self.field(item)),
            Shape::Rows(row) | Shape::FewRows(row) => {
                (0..self.length(false)).for_each(|_| self.structure(row))
            }
            Shape::Struct(fields) => self.structure(fields),
            Shape::Maybe(fields) if self.random.bool() => {
                self.out.push(1);
                self.structure(fields);
            }
            Shape::Maybe(_) => self.out.push(0xff),
            Shape::Since(first, shape) if self.version >= first => self.field(shape),
            Shape::Until(last, shape) if self.version <= last => self.field(shape),
            Shape::Since(..) | Shape::Until(..) | Shape::Tagged(..) => {}
        }
    }
}

fn for_each_request(mut test: impl FnMut(&Api, i16, Vec<u8>, &mut Rng)) {
    for api in apis::all() {
        for version in api.versions.clone() {
            for seed in 0..rounds() {
                let mut maker = Maker {
                    out: Vec::new(),
                    random: Rng::with_seed(seed),
                    version,
                    flexible: api.is_flexible(version),
                    is_tagged: false,
                };
                maker.structure(api.shape);
                test(api, version, maker.out, &mut maker.random);
            }
        }
    }
}

/// What each leaves unread.
fn guard_and_decoder(api: &Api, version: i16, request: &[u8]) -> Checked<(usize, Result<usize, String>)> {
    let mut walk = Walk::new(request, version, api.is_flexible(version));
    walk.structure(api.shape)?;
    let mut bytes = walk.with_valid_text(Bytes::copy_from_slice(request))?;
    Ok((walk.rest.len(), (api.decode)(&mut bytes, version).map(|()| bytes.len())))
}

#[test]
fn each_shape_is_the_layout_that_the_decoder_reads() {
    for_each_request(|api, version, request, _| {
        let left = guard_and_decoder(api, version, &request);
        assert_eq!(left, Ok((0, Ok(0))), "{:?} v{version}: {request:?}", api.key);
    });
}

#[test]
fn a_damaged_request_is_refused_or_read_as_the_guard_read_it() {
    const LIES: [&[u8]; 5] =
        [&[0x7f, 0xff, 0xff, 0xff], &[0xff, 0xff, 0xff, 0xff, 0x0f], &[0xff; 6], &[0], &[1]];
    let mut refused = 0;
    let mut passed = 0;
    for_each_request(|api, version, mut request, random| {
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..=request.len());
            let end = (at + random.usize(..5)).min(request.len());
            match random.u8(..8) {
                0 => request.truncate(at),
                1..4 => drop(request.splice(at..end, LIES[random.usize(..LIES.len())].iter().copied())),
                _ => request[at..end].fill_with(|| random.u8(..) >> random.u8(..8)),
            }
        }
        match guard_and_decoder(api, version, &request) {
            Err(_) => refused += 1,
            Ok((_, Err(_))) => {}
            Ok((guard, Ok(decoder))) => {
                passed += 1;
                assert_eq!(guard, decoder, "{:?} v{version}: {request:?}", api.key);
            }
        }
    });
    assert!(refused > 1000 && passed > 1000, "{refused} refused, {passed} passed");
}

#[test]
fn a_request_of_many_tiny_items_is_refused() {
    let mut request = (MAX_ITEMS as i32 + 1).to_be_bytes().to_vec();
    request.resize(4 + MAX_ITEMS + 1, 0);
    let checked = Walk::new(&request, 0, false).structure(&[Shape::List(&I8)]);
    assert_eq!(checked, Err("it has more than 250,000 items"));
}

#[test]
fn many_items_may_come_under_a_legal_name_and_only_a_few_under_a_longer_one() {
    let check = |name_bytes: usize, items: usize| {
        let mut request = Vec::new();
        request.put_i16(name_bytes as i16);
        request.put_bytes(b'a', name_bytes);
        request.put_i32(items as i32);
        request.put_bytes(0, items);
        Walk::new(&request, 0, false).structure(&[Shape::Text, Shape::List(&I8)])
    };
    assert_eq!(check(255, MAX_ITEMS), Ok(()));
    assert_eq!(check(32_767, 1000), Ok(()));
    assert_eq!(check(32_767, 2000), Err("it lists many items under a name that is too long"));
}

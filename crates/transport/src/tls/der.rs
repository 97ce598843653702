//! DER's elements, with their bytes kept as they are.

use asn1_rs::{Any, FromDer};

pub const OCTET_STRING: u8 = 0x04;
pub const OID: u8 = 0x06;
pub const SEQUENCE: u8 = 0x30;

#[derive(Clone, Copy, Debug)]
pub struct Element<'a> {
    /// The tag, the length and the content.
    pub encoded: &'a [u8],
    pub content: &'a [u8],
}

impl<'a> Element<'a> {
    pub fn tag(&self) -> u8 {
        self.encoded[0]
    }

    /// The elements within it, if there are exactly `N`.
    pub fn parts<const N: usize>(&self) -> Option<[Element<'a>; N]> {
        elements(self.content)?.try_into().ok()
    }
}

/// The elements of a sequence's or set's content, in their order.
pub fn elements(mut bytes: &[u8]) -> Option<Vec<Element<'_>>> {
    let mut elements = Vec::new();
    while !bytes.is_empty() {
        let (rest, any) = Any::from_der(bytes).ok()?;
        elements.push(Element { encoded: &bytes[..bytes.len() - rest.len()], content: any.data });
        bytes = rest;
    }
    Some(elements)
}

/// The element that is all of `bytes`.
pub fn only(bytes: &[u8]) -> Option<Element<'_>> {
    let [element] = elements(bytes)?.try_into().ok()?;
    Some(element)
}

/// An element whose content is these parts.
pub fn encode(tag: u8, parts: &[&[u8]]) -> Vec<u8> {
    let content = parts.concat();
    let digits: Vec<u8> = content.len().to_be_bytes().into_iter().skip_while(|digit| *digit == 0).collect();
    match content.len() {
        short @ ..0x80 => [&[tag, short as u8][..], &content].concat(),
        _ => [&[tag, 0x80 | digits.len() as u8][..], &digits, &content].concat(),
    }
}

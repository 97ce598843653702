//! A certificate's subject in RFC 2253's form, as Kafka makes a principal of it: `CN=billing,O=Acme`.

use std::fmt::Write;

use rustls::pki_types::CertificateDer;

/// The attributes that have a short name, by their encoded object identifiers.
const NAMES: [(&[u8], &str); 9] = [
    (b"\x55\x04\x03", "CN"),
    (b"\x55\x04\x06", "C"),
    (b"\x55\x04\x07", "L"),
    (b"\x55\x04\x08", "ST"),
    (b"\x55\x04\x09", "STREET"),
    (b"\x55\x04\x0a", "O"),
    (b"\x55\x04\x0b", "OU"),
    (b"\x09\x92\x26\x89\x93\xf2\x2c\x64\x01\x01", "UID"),
    (b"\x09\x92\x26\x89\x93\xf2\x2c\x64\x01\x19", "DC"),
];
/// UTF8String, PrintableString and IA5String.
const TEXT_TAGS: [u8; 3] = [0x0c, 0x13, 0x16];

/// `None` if it is empty or malformed, and so names nobody.
pub(super) fn of(certificate: &CertificateDer<'_>) -> Option<String> {
    let certificate = webpki::EndEntityCert::try_from(certificate).ok()?;
    let mut parts = Vec::new();
    for (_, set) in elements(certificate.subject())? {
        let attributes: Option<Vec<_>> =
            elements(set)?.into_iter().map(|(_, pair)| attribute(pair)).collect();
        parts.push(attributes?.join("+"));
    }
    parts.reverse();
    Some(parts.join(",")).filter(|subject| !subject.is_empty())
}

/// Each DER element whole, with its content.
fn elements(mut bytes: &[u8]) -> Option<Vec<(&[u8], &[u8])>> {
    let mut elements = Vec::new();
    while !bytes.is_empty() {
        let (start, len) = match *bytes {
            [_, len @ ..=0x7f, ..] => (2, usize::from(len)),
            [_, 0x81, len, ..] => (3, usize::from(len)),
            [_, 0x82, high, low, ..] => (4, usize::from(u16::from_be_bytes([high, low]))),
            _ => return None,
        };
        let whole = bytes.split_off(..start + len)?;
        elements.push((whole, &whole[start..]));
    }
    Some(elements)
}

fn attribute(pair: &[u8]) -> Option<String> {
    let [(_, kind), (whole, value)] = elements(pair)?[..] else { return None };
    let name = NAMES.iter().find(|(known, _)| *known == kind).map(|(_, name)| *name);
    let text = str::from_utf8(value).ok();
    let text = text.filter(|text| TEXT_TAGS.contains(&whole[0]) && !text.chars().any(char::is_control));
    let mut out = name.map_or_else(|| dotted(kind), |name| Some(name.to_owned()))? + "=";
    let Some(text) = name.and(text) else {
        out.push('#');
        return whole.iter().try_for_each(|byte| write!(out, "{byte:02x}")).ok().map(|()| out);
    };
    for (place, c) in text.char_indices() {
        let is_outer_space = c == ' ' && (place == 0 || place + 1 == text.len());
        out.extend((is_outer_space || ",=+<>#;\"\\".contains(c)).then_some('\\').into_iter().chain([c]));
    }
    Some(out)
}

fn dotted(identifier: &[u8]) -> Option<String> {
    let mut arcs = identifier.split_inclusive(|byte| byte & 0x80 == 0).map(|arc| {
        arc.iter().try_fold(0_u128, |value, byte| Some(value.checked_mul(128)? | u128::from(byte & 0x7f)))
    });
    let first = arcs.next()??;
    let top = (first / 40).min(2);
    arcs.try_fold(format!("{top}.{}", first - 40 * top), |text, arc| Some(format!("{text}.{}", arc?)))
}

#[cfg(test)]
mod tests {
    use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair};

    use super::*;

    fn subject(parts: &[(DnType, &str)]) -> Option<String> {
        let mut params = CertificateParams::default();
        params.distinguished_name = DistinguishedName::new();
        parts.iter().for_each(|(kind, value)| params.distinguished_name.push(kind.clone(), *value));
        of(params.self_signed(&KeyPair::generate().unwrap()).unwrap().der())
    }

    #[test]
    fn a_subject_reads_from_its_last_part_and_a_comma_in_a_name_makes_no_new_part() {
        let (organization, name) = ((DnType::OrganizationName, "Acme"), DnType::CommonName);
        assert_eq!(subject(&[organization, (name.clone(), "zoë")]).unwrap(), "CN=zoë,O=Acme");
        assert_eq!(subject(&[(name, "zoë,O=Acme")]).unwrap(), r"CN=zoë\,O\=Acme");
        let email = DnType::CustomDnType(vec![1, 2, 840, 113_549, 1, 9, 1]);
        assert_eq!(subject(&[(email, "a@b")]).unwrap(), "1.2.840.113549.1.9.1=#0c03614062");
        assert_eq!(subject(&[]), None);
    }
}

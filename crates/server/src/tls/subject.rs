//! A certificate's subject in RFC 2253's form, as Kafka makes a principal of it: `CN=billing,O=Acme`.
//!
//! ACLs name the result, so it must never change. That is why the subject is read with `asn1-rs`, the DER layer of
//! `x509-parser`, and not as a library's typed name. `x509-cert` sorts the attributes of an RDN and refuses some string
//! types. `x509-parser` drops a malformed attribute, which could turn one subject into another.

use anabranch_transport::tls::Certificate;
use anabranch_transport::tls::der::{Element, elements};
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
    format_name(Certificate::parse(certificate).ok()?.subject())
}

/// Formats the content of an X.501 `Name`: its relative distinguished names (RDNs), last first.
fn format_name(name: &[u8]) -> Option<String> {
    let mut rdns = Vec::new();
    for rdn in elements(name)? {
        let attributes = elements(rdn.content)?;
        let attributes: Option<Vec<_>> = attributes.iter().map(format_attribute).collect();
        rdns.push(attributes?.join("+"));
    }
    rdns.reverse();
    Some(rdns.join(",")).filter(|subject| !subject.is_empty())
}

fn format_attribute(attribute: &Element<'_>) -> Option<String> {
    let [oid, value] = &elements(attribute.content)?[..] else { return None };
    let Some((_, name)) = NAMES.iter().find(|(known, _)| *known == oid.content) else {
        return Some(format!("{}=#{}", format_oid(oid.content)?, hex(value.encoded)));
    };
    Some(match as_text(value) {
        Some(text) => format!("{name}={}", escape(text)),
        None => format!("{name}=#{}", hex(value.encoded)),
    })
}

fn as_text<'a>(value: &Element<'a>) -> Option<&'a str> {
    let text = str::from_utf8(value.content).ok()?;
    let is_text = TEXT_TAGS.contains(&value.encoded[0]) && !text.chars().any(char::is_control);
    is_text.then_some(text)
}

fn escape(text: &str) -> String {
    let mut escaped = String::new();
    for (index, c) in text.char_indices() {
        let is_outer_space = c == ' ' && (index == 0 || index + 1 == text.len());
        if is_outer_space || ",=+<>#;\"\\".contains(c) {
            escaped.push('\\');
        }
        escaped.push(c);
    }
    escaped
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The dotted form of an object identifier. `asn1_rs::Oid` misprints those from 2.40 on.
fn format_oid(oid: &[u8]) -> Option<String> {
    let mut arcs = oid.split_inclusive(|byte| byte & 0x80 == 0).map(|arc| {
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
        let organization = (DnType::OrganizationName, "Acme");
        let name = DnType::CommonName;
        assert_eq!(subject(&[organization, (name.clone(), "zoë")]).unwrap(), "CN=zoë,O=Acme");
        assert_eq!(subject(&[(name, "zoë,O=Acme")]).unwrap(), r"CN=zoë\,O\=Acme");
        let email = DnType::CustomDnType(vec![1, 2, 840, 113_549, 1, 9, 1]);
        assert_eq!(subject(&[(email, "a@b")]).unwrap(), "1.2.840.113549.1.9.1=#0c03614062");
        assert_eq!(subject(&[]), None);
    }

    const CN: &[u8] = b"\x55\x04\x03";
    const O: &[u8] = b"\x55\x04\x0a";
    const UTF8: u8 = 0x0c;

    fn der(tag: u8, content: &[u8]) -> Vec<u8> {
        let header = match u16::try_from(content.len()).unwrap().to_be_bytes() {
            [0, low @ ..0x80] => vec![tag, low],
            [0, low] => vec![tag, 0x81, low],
            [high, low] => vec![tag, 0x82, high, low],
        };
        [&header, content].concat()
    }

    fn pair(oid: &[u8], tag: u8, value: &[u8]) -> Vec<u8> {
        der(0x30, &[der(0x06, oid), der(tag, value)].concat())
    }

    fn rdn(pairs: &[Vec<u8>]) -> Vec<u8> {
        der(0x31, &pairs.concat())
    }

    fn single(oid: &[u8], tag: u8, value: &[u8]) -> String {
        format_name(&rdn(&[pair(oid, tag, value)])).unwrap()
    }

    #[test]
    fn a_multi_valued_rdn_keeps_its_order_and_its_repeats() {
        let name = pair(CN, UTF8, b"a");
        let organization = pair(O, UTF8, b"b");
        let sorted = rdn(&[name.clone(), organization.clone()]);
        let unsorted = rdn(&[organization, name.clone(), name]);
        assert_eq!(format_name(&[sorted, unsorted].concat()).unwrap(), "O=b+CN=a+CN=a,CN=a+O=b");
    }

    #[test]
    fn nine_attributes_have_short_names() {
        let x520 = [3, 6, 7, 8, 9, 10, 11].map(|arc| single(&[0x55, 4, arc], UTF8, b"a"));
        assert_eq!(x520, ["CN=a", "C=a", "L=a", "ST=a", "STREET=a", "O=a", "OU=a"]);
        assert_eq!(single(b"\x09\x92\x26\x89\x93\xf2\x2c\x64\x01\x01", UTF8, b"a"), "UID=a");
        assert_eq!(single(b"\x09\x92\x26\x89\x93\xf2\x2c\x64\x01\x19", UTF8, b"a"), "DC=a");
    }

    #[test]
    fn any_other_attribute_is_a_dotted_oid_with_a_hex_value() {
        assert_eq!(single(b"\x55\x04\x05", 0x13, b"7"), "2.5.4.5=#130137");
        assert_eq!(single(b"\x88\x37\x01", UTF8, b"a"), "2.999.1=#0c0161");
        let uuid = [&b"\x69\x83"[..], &[0xff; 17], b"\x7f"].concat();
        assert_eq!(single(&uuid, UTF8, b"a"), format!("2.25.{}=#0c0161", u128::MAX));
    }

    #[test]
    fn special_characters_and_outer_spaces_are_escaped() {
        assert_eq!(single(CN, UTF8, br#",=+<>#;"\/"#), r#"CN=\,\=\+\<\>\#\;\"\\/"#);
        assert_eq!(single(CN, UTF8, "  é b  ".as_bytes()), r"CN=\  é b \ ");
        assert_eq!(single(CN, UTF8, b" "), r"CN=\ ");
        assert_eq!(single(CN, UTF8, b""), "CN=");
    }

    #[test]
    fn printable_and_ia5_strings_are_text_even_outside_their_alphabets() {
        assert_eq!(single(CN, 0x13, b"*_a@b"), "CN=*_a@b");
        assert_eq!(single(CN, 0x16, "é".as_bytes()), "CN=é");
    }

    #[test]
    fn other_types_control_characters_and_bad_utf8_are_hex() {
        // Numeric, Teletex, Visible, Universal and BMP strings, a constructed UTF8String, and a context-specific tag.
        for tag in [0x12, 0x14, 0x1a, 0x1c, 0x1e, 0x2c, 0x8c] {
            assert_eq!(single(CN, tag, b"1234"), format!("CN=#{tag:02x}0431323334"));
        }
        assert_eq!(single(CN, UTF8, b"a\0"), "CN=#0c026100");
        assert_eq!(single(CN, UTF8, "\u{85}".as_bytes()), "CN=#0c02c285");
        assert_eq!(single(CN, UTF8, b"\xff"), "CN=#0c01ff");
    }

    #[test]
    fn a_hex_value_keeps_its_length_as_it_was_encoded() {
        assert_eq!(single(CN, 0x14, &[0; 200]), format!("CN=#1481c8{}", "00".repeat(200)));
        assert_eq!(single(CN, 0x14, &[0; 300]), format!("CN=#1482012c{}", "00".repeat(300)));
        let padded = der(0x30, &[&der(0x06, CN)[..], b"\x14\x81\x01a"].concat());
        assert_eq!(format_name(&rdn(&[padded])).unwrap(), "CN=#14810161");
    }

    #[test]
    fn a_subject_with_a_malformed_part_names_nobody() {
        let name = pair(CN, UTF8, b"admin");
        let whole = rdn(std::slice::from_ref(&name));
        assert!((0..whole.len()).all(|length| format_name(&whole[..length]).is_none()));
        let no_value = der(0x30, &der(0x06, O));
        let two_values = der(0x30, &[der(0x06, O), der(UTF8, b"a"), der(UTF8, b"b")].concat());
        let indefinite_length = b"\x30\x80\0\0".to_vec();
        for malformed in [no_value, two_values, indefinite_length, pair(b"", UTF8, b"a")] {
            assert_eq!(format_name(&rdn(&[name.clone(), malformed])), None);
        }
    }
}

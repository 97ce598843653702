//! A certificate's fields (RFC 5280, section 4.1), and a form of it that webpki takes.
//!
//! webpki keeps to the rules of the public web. Java also takes a peer's certificate if it is version 1 or 2, if it is
//! marked as an authority, or if it names its host only as its common name. So webpki is given the same certificate as
//! the web would have it, and checks all else as usual.

use rustls::CertificateError;
use rustls::pki_types::{CertificateDer, DnsName};

use super::der::{self, Element, OCTET_STRING, OID, SEQUENCE, encode};

const VERSION: u8 = 0xa0;
const ISSUER_UNIQUE_ID: u8 = 0x81;
const SUBJECT_UNIQUE_ID: u8 = 0x82;
const EXTENSIONS: u8 = 0xa3;
const DNS_NAME: u8 = 0x82;
const VERSION_3: &[u8] = &[VERSION, 3, 2, 1, 2];

const COMMON_NAME: &[u8] = b"\x55\x04\x03";
const SUBJECT_ALT_NAME: &[u8] = b"\x55\x1d\x11";
const BASIC_CONSTRAINTS: &[u8] = b"\x55\x1d\x13";
/// No policy is required of a peer, so any will do, critical or not.
const CERTIFICATE_POLICIES: &[u8] = b"\x55\x1d\x20";

#[derive(Debug)]
struct Extension<'a> {
    encoded: &'a [u8],
    oid: &'a [u8],
    value: &'a [u8],
}

#[derive(Debug)]
pub struct Certificate<'a> {
    /// What the issuer signed.
    pub signed: Element<'a>,
    pub algorithm: Element<'a>,
    signature: Element<'a>,
    /// The serial number, the signature's algorithm, the issuer, the validity, the subject and the public key.
    fields: [Element<'a>; 6],
    extensions: Vec<Extension<'a>>,
}

/// A certificate as webpki takes it. Its signature is still that of the original.
#[derive(Debug)]
pub(super) struct WebForm {
    pub(super) certificate: CertificateDer<'static>,
    /// What stands in the place of the original's signed part.
    pub(super) signed: Vec<u8>,
}

impl<'a> Certificate<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, CertificateError> {
        Self::read(bytes).ok_or(CertificateError::BadEncoding)
    }

    fn read(bytes: &'a [u8]) -> Option<Self> {
        let [signed, algorithm, signature] = der::only(bytes)?.parts()?;
        let all = der::elements(signed.content).filter(|_| signed.tag() == SEQUENCE)?;
        let has_version = all.first()?.tag() == VERSION;
        let (fields, optional) = all[usize::from(has_version)..].split_first_chunk()?;
        let mut extensions = Vec::new();
        for field in optional {
            match field.tag() {
                ISSUER_UNIQUE_ID | SUBJECT_UNIQUE_ID => {}
                EXTENSIONS => {
                    for extension in der::elements(der::only(field.content)?.content)? {
                        let [oid, .., value] = der::elements(extension.content)?[..] else { return None };
                        extensions.push(Extension {
                            encoded: extension.encoded,
                            oid: oid.content,
                            value: value.content,
                        });
                    }
                }
                _ => return None,
            }
        }
        Some(Self { signed, algorithm, signature, fields: *fields, extensions })
    }

    pub fn issuer(&self) -> &'a [u8] {
        self.fields[2].content
    }

    pub fn subject(&self) -> &'a [u8] {
        self.fields[4].content
    }

    /// The content of its `notAfter`: a time in UTC, with two digits for the year or four.
    pub fn not_after(&self) -> Option<&'a [u8]> {
        self.fields[3].parts().map(|[_, not_after]| not_after.content)
    }

    pub(super) fn public_key(&self) -> Element<'a> {
        self.fields[5]
    }

    pub(super) fn web_form(&self) -> WebForm {
        self.with_alt_names(None)
    }

    /// As [`web_form`](Self::web_form). If it has no DNS name, its common name becomes one, as in Java and OpenSSL.
    pub(super) fn web_form_for_host_name(&self) -> WebForm {
        self.with_alt_names(self.alt_names_with_common_name())
    }

    fn with_alt_names(&self, alt_names: Option<Vec<u8>>) -> WebForm {
        let is_kept = |extension: &&Extension<'_>| match extension.oid {
            BASIC_CONSTRAINTS | CERTIFICATE_POLICIES => false,
            SUBJECT_ALT_NAME => alt_names.is_none(),
            _ => true,
        };
        let kept = self.extensions.iter().filter(is_kept).map(|extension| extension.encoded);
        let extensions: Vec<_> = kept.chain(alt_names.as_deref()).collect();
        let extensions = encode(EXTENSIONS, &[&encode(SEQUENCE, &extensions)]);
        let fields = self.fields.map(|field| field.encoded).concat();
        let signed = encode(SEQUENCE, &[VERSION_3, &fields, &extensions]);
        let certificate = encode(SEQUENCE, &[&signed, self.algorithm.encoded, self.signature.encoded]);
        WebForm { certificate: certificate.into(), signed }
    }

    /// The extension, unless the certificate has a DNS name already or its common name cannot be one.
    fn alt_names_with_common_name(&self) -> Option<Vec<u8>> {
        let present = match self.extensions.iter().find(|extension| extension.oid == SUBJECT_ALT_NAME) {
            Some(extension) => der::only(extension.value)?.content,
            None => &[],
        };
        if der::elements(present)?.iter().any(|name| name.tag() == DNS_NAME) {
            return None;
        }
        let host = self.common_name()?;
        DnsName::try_from(host.strip_prefix(b"*.").unwrap_or(host)).ok()?;
        let names = encode(SEQUENCE, &[present, &encode(DNS_NAME, &[host])]);
        Some(encode(SEQUENCE, &[&encode(OID, &[SUBJECT_ALT_NAME]), &encode(OCTET_STRING, &[&names])]))
    }

    /// The most specific one, which is the last.
    fn common_name(&self) -> Option<&'a [u8]> {
        let mut found = None;
        for rdn in der::elements(self.subject())? {
            for attribute in der::elements(rdn.content)? {
                let [oid, value] = attribute.parts()?;
                if oid.content == COMMON_NAME {
                    found = Some(value.content);
                }
            }
        }
        found
    }
}

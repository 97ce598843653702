//! Format 1 of the schemas topic.

use anabranch_catalog::rules::register;
use anabranch_catalog::{Catalog, Compatibility, Config, Mode, StoredEntry, Version};

use crate::proposal;

const SAMPLE: &str = include_str!("../format-1.jsonl");

#[test]
fn format_1_opens_whole_and_is_written_as_it_was() {
    let mut catalog = Catalog::default();
    let mut keys = Vec::new();
    for line in SAMPLE.lines() {
        let StoredEntry { change, entry, .. } = StoredEntry::decode(line).unwrap();
        assert_eq!(entry.clone().encode(change), line);
        keys.push(entry.key());
        catalog.apply(entry);
    }
    assert_eq!(
        keys.join(" "),
        "schema/1 version/1/customer schema/2 version/1/orders-value version/2/orders-value schema/3 config/ \
         config/customer mode/customer reserved-ids"
    );
    assert_eq!(
        Vec::from_iter(catalog.uses(2)),
        [("orders-value", Version { number: 1, id: 2, is_deleted: true })]
    );
    assert_eq!(catalog.parse_stored(2).unwrap().text(), catalog.schema(2).unwrap().definition.text);
    assert_eq!(
        catalog.config(Some("customer")),
        Config { compatibility: Some(Compatibility::FullTransitive), normalize: Some(true) }
    );
    assert_eq!((catalog.mode(Some("customer")), catalog.mode(None)), (Mode::ReadOnly, Mode::ReadWrite));
    let next = register(&catalog, &proposal("orders-value", ""), None).unwrap().answer;
    assert_eq!((next.version.number, next.schema.id), (3, 10));
    assert_eq!(next.schema.guid.to_string(), "838330fa-ca2a-3823-d28a-95009f3f4560");
}

#[test]
fn a_newer_format_is_refused_by_name() {
    assert!(StoredEntry::decode(r#"{"format":2,"type":"other"}"#).unwrap_err().contains("format 2"));
}

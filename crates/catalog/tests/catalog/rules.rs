//! What each request decides.

use anabranch_catalog::rules::{self, Import, Outcome, Proposal};
use anabranch_catalog::{Catalog, Code, Compatibility, Config, Mode, Reference, VersionSpec};

use crate::proposal;

const A: &str = r#"{"name": "a", "type": "int"}"#;
const OPTIONAL_A: &str = r#"{"name": "a", "type": "int", "default": 0}"#;

#[derive(Default)]
struct Registry(Catalog);

impl Registry {
    fn run<T>(&mut self, decide: impl FnOnce(&Catalog) -> Outcome<T>) -> Result<T, Code> {
        let decision = decide(&self.0).map_err(|refusal| refusal.code)?;
        decision.entries.into_iter().for_each(|entry| self.0.apply(entry));
        Ok(decision.answer)
    }

    /// The version and the id.
    fn register(&mut self, proposal: &Proposal) -> Result<(i32, i32), Code> {
        self.run(|catalog| rules::register(catalog, proposal, None))
            .map(|one| (one.version.number, one.schema.id))
    }

    fn import(&mut self, proposal: &Proposal, version: i32, id: i32) -> Result<(), Code> {
        let import = Import { id, guid: None, version: Some(version), force: false };
        self.run(|catalog| rules::import(catalog, proposal, import)).map(drop)
    }

    fn delete(&mut self, subject: &str, is_permanent: bool) -> Result<Vec<i32>, Code> {
        self.run(|catalog| rules::delete_subject(catalog, subject, is_permanent))
    }

    fn set_level(&mut self, level: Compatibility) {
        let config = Config { compatibility: Some(level), normalize: None };
        self.run(|catalog| rules::set_config(catalog, None, config, false)).unwrap();
    }

    fn set_mode(&mut self, subject: Option<&str>, mode: Mode, force: bool) -> Result<(), Code> {
        self.run(|catalog| rules::set_mode(catalog, subject, mode, force))
    }
}

#[test]
fn each_level_checks_its_own_direction_and_versions() {
    // Each history's last step is refused by these levels.
    let cases = [
        (&["", A][..], "BACKWARD BACKWARD_TRANSITIVE FULL FULL_TRANSITIVE"),
        (&[A, ""], "FORWARD FORWARD_TRANSITIVE FULL FULL_TRANSITIVE"),
        (&["", OPTIONAL_A, A], "BACKWARD_TRANSITIVE FULL_TRANSITIVE"),
        (&[A, OPTIONAL_A, ""], "FORWARD_TRANSITIVE FULL_TRANSITIVE"),
    ];
    for (history, expected) in cases {
        let refusing = Compatibility::ALL.into_iter().filter(|level| {
            let mut registry = Registry::default();
            registry.set_level(*level);
            let outcomes =
                Vec::from_iter(history.iter().map(|fields| registry.register(&proposal("s", fields))));
            assert!(outcomes[..history.len() - 1].iter().all(Result::is_ok));
            outcomes.last() == Some(&Err(Code::Incompatible))
        });
        assert_eq!(Vec::from_iter(refusing.map(Compatibility::name)).join(" "), expected);
    }
}

#[test]
fn one_schema_has_one_id_and_neither_ids_nor_versions_return_after_a_permanent_delete() {
    let mut registry = Registry::default();
    assert_eq!(registry.register(&proposal("s", "")), Ok((1, 1)));
    assert_eq!(registry.register(&proposal("s", OPTIONAL_A)), Ok((2, 2)));
    assert_eq!(registry.register(&proposal("s", "\r\n ")), Ok((1, 1)));
    assert_eq!(registry.register(&proposal("t", "")), Ok((1, 1)));
    assert_eq!(registry.delete("s", true), Err(Code::SubjectNotSoftDeleted));
    assert_eq!(registry.delete("s", false), Ok(vec![1, 2]));
    assert_eq!(registry.delete("s", false), Err(Code::SubjectSoftDeleted));
    assert!(registry.0.schema(2).is_some());
    assert_eq!(registry.delete("s", true), Ok(vec![1, 2]));
    assert_eq!(registry.delete("s", true), Err(Code::SubjectNotFound));
    assert!(registry.0.schema(1).is_some() && registry.0.schema(2).is_none());
    assert_eq!(registry.register(&proposal("s", A)), Ok((3, 3)));
}

#[test]
fn a_version_stays_for_as_long_as_a_schema_that_can_be_read_refers_to_it() {
    let mut registry = Registry::default();
    let mut referring = proposal("referring", "");
    referring.definition.text = r#"{"type": "array", "items": "Order"}"#.into();
    referring.definition.references =
        vec![Reference { name: "Order".into(), subject: "order".into(), version: -1 }];
    assert_eq!(registry.register(&referring), Err(Code::InvalidSchema));
    registry.register(&proposal("order", "")).unwrap();
    assert_eq!(registry.register(&referring), Ok((1, 2)));
    assert_eq!(registry.0.schema(2).unwrap().definition.references[0].version, 1);

    assert_eq!(registry.delete("order", false), Err(Code::ReferenceExists));
    registry.delete("referring", false).unwrap();
    registry.delete("order", false).unwrap();
    assert_eq!(registry.delete("order", true), Err(Code::ReferenceExists));
    assert!(registry.0.parse_stored(2).is_ok());
    registry.delete("referring", true).unwrap();
    assert_eq!(registry.delete("order", true), Ok(vec![1]));
}

#[test]
fn an_import_keeps_its_numbers_and_never_takes_those_of_another_schema() {
    let mut registry = Registry::default();
    registry.register(&proposal("s", "")).unwrap();
    assert_eq!(registry.import(&proposal("s", A), 7, 70), Err(Code::NotPermitted));
    assert_eq!(registry.set_mode(None, Mode::Import, false), Err(Code::NotPermitted));
    registry.set_mode(None, Mode::Import, true).unwrap();
    assert_eq!(registry.register(&proposal("s", OPTIONAL_A)), Err(Code::NotPermitted));
    for _ in 0..2 {
        assert_eq!(registry.import(&proposal("s", A), 7, 70), Ok(()));
    }
    registry.delete("s", false).unwrap();
    registry.delete("s", true).unwrap();
    assert_eq!(registry.import(&proposal("t", OPTIONAL_A), 1, 70), Err(Code::NotPermitted));
    assert_eq!(registry.import(&proposal("s", OPTIONAL_A), 7, 71), Err(Code::NotPermitted));
    assert_eq!(registry.import(&proposal("s", A), 7, 70), Ok(()));
    registry.set_mode(None, Mode::ReadWrite, false).unwrap();
    assert_eq!(registry.register(&proposal("s", OPTIONAL_A)), Ok((8, 71)));
}

#[test]
fn read_only_mode_finds_what_is_there_and_changes_nothing() {
    let mut registry = Registry::default();
    registry.register(&proposal("s", "")).unwrap();
    registry.set_mode(None, Mode::ReadOnly, false).unwrap();
    assert_eq!(registry.register(&proposal("s", "")), Ok((1, 1)));
    assert_eq!(registry.register(&proposal("s", OPTIONAL_A)), Err(Code::NotPermitted));
    assert_eq!(registry.delete("s", false), Err(Code::NotPermitted));
    assert_eq!(
        registry.run(|catalog| rules::delete_version(catalog, "s", VersionSpec::Latest, false, false)),
        Err(Code::NotPermitted)
    );
    registry.set_mode(Some("s"), Mode::ReadWrite, false).unwrap();
    assert_eq!(registry.register(&proposal("s", OPTIONAL_A)), Ok((2, 2)));
    registry.set_mode(None, Mode::ReadOnlyOverride, false).unwrap();
    assert_eq!(registry.delete("s", false), Err(Code::NotPermitted));
}

#[test]
fn a_chain_of_references_is_refused_past_its_limit() {
    let mut registry = Registry::default();
    let outcomes = Vec::from_iter((0..=101).map(|number| {
        let mut link = proposal(&format!("s{number}"), "");
        link.definition.text = format!(r#"{{"type": "fixed", "name": "F{number}", "size": 1}}"#);
        let before =
            Reference { name: format!("F{}", number - 1), subject: format!("s{}", number - 1), version: 1 };
        link.definition.references.extend((number > 0).then_some(before));
        registry.register(&link)
    }));
    assert_eq!(outcomes[100..], [Ok((1, 101)), Err(Code::InvalidSchema)]);
}

#[test]
fn a_schema_with_an_invalid_default_is_imported_and_then_found_but_never_registered_anew() {
    let mut registry = Registry::default();
    let flawed = proposal("s", r#"{"name": "a", "type": "string", "default": null}"#);
    assert_eq!(registry.register(&flawed), Err(Code::InvalidSchema));
    let import = Import { id: 7, guid: None, version: None, force: true };
    registry.run(|catalog| rules::import(catalog, &flawed, import)).unwrap();
    assert_eq!(registry.register(&flawed), Ok((1, 7)));
}

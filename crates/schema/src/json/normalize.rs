//! Sorts what has no meaningful order. Branches keep theirs, since generated code takes the first that matches.

use crate::tree::Tree;

pub(super) fn normalize(schema: &mut Tree) {
    schema.sort_keys();
    sort_sets(schema);
}

/// `schema` may also be an array of schemas.
fn sort_sets(schema: &mut Tree) {
    let object = match schema {
        Tree::Array(schemas) => return schemas.iter_mut().for_each(sort_sets),
        Tree::Object(object) => object,
        _ => return,
    };
    for (keyword, value) in object.iter_mut() {
        match (keyword.as_str(), value) {
            ("type" | "enum" | "required", Tree::Array(set)) => set.sort_by_cached_key(Tree::to_string),
            (
                "properties" | "patternProperties" | "definitions" | "$defs" | "dependencies"
                | "dependentRequired" | "dependentSchemas",
                Tree::Object(entries),
            ) => {
                for entry in entries.values_mut() {
                    match entry {
                        Tree::Array(names) => names.sort_by_cached_key(Tree::to_string),
                        subschema => sort_sets(subschema),
                    }
                }
            }
            (
                "allOf"
                | "anyOf"
                | "oneOf"
                | "not"
                | "if"
                | "then"
                | "else"
                | "items"
                | "prefixItems"
                | "additionalItems"
                | "contains"
                | "additionalProperties"
                | "propertyNames"
                | "unevaluatedItems"
                | "unevaluatedProperties",
                subschemas,
            ) => sort_sets(subschemas),
            _ => {}
        }
    }
}

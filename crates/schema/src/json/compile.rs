//! Finds the subschemas of a schema and its references, and what each `$ref` points to.
//!
//! It works from a queue, so no chain of references deepens the stack.

use std::collections::HashMap;
use std::sync::Arc;

use percent_encoding::percent_decode_str;
use referencing::{Draft, uri};

use super::graph::{ANY, Graph, Keyword, NEVER, NodeId, Subschema, Types};
use super::pattern::{Pattern, Patterns};
use super::{keywords, link};
use crate::limits::MAX_SCHEMA_DEPTH;
use crate::tree::{Tree, shorten};

/// Each relative `$id` and `$ref` is resolved into a copy of its base.
const MAX_URL_BYTES: usize = 2000;
/// The base of a schema that has no `$id`.
const DEFAULT_URL: &str = "json-schema:///";

pub(super) fn compile<'a>(schema: &'a Tree, references: &'a [(&'a str, Tree)]) -> Result<Graph, String> {
    let mut compiler = Compiler::default();
    let constants = [vec![], vec![Keyword::Type(Types::NONE)], vec![Keyword::Type(Types::STRING)]];
    for keywords in constants {
        compiler.subschemas.push(Subschema { keywords, default: None });
        compiler.places.push(None);
    }
    let root = compiler.add_document(schema, "", DEFAULT_URL.to_owned(), Draft::Draft7)?;
    compiler.read_queued()?;
    let Resource { url: base, draft, .. } = compiler.resources[0].clone();
    for (name, tree) in references {
        let name = split_fragment(name).0;
        compiler.add_document(tree, name, resolve(&base, name)?, draft)?;
    }
    compiler.read_queued()?;
    while let Some(reference) = compiler.references.pop() {
        let target = compiler.target(&reference).map_err(|error| compiler.locate(reference.from, &error))?;
        compiler.subschemas[reference.from].keywords.insert(0, Keyword::AllOf(vec![target]));
        compiler.read_queued()?;
    }
    link::check_chains(&compiler.subschemas).map_err(|(node, error)| compiler.locate(node, &error))?;
    link::simplify_unevaluated(&mut compiler.subschemas);
    Ok(Graph::new(compiler.subschemas, root))
}

#[derive(Default)]
pub(super) struct Compiler<'a> {
    subschemas: Vec<Subschema>,
    /// Of each subschema but the constants.
    places: Vec<Option<Place<'a>>>,
    /// The subschemas before this one have been read.
    next: NodeId,
    by_address: HashMap<*const Tree, NodeId>,
    resources: Vec<Resource<'a>>,
    /// Resources by their URLs, and by the names of references.
    by_url: HashMap<String, usize>,
    anchors: HashMap<(usize, &'a str), NodeId>,
    /// How often each is declared. `$recursiveAnchor` has the empty name.
    dynamic_anchors: HashMap<&'a str, usize>,
    references: Vec<Reference<'a>>,
    patterns: Patterns,
}

/// A document, or a subschema with an `$id`.
#[derive(Clone)]
struct Resource<'a> {
    tree: &'a Tree,
    url: String,
    draft: Draft,
}

#[derive(Clone)]
struct Place<'a> {
    tree: &'a Tree,
    resource: usize,
    /// How many objects and arrays lie around the values that it describes.
    depth: usize,
    parent: Option<NodeId>,
    /// What it adds to the URL of its parent.
    step: String,
}

struct Reference<'a> {
    from: NodeId,
    url: &'a str,
    dynamic: bool,
}

impl<'a> Compiler<'a> {
    /// Queues a subschema of the one that is being read. `key` is its name or index within `keyword`.
    pub(super) fn child(
        &mut self,
        tree: &'a Tree,
        keyword: &str,
        key: Option<&str>,
    ) -> Result<NodeId, String> {
        let &Place { resource, depth, .. } = self.place(self.next);
        let depth = match keyword {
            "allOf" | "anyOf" | "oneOf" | "not" | "if" | "then" | "else" => depth,
            "dependencies" | "dependentSchemas" | "definitions" | "$defs" => depth,
            _ => depth + 1,
        };
        if depth > MAX_SCHEMA_DEPTH {
            return Err(format!("types nest more than {MAX_SCHEMA_DEPTH} deep"));
        }
        let step = key.map_or_else(|| format!("/{keyword}"), |key| format!("/{keyword}/{}", shorten(key)));
        Ok(self.add(Place { tree, resource, depth, parent: Some(self.next), step }))
    }

    /// Notes a reference of the subschema that is being read.
    pub(super) fn refer(&mut self, url: &'a str, dynamic: bool) {
        self.references.push(Reference { from: self.next, url, dynamic });
    }

    pub(super) fn pattern(&mut self, source: &str) -> Result<Arc<Pattern>, String> {
        self.patterns.compile(source)
    }

    fn add_document(
        &mut self,
        tree: &'a Tree,
        name: &str,
        url: String,
        draft: Draft,
    ) -> Result<NodeId, String> {
        let resource = self.add_resource(tree, url, draft);
        self.by_url.entry(name.to_owned()).or_insert(resource);
        if let Some(id) = self.own_id(tree, resource, true).filter(|id| !id.starts_with('#')) {
            let url = resolve(&self.resources[resource].url, split_fragment(id).0)?;
            self.by_url.entry(url.clone()).or_insert(resource);
            self.resources[resource].url = url;
        }
        Ok(self.add(Place { tree, resource, depth: 0, parent: None, step: format!("{name}#") }))
    }

    /// As in Confluent's registry, a `$schema` that names no draft is ignored.
    fn add_resource(&mut self, tree: &'a Tree, url: String, enclosing: Draft) -> usize {
        let stated = tree.get("$schema").and_then(Tree::as_str).map(Draft::from_schema_uri);
        let draft = stated.filter(|&draft| draft != Draft::Unknown).unwrap_or(enclosing);
        self.by_url.entry(url.clone()).or_insert(self.resources.len());
        self.resources.push(Resource { tree, url, draft });
        self.resources.len() - 1
    }

    fn add(&mut self, place: Place<'a>) -> NodeId {
        match place.tree {
            Tree::Bool(true) => ANY,
            Tree::Bool(false) => NEVER,
            Tree::Object(object) if object.is_empty() => ANY,
            tree => *self.by_address.entry(tree).or_insert_with(|| {
                self.subschemas.push(Subschema::default());
                self.places.push(Some(place));
                self.subschemas.len() - 1
            }),
        }
    }

    fn place(&self, node: NodeId) -> &Place<'a> {
        self.places[node].as_ref().expect("a constant is never read")
    }

    fn read_queued(&mut self) -> Result<(), String> {
        while self.next < self.subschemas.len() {
            if self.places[self.next].is_some() {
                self.read().map_err(|error| self.locate(self.next, &error))?;
            }
            self.next += 1;
        }
        Ok(())
    }

    fn read(&mut self) -> Result<(), String> {
        let tree = self.place(self.next).tree;
        let Tree::Object(object) = tree else {
            return Err(format!("a schema is an object or a boolean, and this is {}", tree.brief()));
        };
        let resource = self.identify(tree)?;
        let keywords = keywords::read(self, object, self.resources[resource].draft)?;
        self.subschemas[self.next] = Subschema { keywords, default: object.get("default").cloned() };
        Ok(())
    }

    /// Notes the `$id` and the anchors of the subschema that is being read, and gives its resource.
    fn identify(&mut self, tree: &'a Tree) -> Result<usize, String> {
        let mut resource = self.place(self.next).resource;
        let is_top = std::ptr::eq(tree, self.resources[resource].tree);
        let (url, legacy_anchor) = split_fragment(self.own_id(tree, resource, is_top).unwrap_or(""));
        if !url.is_empty() && !is_top {
            let enclosing = &self.resources[resource];
            let url = resolve(&enclosing.url, url)?;
            if url != enclosing.url {
                resource = self.add_resource(tree, url, enclosing.draft);
                self.places[self.next].iter_mut().for_each(|place| place.resource = resource);
            }
        }
        let dynamic = tree.get("$dynamicAnchor").and_then(Tree::as_str);
        for anchor in
            [tree.get("$anchor").and_then(Tree::as_str), dynamic, Some(legacy_anchor)].into_iter().flatten()
        {
            self.anchors.entry((resource, anchor)).or_insert(self.next);
        }
        let recursive = (tree.get("$recursiveAnchor") == Some(&Tree::Bool(true))).then_some("");
        for anchor in dynamic.into_iter().chain(recursive) {
            *self.dynamic_anchors.entry(anchor).or_default() += 1;
        }
        Ok(resource)
    }

    /// Up to draft 7 a `$ref` hides an `$id` beside it, though not at the top of a document.
    fn own_id(&self, tree: &'a Tree, resource: usize, is_top: bool) -> Option<&'a str> {
        let draft = self.resources[resource].draft;
        let hidden = !is_top && draft <= Draft::Draft7 && tree.get("$ref").is_some();
        tree.get(draft.id_keyword())?.as_str().filter(|_| !hidden)
    }

    fn target(&mut self, reference: &Reference<'a>) -> Result<NodeId, String> {
        let quoted = shorten(reference.url);
        let missing = || format!("the $ref `{quoted}` is neither in the schema nor among its references");
        let (url, fragment) = split_fragment(reference.url);
        if reference.dynamic && self.dynamic_anchors.get(fragment).is_some_and(|&count| count > 1) {
            return Err(format!(
                "the dynamic reference `{quoted}` has several anchors, which is not supported"
            ));
        }
        let mut resource = self.place(reference.from).resource;
        if !url.is_empty() {
            let resolved = resolve(&self.resources[resource].url, url)?;
            resource = *self.by_url.get(&resolved).or(self.by_url.get(url)).ok_or_else(missing)?;
        }
        let pointer = percent_decode_str(fragment).decode_utf8_lossy();
        if !pointer.is_empty() && !pointer.starts_with('/') {
            return self.anchors.get(&(resource, fragment)).copied().ok_or_else(missing);
        }
        let mut tree = self.resources[resource].tree;
        for token in pointer.split('/').skip(1) {
            let part = match tree {
                Tree::Array(items) => token.parse().ok().and_then(|index: usize| items.get(index)),
                _ => tree.get(&token.replace("~1", "/").replace("~0", "~")),
            };
            tree = part.ok_or_else(missing)?;
            if let Some(&passed) = self.by_address.get(&std::ptr::from_ref(tree)) {
                resource = self.place(passed).resource;
            }
        }
        // It is new if it lies under a keyword that no draft knows, such as OpenAPI's `components`.
        Ok(self.add(Place { tree, resource, depth: 0, parent: None, step: quoted }))
    }

    fn locate(&self, node: NodeId, error: &str) -> String {
        let ancestors = std::iter::successors(Some(node), |&node| self.place(node).parent);
        let mut steps: Vec<&str> = ancestors.map(|node| self.place(node).step.as_str()).collect();
        steps.reverse();
        format!("{}: {error}", steps.concat())
    }
}

fn split_fragment(url: &str) -> (&str, &str) {
    url.split_once('#').unwrap_or((url, ""))
}

/// A name that is no URL, such as one with a space, stands for itself.
fn resolve(base: &str, url: &str) -> Result<String, String> {
    let resolved = uri::from_str(base).and_then(|base| uri::resolve_against(&base.borrow(), url));
    let resolved = resolved.map_or_else(|_| url.to_owned(), |resolved| resolved.into_string());
    if resolved.len() > MAX_URL_BYTES {
        return Err(format!("the URL `{}` has more than {MAX_URL_BYTES} bytes", shorten(url)));
    }
    Ok(resolved)
}

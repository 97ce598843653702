//! Reads the keywords of one subschema, as its draft defines them. Unknown keywords are annotations.

use referencing::Draft;

use super::compile::Compiler;
use super::graph::{ANY, Bound, Keyword, Measure, NodeId, Properties, Side, Types, Values};
use super::number::{MAX_DIVISOR_DIGITS, Number};
use crate::tree::{Object, Tree};

pub(super) fn read<'a>(
    compiler: &mut Compiler<'a>,
    object: &'a Object,
    draft: Draft,
) -> Result<Vec<Keyword>, String> {
    let mut reader = Reader { compiler, object, draft, keywords: Vec::new() };
    reader.references()?;
    if draft > Draft::Draft7 || !object.contains_key("$ref") {
        reader.types_and_values()?;
        reader.numbers()?;
        reader.sizes_and_pattern()?;
        reader.arrays()?;
        reader.objects()?;
        reader.dependencies()?;
        reader.combinations()?;
    }
    Ok(reader.keywords)
}

struct Reader<'a, 'c> {
    compiler: &'c mut Compiler<'a>,
    object: &'a Object,
    draft: Draft,
    keywords: Vec<Keyword>,
}

impl<'a> Reader<'a, '_> {
    fn references(&mut self) -> Result<(), String> {
        self.named_schemas("definitions")?;
        self.named_schemas("$defs")?;
        for keyword in ["$ref", "$recursiveRef", "$dynamicRef"] {
            if let Some(url) = self.typed(keyword, "a string", Tree::as_str)? {
                self.compiler.refer(url, keyword != "$ref");
            }
        }
        Ok(())
    }

    fn types_and_values(&mut self) -> Result<(), String> {
        let expected = "null, boolean, integer, number, string, array or object, or an array of them";
        let types = self.typed("type", expected, |value| {
            let names = value.as_array().unwrap_or(std::slice::from_ref(value));
            names.iter().try_fold(Types::NONE, |types, name| Some(types | Types::named(name.as_str()?)?))
        })?;
        self.keywords.extend(types.map(Keyword::Type));
        let constant = self.get("const").map(std::slice::from_ref);
        for values in self.typed("enum", "an array", Tree::as_array)?.into_iter().chain(constant) {
            self.keywords.push(Keyword::Enum(Box::new(Values::new(values))));
        }
        Ok(())
    }

    fn numbers(&mut self) -> Result<(), String> {
        let sides = [(Side::Min, "minimum", "exclusiveMinimum"), (Side::Max, "maximum", "exclusiveMaximum")];
        for (side, plain, strict) in sides {
            let exclusive = self.draft == Draft::Draft4 && self.flag(strict)?;
            if let Some(limit) = self.typed(plain, "a number", number)? {
                self.keywords.push(Keyword::Bound(Bound { side, limit, exclusive }));
            }
            if self.draft > Draft::Draft4
                && let Some(limit) = self.typed(strict, "a number since draft 6", number)?
            {
                self.keywords.push(Keyword::Bound(Bound { side, limit, exclusive: true }));
            }
        }
        let divisor =
            self.typed("multipleOf", "a positive number of up to 19 significant digits", |value| {
                number(value).filter(|divisor| {
                    divisor.is_positive() && divisor.significant_digits() <= MAX_DIVISOR_DIGITS
                })
            })?;
        self.keywords.extend(divisor.map(Keyword::MultipleOf));
        Ok(())
    }

    fn sizes_and_pattern(&mut self) -> Result<(), String> {
        for measure in Measure::ALL {
            for side in [Side::Min, Side::Max] {
                let limit = self.count(measure.keyword(side))?;
                self.keywords.extend(limit.map(|limit| Keyword::Count(measure, side, limit)));
            }
        }
        if let Some(source) = self.typed("pattern", "a string", Tree::as_str)? {
            self.keywords.push(Keyword::Pattern(self.compiler.pattern(source)?));
        }
        Ok(())
    }

    fn arrays(&mut self) -> Result<(), String> {
        let is_old_tuple =
            self.draft < Draft::Draft202012 && matches!(self.get("items"), Some(Tree::Array(_)));
        let (prefix, rest) =
            if is_old_tuple { ("items", "additionalItems") } else { ("prefixItems", "items") };
        let prefix = self.schemas(prefix)?.unwrap_or_default();
        let rest = self.schema(rest)?;
        if !prefix.is_empty() || rest.is_some() {
            self.keywords.push(Keyword::Items { prefix, rest });
        }
        if self.flag("uniqueItems")? {
            self.keywords.push(Keyword::UniqueItems);
        }
        if let Some(node) = self.schema("contains")? {
            let min = self.count("minContains")?.unwrap_or(1);
            let max = self.count("maxContains")?;
            self.keywords.push(Keyword::Contains {
                node,
                min,
                max,
                evaluates: self.draft >= Draft::Draft202012,
            });
        }
        Ok(())
    }

    fn objects(&mut self) -> Result<(), String> {
        let mut properties =
            Properties { additional: self.schema("additionalProperties")?, ..Properties::default() };
        for (name, node) in self.named_schemas("properties")? {
            properties.named.insert(name.to_owned(), node);
        }
        let mut patterns = self.named_schemas("patternProperties")?;
        patterns.sort_unstable();
        for (source, node) in patterns {
            properties.patterns.push((self.compiler.pattern(source)?, node));
        }
        if properties != Properties::default() {
            self.keywords.push(Keyword::Properties(Box::new(properties)));
        }
        if let Some(names) = self.typed("required", "an array of strings", strings)? {
            self.keywords.push(Keyword::Required(Box::new(names.into_iter().collect())));
        }
        let names = self.schema("propertyNames")?;
        self.keywords.extend(names.map(Keyword::PropertyNames));
        Ok(())
    }

    fn dependencies(&mut self) -> Result<(), String> {
        for keyword in ["dependencies", "dependentRequired", "dependentSchemas"] {
            let mut entries =
                Vec::from_iter(self.typed(keyword, "an object", Tree::as_object)?.into_iter().flatten());
            entries.sort_unstable_by_key(|&(name, _)| name);
            for (name, value) in entries {
                let dependency = match (keyword, strings(value)) {
                    ("dependencies" | "dependentRequired", Some(mut names)) => {
                        names.sort_unstable();
                        Keyword::DependentRequired(name.clone(), names)
                    }
                    ("dependentRequired", None) => {
                        return Err(format!("`{keyword}` must hold arrays of strings"));
                    }
                    _ => Keyword::DependentSchema(
                        name.clone(),
                        self.compiler.child(value, keyword, Some(name))?,
                    ),
                };
                self.keywords.push(dependency);
            }
        }
        Ok(())
    }

    fn combinations(&mut self) -> Result<(), String> {
        let condition = self.schema("if")?;
        let then = self.schema("then")?.unwrap_or(ANY);
        let otherwise = self.schema("else")?.unwrap_or(ANY);
        let found = [
            self.schemas("allOf")?.map(Keyword::AllOf),
            self.schemas("anyOf")?.map(Keyword::AnyOf),
            self.schemas("oneOf")?.map(Keyword::OneOf),
            self.schema("not")?.map(Keyword::Not),
            condition.map(|condition| Keyword::If { condition, then, otherwise }),
            self.schema("unevaluatedItems")?.map(Keyword::UnevaluatedItems),
            self.schema("unevaluatedProperties")?.map(Keyword::UnevaluatedProperties),
        ];
        self.keywords.extend(found.into_iter().flatten());
        Ok(())
    }

    /// Gives nothing for a keyword that the draft lacks.
    fn get(&self, keyword: &str) -> Option<&'a Tree> {
        let value = self.object.get(keyword)?;
        let is_known = match keyword {
            "const" | "contains" | "propertyNames" => self.draft >= Draft::Draft6,
            "if" | "then" | "else" => self.draft >= Draft::Draft7,
            "dependencies" => self.draft <= Draft::Draft7,
            "dependentRequired"
            | "dependentSchemas"
            | "minContains"
            | "maxContains"
            | "unevaluatedItems"
            | "unevaluatedProperties" => self.draft >= Draft::Draft201909,
            "$recursiveRef" => self.draft == Draft::Draft201909,
            "prefixItems" | "$dynamicRef" => self.draft >= Draft::Draft202012,
            _ => true,
        };
        is_known.then_some(value)
    }

    fn typed<T>(
        &self,
        keyword: &str,
        expected: &str,
        read: impl Fn(&'a Tree) -> Option<T>,
    ) -> Result<Option<T>, String> {
        let wrong = |value: &Tree| format!("`{keyword}` must be {expected}, and is {}", value.brief());
        self.get(keyword).map(|value| read(value).ok_or_else(|| wrong(value))).transpose()
    }

    fn flag(&self, keyword: &str) -> Result<bool, String> {
        let flag = self.typed(keyword, "a boolean", |value| match value {
            Tree::Bool(flag) => Some(*flag),
            _ => None,
        })?;
        Ok(flag == Some(true))
    }

    fn count(&self, keyword: &str) -> Result<Option<usize>, String> {
        self.typed(keyword, "an integer that is not negative", |value| {
            let count = number(value).filter(Number::is_integer)?;
            let exact = count.to_i128().and_then(|count| count.try_into().ok());
            exact.or(count.is_positive().then_some(usize::MAX))
        })
    }

    fn schema(&mut self, keyword: &str) -> Result<Option<NodeId>, String> {
        self.get(keyword).map(|tree| self.compiler.child(tree, keyword, None)).transpose()
    }

    fn schemas(&mut self, keyword: &str) -> Result<Option<Vec<NodeId>>, String> {
        let Some(trees) = self.typed(keyword, "an array of schemas", Tree::as_array)? else {
            return Ok(None);
        };
        let child = |(index, tree): (usize, _)| self.compiler.child(tree, keyword, Some(&index.to_string()));
        trees.iter().enumerate().map(child).collect::<Result<_, _>>().map(Some)
    }

    fn named_schemas(&mut self, keyword: &str) -> Result<Vec<(&'a str, NodeId)>, String> {
        let entries = self.typed(keyword, "an object", Tree::as_object)?.into_iter().flatten();
        entries
            .map(|(name, tree)| Ok((name.as_str(), self.compiler.child(tree, keyword, Some(name))?)))
            .collect()
    }
}

fn number(value: &Tree) -> Option<Number> {
    match value {
        Tree::Number(digits) => Some(Number::new(digits)),
        _ => None,
    }
}

fn strings(value: &Tree) -> Option<Vec<String>> {
    value.as_array()?.iter().map(|item| item.as_str().map(str::to_owned)).collect()
}

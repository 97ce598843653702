//! Resolves the names in a file against its references and the built-in imports. Nothing is read from disk.

use std::collections::{HashMap, HashSet};

use prost_reflect::{DescriptorError, DescriptorPool, FileDescriptor};

use super::builtin;
use super::source::{self, Source};
use crate::Referenced;

/// The name that Confluent gives a schema's own file.
const FILE_NAME: &str = "default";
/// The library searches all positions for each error and each option, so it gets those of a short text only.
const MAX_LOCATED_BYTES: usize = 32 << 10;
/// The library follows every chain of public imports, and their number can double with each file.
const MAX_PUBLIC_IMPORT_CHAINS: usize = 1_000;

/// The files that a schema may import.
#[derive(Clone, Default)]
pub(super) struct Imports {
    pool: DescriptorPool,
    /// How many chains of public imports start at each file.
    public_chains: HashMap<String, usize>,
}

impl Imports {
    pub(super) fn new(references: &[Referenced<'_>]) -> Result<Self, String> {
        let mut imports = Self::default();
        for Referenced { name, text } in references {
            if standard_file(name).is_none() && imports.pool.get_file_by_name(name).is_none() {
                imports.add(name, text).map_err(|cause| format!("in the reference {name}: {cause}"))?;
            }
        }
        Ok(imports)
    }

    pub(super) fn compile(&self, sent: &str) -> Result<FileDescriptor, String> {
        let mut name = FILE_NAME.to_owned();
        while self.pool.get_file_by_name(&name).is_some() {
            name.push('_');
        }
        self.clone().add(&name, sent)
    }

    fn add(&mut self, name: &str, sent: &str) -> Result<FileDescriptor, String> {
        let Source { mut file, encoded } = source::read(name, sent)?;
        let mut imported = HashSet::new();
        for path in &file.dependency {
            if !imported.insert(path) {
                return Err(format!("it imports {path:?} twice"));
            }
            if path == name {
                return Err(format!("{path:?} imports itself"));
            }
            self.require(path)?;
        }

        let public = file.public_dependency.iter().filter_map(|&index| file.dependency.get(index as usize));
        let chains: usize = public.map(|path| 1 + self.public_chains.get(path).unwrap_or(&0)).sum();
        if chains > MAX_PUBLIC_IMPORT_CHAINS {
            return Err(format!(
                "it has more chains of public imports than the limit of {MAX_PUBLIC_IMPORT_CHAINS}"
            ));
        }
        self.public_chains.insert(name.to_owned(), chains);

        if let Some(encoded) = encoded {
            self.pool.decode_file_descriptor_proto(encoded.as_slice()).map_err(describe)?;
        } else {
            let positions = file.source_code_info.take();
            // A pool that has refused a file is left with traces of it.
            let mut untouched = self.pool.clone();
            if let Err(error) = self.pool.add_file_descriptor_proto(file.clone()) {
                if sent.len() > MAX_LOCATED_BYTES {
                    return Err(describe(error));
                }
                file.source_code_info = positions;
                return Err(describe(untouched.add_file_descriptor_proto(file).err().unwrap_or(error)));
            }
        }
        Ok(self.pool.get_file_by_name(name).expect("the file was just added"))
    }

    fn require(&mut self, path: &str) -> Result<(), String> {
        if self.pool.get_file_by_name(path).is_some() {
            return Ok(());
        }
        let within = |cause| format!("in the import {path}: {cause}");
        if let Some(standard) = standard_file(path) {
            for dependency in standard.dependencies() {
                self.require(dependency.name())?;
            }
            let mut file = standard.file_descriptor_proto().clone();
            file.source_code_info = None;
            return self.pool.add_file_descriptor_proto(file).map_err(describe).map_err(within);
        }
        match builtin::text(path) {
            Some(text) => self.add(path, &text).map(drop).map_err(within),
            None => Err(format!("it imports {path:?}, which is neither among its references nor built in")),
        }
    }
}

fn standard_file(path: &str) -> Option<FileDescriptor> {
    if path.starts_with("google/protobuf/") { DescriptorPool::global().get_file_by_name(path) } else { None }
}

fn describe(error: DescriptorError) -> String {
    match error.line() {
        Some(line) => format!("line {}: {error}", line + 1),
        None => error.to_string(),
    }
}

//! Choosing and matching leaves by path and by name.

use std::collections::{HashMap, HashSet};

use shardkeep_format::{Catalog, Leaf, printable};

use crate::options::Choice;
use crate::report::some_of;
use crate::{Error, ErrorKind, Key, KeyPath, Result};

/// Tells whether a path is under one of `only`. With no prefixes, every path is.
pub fn chooser(only: &[String]) -> impl Fn(&KeyPath) -> bool {
    let only: HashSet<_> = only.iter().map(|prefix| prefix.trim_end_matches('.')).collect();
    move |path| only.is_empty() || starts(&path.name()).any(|start| only.contains(start))
}

/// The first of `prefixes` that none of `leaves` is under.
pub fn unused<'a, 'b>(
    prefixes: impl IntoIterator<Item = &'a str>,
    leaves: impl IntoIterator<Item = &'b Leaf>,
) -> Option<&'a str> {
    let mut prefixes = prefixes.into_iter().peekable();
    prefixes.peek()?;
    let names = Vec::from_iter(leaves.into_iter().map(|leaf| leaf.path.name()));
    let used: HashSet<_> = names.iter().flat_map(|name| starts(name)).collect();
    prefixes.find(|prefix| !used.contains(prefix.trim_end_matches('.')))
}

/// `name`, and then each name that it lies below, down to the empty one.
fn starts(name: &str) -> impl Iterator<Item = &str> {
    let shorter = name.rmatch_indices('.').map(|(at, _)| &name[..at]);
    std::iter::once(name).chain(shorter).chain([""])
}

/// The leaves below `subtree`, without that prefix and renamed, that are under one of `only`.
pub fn select(
    catalog: &Catalog,
    subtree: Option<&str>,
    rename: &[(String, String)],
    only: &[String],
) -> Result<Vec<Leaf>> {
    let mut leaves = catalog.leaves.clone();
    if let Some(prefix) = subtree {
        let below = |leaf: &Leaf| {
            Some(Leaf { path: strip(&leaf.path, prefix.trim_end_matches('.'))?, ..leaf.clone() })
        };
        let kept: Vec<_> = leaves.iter().filter_map(below).collect();
        if kept.is_empty() {
            return Err(nothing_under(prefix, &leaves));
        }
        leaves = kept;
    }
    if !rename.is_empty() {
        apply_renames(&mut leaves, rename)?;
    }
    if let Some(prefix) = unused(only.iter().map(String::as_str), &leaves) {
        return Err(nothing_under(prefix, &leaves));
    }
    let is_chosen = chooser(only);
    leaves.retain(|leaf| is_chosen(&leaf.path));
    Ok(leaves)
}

impl Choice {
    pub(crate) fn apply(&self, catalog: &Catalog) -> Result<Vec<Leaf>> {
        select(catalog, self.subtree.as_deref(), &self.rename, &self.only)
    }
}

/// An empty prefix stands for the root.
fn apply_renames(leaves: &mut [Leaf], rename: &[(String, String)]) -> Result<()> {
    let rules: HashMap<_, _> = rename
        .iter()
        .map(|(from, to)| (from.trim_end_matches('.'), to.trim_end_matches('.')))
        .collect();
    if let Some(from) = unused(rename.iter().map(|rule| &*rule.0), &*leaves) {
        return Err(nothing_under(from, leaves));
    }
    let names = Vec::from_iter(leaves.iter().map(|leaf| leaf.path.name()));
    let mut origins = HashMap::new();
    for (leaf, name) in leaves.iter_mut().zip(&names) {
        if let Some((from, to)) = starts(name).find_map(|start| rules.get_key_value(start)) {
            let rest =
                if from.is_empty() { Some(leaf.path.clone()) } else { strip(&leaf.path, from) };
            let start = (!to.is_empty()).then(|| Key::from(*to));
            leaf.path =
                start.into_iter().chain(rest.iter().flat_map(KeyPath::keys).cloned()).collect();
        }
        if let Some(other) = origins.insert(leaf.path.name(), name).filter(|other| *other != name) {
            let [other, name] = [other, name].map(|it| printable(it));
            let message =
                format!("after renaming, both {other} and {name} are named {}", leaf.path);
            return Err(Error::new(ErrorKind::Mismatch, message));
        }
    }
    Ok(())
}

fn nothing_under(prefix: &str, leaves: &[Leaf]) -> Error {
    let top = |leaf: &Leaf| {
        printable(leaf.path.name().split('.').next().unwrap_or_default()).into_owned()
    };
    let tops: std::collections::BTreeSet<_> = leaves.iter().map(top).collect();
    Error::new(
        ErrorKind::Mismatch,
        format!("no name lies below {prefix:?}; the names start with {}", some_of(tops, ", ")),
    )
}

/// `path` without the start of its name. A text key with dots in it may be cut at one of them.
fn strip(path: &KeyPath, mut prefix: &str) -> Option<KeyPath> {
    for (at, key) in path.keys().iter().enumerate() {
        let (text, rest) = (key.to_string(), path.keys()[at + 1..].iter().cloned());
        if text == prefix {
            return (rest.len() > 0).then(|| rest.collect());
        }
        if let Some(tail) = text.strip_prefix(prefix).and_then(|tail| tail.strip_prefix('.')) {
            return Some(std::iter::once(Key::from(tail)).chain(rest).collect());
        }
        prefix = prefix.strip_prefix(&text)?.strip_prefix('.')?;
    }
    None
}

/// For each of `wanted`, its match among `offered`: by path, or else by name among those left.
pub fn pair(wanted: &[&KeyPath], offered: &[&KeyPath]) -> Result<Vec<Option<usize>>> {
    let mut left: HashMap<_, _> =
        offered.iter().enumerate().map(|(at, path)| (*path, at)).collect();
    let mut matches: Vec<_> = wanted.iter().map(|path| left.remove(path)).collect();
    let mut by_name = HashMap::<String, (Vec<usize>, bool)>::new();
    left.into_iter().for_each(|(path, at)| by_name.entry(path.name()).or_default().0.push(at));
    for (path, found) in wanted.iter().zip(&mut matches).filter(|it| it.1.is_none()) {
        let Some((candidates, is_taken)) = by_name.get_mut(&path.name()) else { continue };
        if candidates.len() > 1 || std::mem::replace(is_taken, true) {
            let message = format!(
                "several leaves are named {path}, and their keys do not tell which is meant"
            );
            return Err(Error::new(ErrorKind::Mismatch, message));
        }
        *found = Some(candidates[0]);
    }
    Ok(matches)
}

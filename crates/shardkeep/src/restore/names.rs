//! Choosing and matching leaves by path and by name.

use std::collections::{HashMap, HashSet};

use shardkeep_format::{Attribute, Catalog, Leaf, printable};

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
            let path = strip(&leaf.path, prefix.trim_end_matches('.'))?;
            (!path.keys().is_empty()).then(|| Leaf { path, ..leaf.clone() })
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

/// The attributes of the leaves that [`select`] gives, at their new paths.
pub fn select_attributes(
    catalog: &Catalog,
    subtree: Option<&str>,
    rename: &[(String, String)],
) -> Vec<Attribute> {
    let rules = Renames::new(rename);
    let moved = |attribute: &Attribute| {
        let path = match subtree {
            Some(prefix) => strip(&attribute.path, prefix.trim_end_matches('.'))?,
            None => attribute.path.clone(),
        };
        let renamed = rules.apply(&path);
        Some((renamed.is_none(), Attribute { path: renamed.unwrap_or(path), ..attribute.clone() }))
    };
    let mut all = Vec::from_iter(catalog.attributes.iter().filter_map(moved));
    // What was renamed to a place replaces what was said of that place before.
    let taken: HashSet<_> = all.iter().filter(|it| !it.0).map(|it| it.1.path.name()).collect();
    all.retain(|(stays, it)| taken.is_empty() || !stays || !taken.contains(&it.path.name()));
    all.into_iter().map(|it| it.1).collect()
}

impl Choice {
    pub(crate) fn apply(&self, catalog: &Catalog) -> Result<Vec<Leaf>> {
        select(catalog, self.subtree.as_deref(), &self.rename, &self.only)
    }

    pub(crate) fn attributes(&self, catalog: &Catalog) -> Vec<Attribute> {
        select_attributes(catalog, self.subtree.as_deref(), &self.rename)
    }
}

/// New prefixes by the old ones. An empty prefix stands for the root.
struct Renames<'a>(HashMap<&'a str, &'a str>);

impl<'a> Renames<'a> {
    fn new(rename: &'a [(String, String)]) -> Self {
        let trimmed = |prefix: &'a String| prefix.trim_end_matches('.');
        Self(rename.iter().map(|(from, to)| (trimmed(from), trimmed(to))).collect())
    }

    /// The new path, if a rule applies. The longest match wins.
    fn apply(&self, path: &KeyPath) -> Option<KeyPath> {
        let name = (!self.0.is_empty()).then(|| path.name())?;
        let (from, to) = starts(&name).find_map(|start| self.0.get_key_value(start))?;
        let rest = if from.is_empty() { Some(path.clone()) } else { strip(path, from) };
        let start = (!to.is_empty()).then(|| Key::from(*to));
        Some(start.into_iter().chain(rest.iter().flat_map(KeyPath::keys).cloned()).collect())
    }
}

fn apply_renames(leaves: &mut [Leaf], rename: &[(String, String)]) -> Result<()> {
    let rules = Renames::new(rename);
    if let Some(from) = unused(rename.iter().map(|rule| &*rule.0), &*leaves) {
        return Err(nothing_under(from, leaves));
    }
    let names = Vec::from_iter(leaves.iter().map(|leaf| leaf.path.name()));
    let mut origins = HashMap::new();
    for (leaf, name) in leaves.iter_mut().zip(&names) {
        if let Some(path) = rules.apply(&leaf.path) {
            leaf.path = path;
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
            return Some(rest.collect());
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

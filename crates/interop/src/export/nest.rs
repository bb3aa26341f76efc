//! From a list of leaves to the nested state that torch's own code would have saved.

use std::collections::{HashMap, HashSet};

use shardkeep_format::{Key, KeyPath, Value};

use crate::tree::{Tree, as_text, number, text};

type State = Tree<usize>;

pub(crate) fn nest(leaves: &[(KeyPath, State)]) -> State {
    below(leaves.iter().map(|(path, leaf)| (path.keys(), leaf)).collect())
}

fn below(leaves: Vec<(&[Key], &State)>) -> State {
    let (mut children, mut positions) = (Vec::<(&Key, Vec<_>)>::new(), HashMap::new());
    for (keys, leaf) in leaves {
        let Some((first, rest)) = keys.split_first() else { return leaf.clone() };
        let position = *positions.entry(first).or_insert(children.len());
        if position == children.len() {
            children.push((first, Vec::new()));
        }
        children[position].1.push((rest, leaf));
    }
    // A sequence with missing items becomes a map, so that the others keep their positions.
    let is_all = |key: fn(usize) -> Key| {
        !children.is_empty() && (0..children.len()).all(|at| positions.contains_key(&key(at)))
    };
    let (is_list, is_tuple) = (is_all(Key::ListItem), is_all(Key::TupleItem));
    if is_list || is_tuple {
        children.sort_by_key(|it| it.0);
        let items = children.into_iter().map(|it| below(it.1)).collect();
        return if is_list { Tree::List(items) } else { Tree::Tuple(items) };
    }
    let key = |key: &Key| match key {
        Key::Text(name) => text(name),
        Key::Int(key) => number(*key),
        Key::ListItem(at) | Key::TupleItem(at) => number(*at),
        other => text(other.to_string()),
    };
    let mut entries = Vec::from_iter(children.into_iter().map(|it| (key(it.0), below(it.1))));
    list_groups(&mut entries);
    number_state(&mut entries);
    Tree::Map(entries)
}

/// Converts an optimizer's hyperparameters to torch's form. The Python package stores them under
/// every name of every parameter, while torch has a list of groups that name each parameter once.
fn list_groups(optimizer: &mut Vec<(Value, State)>) {
    let is_settings = |it: &State| it.get("lr").is_some() && it.named().all(|it| it.0 != "params");
    let is_by_name = |(key, groups): &(Value, State)| {
        let entries = groups.entries();
        *key == text("param_groups")
            && !entries.is_empty()
            && entries.iter().all(|it| is_settings(&it.1))
    };
    let Some(groups_at) = optimizer.iter().position(is_by_name) else { return };
    let (mut seen, mut aliases) = (HashSet::new(), Vec::new());
    match optimizer.iter_mut().find(|it| it.0 == text("state")) {
        Some((_, Tree::Map(state))) => state.retain(|(name, entry)| {
            let tensors =
                Vec::from_iter(entry.entries().iter().filter_map(|it| it.1.tensor().copied()));
            let is_first = tensors.is_empty() || seen.insert(tensors);
            aliases.extend((!is_first).then(|| name.clone()));
            is_first
        }),
        Some(_) => {}
        None => optimizer.push((text("state"), Tree::Map(Vec::new()))),
    }
    let mut groups = Vec::<(&State, Vec<State>)>::new();
    let by_name = optimizer[groups_at].1.entries();
    for (name, settings) in by_name.iter().filter(|it| !aliases.contains(&it.0)) {
        match groups.iter_mut().find(|it| it.0 == settings) {
            Some(group) => group.1.push(name.clone().into()),
            None => groups.push((settings, vec![name.clone().into()])),
        }
    }
    let group = |(settings, names): (&State, _)| {
        Tree::Map([settings.entries(), &[(text("params"), Tree::List(names))]].concat())
    };
    optimizer[groups_at].1 = Tree::List(groups.into_iter().map(group).collect());
}

/// Turns the keys of an optimizer's state back into integers. DCP stores these parameter indices
/// as text, under which torch would not find their state.
fn number_state(optimizer: &mut [(Value, State)]) {
    let groups =
        optimizer.iter().filter(|it| it.0 == text("param_groups")).flat_map(|it| it.1.items());
    let positions =
        HashSet::<usize>::from_iter(groups.filter_map(|it| it.get("params")?.dims()).flatten());
    if let Some((_, Tree::Map(state))) = optimizer.iter_mut().find(|it| it.0 == text("state")) {
        for (key, _) in state {
            let position = as_text(key).and_then(|it| it.parse().ok());
            if let Some(position) = position.filter(|it| positions.contains(it)) {
                *key = number(position);
            }
        }
    }
}

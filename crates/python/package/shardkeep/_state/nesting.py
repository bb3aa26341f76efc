"""A tree from its leaves and attributes."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

from .attributes import KEY, MODULE, Attributes
from .labels import Unbuilt
from .paths import Key, Path, key_name


class _Branch(dict[Key, Any]):
    """Tells the tree's own nodes from leaves that are dicts."""


def nest(leaves: Iterable[tuple[Path, Any]], attributes: Attributes, root: Path = ()) -> Any:
    """The tree at `root` that has these leaves below it. Labelled objects are `Unbuilt`.

    A sequence with items left out has `None` for them.
    """
    tree = _Branch()
    for path, leaf in leaves:
        if not path:
            return _finish(leaf, root, attributes)
        branch = tree
        for key in path[:-1]:
            branch = branch.setdefault(key, _Branch())
        branch[path[-1]] = leaf
    return _finish(tree, root, attributes)


def saved_key(path: Path, attributes: Attributes) -> Any:
    """The key or position that the last of `path` stands for."""
    if isinstance(key := path[-1], tuple):
        return key[0]
    # It is in a tuple, since it may be `None`.
    found = attributes.get(path, KEY) if isinstance(key, str) else None
    return found[0] if found else key


def _finish(node: Any, path: Path, attributes: Attributes) -> Any:
    if isinstance(node, _Branch):
        node = _container(node, path, attributes)
    label = attributes.label(path)
    return Unbuilt(label, node) if label else node


def _container(node: _Branch, path: Path, attributes: Attributes) -> Any:
    order = attributes.key_order(path)
    items = {
        saved_key((*path, key), attributes): _finish(node[key], (*path, key), attributes)
        for key in sorted(node, key=lambda key: order.get(key_name(key), len(order)))
    }
    places = [key for key in node if isinstance(key, tuple)]
    # Positions come from a file, so they must not decide how much is allocated.
    if not places or len(places) < len(node) or max(places)[0] > len(places) + 2**16:
        return _with_versions(items, path, attributes)
    sequence = [items.get(position) for position in range(max(places)[0] + 1)]
    return tuple(sequence) if places[0][1] else sequence


def _with_versions(items: dict[Any, Any], path: Path, attributes: Attributes) -> Any:
    """A module's state dict stays a plain dict unless a load hook could miss its `_metadata`."""
    if attributes.get(path, MODULE) is None:
        return items
    saved = attributes.under(path, MODULE)

    def is_needless(module: str) -> bool:
        # Without a version, torch's batch norm only adds this count if it is missing.
        is_batch_norm = f"{module}.num_batches_tracked".lstrip(".") in items
        return bool(saved[module] == {"version": 2 if is_batch_norm else 1})

    if all(map(is_needless, saved)):
        return items
    state: Any = OrderedDict(items)
    state._metadata = OrderedDict(saved)
    return state

"""Dicts, lists and tuples, and the standard library's other containers."""

import copy
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Mapping, MutableMapping
from typing import Any

from .._errors import InvalidError
from .._state.attributes import KEY, MODULE
from .._state.building import replace_items
from .._state.filling import NOTHING, Filling, Loaded, Offered
from .._state.labels import Label
from .._state.nesting import saved_key
from .._state.paths import Key, is_key, key_name, keys_of, name, starts
from .._state.registry import general_handler, handler_of
from .._state.saver import Saver
from .._state.spot import Spot
from .._state.values import is_container, plain
from .._state.wrappers import Sharded
from .handler import Handler, Labelled

_FACTORIES = {it.__name__: it for it in (bool, int, float, str, list, tuple, dict, set, deque)}


class Container(Handler):
    can_be_root = True

    def takes(self, item: Any) -> bool:
        return is_container(item)

    def as_value(self, item: Any) -> tuple[Label | None, Any]:
        builtin = dict if isinstance(item, Mapping) else list if isinstance(item, list) else tuple
        return self.label_of(item), builtin(item)

    def label_of(self, item: Any) -> Label | None:
        """Without a label, a container gets its class only from the state that a load fills."""
        return None

    def save(self, saver: Saver, item: Any, spot: Spot) -> None:
        # Ranks merge the leaves of a dict, so one whose keys may be data is kept in one piece.
        is_merged = not spot.is_per_rank and spot.owner in (None, spot.path) and _has_names(item)
        if spot.path and not is_merged and (slot := plain(item)):
            return saver.value(slot, spot, is_empty=not item)
        if label := self.label_of(item):
            saver.label(spot, label)
        for module, metadata in _metadata(item).items():
            saver.attribute(spot.at(module) if module else spot, MODULE, metadata)
        keys = keys_of(item)
        if len(keys) < len(item):
            saver.refuse(spot, "two of its keys have the same `repr`; use text")
        for key, own in keys.items():
            if isinstance(item, Mapping) and not is_key(own):
                save_key(saver, own, spot, key)
            saver.visit(item[own], spot.at(key))

    def load(self, filling: Filling, item: Any, spot: Spot) -> Loaded:
        if spot.path and _is_replaced(filling, item, spot):
            return filling.replace(item, spot)
        keys = keys_of(item)
        offered = filling.own(spot.path) if spot.is_inner else []
        # In an object, a dict takes its saved order and a list its saved length.
        places = {it: at for at, it in enumerate({key_name(r[0]): 0 for r, _ in offered if r})}
        if spot.is_inner and _may_shrink(filling, item, spot):
            kept = {start for rest, _ in offered for start in starts(name(rest))}
            keys = {key: own for key, own in keys.items() if key_name(key) in kept}
        parts = {key: filling.visit(item[own], spot.at(key)) for key, own in keys.items()}
        added = _additions(filling, item, keys, offered, spot) if offered else {}
        parts |= {key: filling.grow(it, spot.at(key)) for key, it in added.items()}
        order = sorted(parts, key=lambda key: places.get(key_name(key), len(places)))

        def loaded() -> Any:
            found = {key: it for key in order if (it := parts[key]()) is not NOTHING}
            own = keys | {key: loaded_key(filling, spot.at(key)) for key in added}
            items = {own[key]: it for key, it in found.items()}
            result = _rebuilt(item, items, in_place=not spot.is_inner)
            if _metadata(item) and _metadata(result):
                saved = filling.attributes.under(spot.path, MODULE)
                result._metadata = OrderedDict(_metadata(item) | saved)
            return result

        return loaded

    def pass_over(self, filling: Filling, item: Any, spot: Spot) -> None:
        for key, own in keys_of(item).items():
            filling.pass_over(item[own], spot.at(key))

    def check_changeable(self, root: Any) -> None:
        if isinstance(root, MutableMapping | list):
            return
        for key, own in keys_of(root).items():
            handler_of(item := root[own]).check_changeable(item)
            if not is_container(item) and plain(item):
                kind = type(root).__name__
                raise InvalidError(
                    f"item {key_name(key)} of a {kind} cannot be replaced; use a dict"
                )


class _LabelledContainer(Container, Labelled):
    """The label serves where the state that is filled has no such container to copy."""

    def takes(self, item: Any) -> bool:
        return self.takes_class(type(item)) and is_container(item)

    def label_of(self, item: Any) -> Label | None:
        return self.label(item)

    def unpack(self, item: Any) -> Any:
        return item


class Ordered(_LabelledContainer):
    kind = "ordered"

    def takes_class(self, cls: type) -> bool:
        return cls is OrderedDict

    def pack(self, cls: Any, label: Label, contents: Any, like: Any) -> Any:
        return contents if isinstance(contents, OrderedDict) else OrderedDict(contents)


class DefaultDict(_LabelledContainer):
    kind = "defaultdict"

    def takes_class(self, cls: type) -> bool:
        return cls is defaultdict

    def label_of(self, item: Any) -> Label | None:
        names = [name for name, it in _FACTORIES.items() if it is item.default_factory]
        return Label(self.kind, names[0]) if names else None

    def pack(self, cls: Any, label: Label, contents: Any, like: Any) -> Any:
        return defaultdict(_FACTORIES.get(label.name), contents) if like is None else contents


class NamedTuple(_LabelledContainer):
    kind = "namedtuple"
    names_classes = True

    def takes_class(self, cls: type) -> bool:
        return issubclass(cls, tuple) and hasattr(cls, "_fields") and hasattr(cls, "_make")

    def pack(self, cls: Any, label: Label, contents: Any, like: Any) -> Any:
        return tuple.__new__(cls, contents) if len(contents) == len(cls._fields) else contents


class Deque(Labelled):
    """With tensors, it is stored as a list. Its length is data, so a load replaces its items."""

    kind = "deque"
    is_built_by_read = True

    def takes_class(self, cls: type) -> bool:
        return cls is deque

    def label(self, item: Any) -> Label:
        return Label(self.kind, "", item.maxlen)

    def save(self, saver: Saver, item: Any, spot: Spot) -> None:
        if slot := plain(item):
            return saver.value(slot, spot, is_empty=not item)
        super().save(saver, item, spot)

    def load_contents(
        self, filling: Filling, item: Any, pattern: Any, label: Label, spot: Spot
    ) -> Loaded:
        inner = spot if spot.is_inner else spot.inner()
        loaded = super().load_contents(filling, item, pattern, label, inner)
        return loaded if spot.is_inner else lambda: self.update(item, loaded())

    def unpack(self, item: Any) -> Any:
        return list(item)

    def pack(self, cls: Any, label: Label, contents: Any, like: Any) -> Any:
        return deque(contents, label.detail)

    def update(self, item: Any, new: Any) -> Any:
        if item.maxlen != new.maxlen:
            return new
        item.clear()
        item.extend(new)
        return item


def save_key(saver: Saver, own: Any, spot: Spot, key: Key) -> None:
    """Records the key of the map at `spot` that `key` stands for in a path."""
    if plain(own):
        saver.attribute(spot.at(key), KEY, (own,))
    else:
        saver.refuse(spot, f"a key cannot be of class {type(own).__name__}; use text or a number")


def loaded_key(filling: Filling, spot: Spot) -> Any:
    return filling.builder.fit(None, saved_key(spot.path, filling.attributes), spot)


def _has_names(container: Any) -> bool:
    is_map = isinstance(container, Mapping) and not isinstance(container, Counter)
    return is_map and bool(container) and all(type(key) is str for key in container)


def _metadata(container: Any) -> dict[str, Any]:
    """The versions that torch attaches to a module's state dict."""
    found = getattr(container, "__dict__", {}).get("_metadata")
    return found if isinstance(found, dict) else {}


def _has_weights(container: Any) -> bool:
    """Whether a map's keys are a model's, so that other keys belong to another stage or model."""
    if not isinstance(container, Mapping) or not _has_names(container):
        return False
    tensors = (it.local if isinstance(it, Sharded) else it for it in container.values())
    return any(general_handler(it).is_tensor and it.ndim > 1 for it in tensors)


def _is_replaced(filling: Filling, container: Any, spot: Spot) -> bool:
    """Whether it takes whatever was saved in its place, and not item by item."""
    offer = filling.offers.at(spot.path)
    is_value = offer is not None and offer.dtype is None
    if is_value and spot.is_inner:
        return True
    is_map = isinstance(container, Mapping) and container and all(map(is_key, container))
    return (is_value or not is_map) and plain(container) is not None


def _may_shrink(filling: Filling, container: Any, spot: Spot) -> bool:
    """Whether an object's container loses the items that were not saved."""
    if not (filling.is_chosen(spot.path) and filling.offers.under(spot.path)):
        return False
    is_data = spot.is_same_class and spot.path != spot.owner and filling.request.strict
    return not isinstance(container, Mapping) or is_data and not _has_weights(container)


def _additions(
    filling: Filling, container: Any, keys: dict[Key, Any], offered: Offered, spot: Spot
) -> dict[Key, Offered]:
    """What an object saved, and its `state_dict()` lacks now."""
    known = set(map(key_name, keys))
    new = [(rest, it) for rest, it in offered if rest and known.isdisjoint(starts(name(rest)))]
    if any(it.dtype for _, it in new) and _has_weights(container):
        is_data = spot.is_same_class and filling.request.strict
        tensors = filling.leftovers([it for it in new if it[1].dtype]) if is_data else []
        new = [it for it in new if not it[1].dtype] + tensors
    added: dict[Key, Offered] = {}
    for rest, offer in new:
        added.setdefault(rest[0], []).append((rest[1:], offer))
    return added


def _rebuilt(old: Any, items: dict[Any, Any], *, in_place: bool) -> Any:
    """A container like `old` with these items, by key or by position. A copy takes their order."""
    if not isinstance(old, Mapping):
        sequence = [items[position] for position in sorted(items)]
        if isinstance(old, tuple):
            is_named = hasattr(old, "_make") and len(old) == len(sequence)
            return old._make(sequence) if is_named else tuple(sequence)  # type: ignore[attr-defined]
        result = old if in_place else copy.copy(old)
        result[:] = sequence
        return result
    changed = {key: it for key, it in items.items() if key not in old or old[key] is not it}
    if in_place and not changed:
        return old
    if not isinstance(old, MutableMapping):
        return items
    if not in_place:
        return replace_items(copy.copy(old), items)
    for key, item in changed.items():
        old[key] = item
    return old

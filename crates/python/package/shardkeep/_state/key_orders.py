"""The order of the keys inside a value.

Ranks whose values differ only in that store one value, so that it loads at any world size. An
attribute gives each rank its own order back. Both functions take a value as the core gives it.
"""

import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

from .labels import Unbuilt
from .values import SCALARS

KEY_ORDERS = "key_orders"

# For each map, its keys' positions among the sorted ones, and how many maps in a row have those.
Orders = list[tuple[list[int], int]]


def orders_of(value: Any) -> Orders:
    def order(mapping: dict[Any, Any], keys: list[Any]) -> list[int]:
        positions = {key: at for at, key in enumerate(keys)}
        return [positions[key] for key in mapping]

    runs = itertools.groupby(itertools.starmap(order, _maps(value)))
    return [(it, len(list(run))) for it, run in runs]


def reorder(value: Any, orders: Orders) -> None:
    each = (it for order, count in orders for it in itertools.repeat(order, count))
    for (mapping, keys), order in zip(_maps(value), each, strict=False):
        for at in order if len(order) == len(keys) else ():
            mapping[keys[at]] = mapping.pop(keys[at])


def _maps(value: Any) -> Iterator[tuple[dict[Any, Any], list[Any]]]:
    """Each map that has several keys, with those sorted, in an order that all ranks agree on."""
    items: Any = ()
    if isinstance(value, Unbuilt):
        items = [value.contents]
    elif isinstance(value, list | tuple | deque):
        items = value
    elif isinstance(value, dict):
        keys = sorted(value, key=_sortable)
        items = [value[key] for key in keys]
        if len(keys) > 1:
            yield value, keys
    for item in () if SCALARS.issuperset(map(type, items)) else items:
        yield from _maps(item)


def _sortable(key: Any) -> str:
    """A set's `repr` differs from one process to the next."""
    if isinstance(key, Unbuilt):
        return key.label.name + _sortable(key.contents)
    if isinstance(key, frozenset | dict):
        return repr(sorted(map(_sortable, key.items() if isinstance(key, dict) else key)))
    return repr(list(map(_sortable, key)) if isinstance(key, tuple) else key)

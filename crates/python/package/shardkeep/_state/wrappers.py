"""What users put in a state to say more than their objects do."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from .._errors import InvalidError
from .._native import Layout

# Where a checkpointer keeps the global generators, unless the state has a `GlobalRng`.
GLOBAL_KEY = "global_rng"


@dataclass(eq=False)
class Sharded:
    """This rank's part of a tensor of `global_shape`: the box at `offset`, or as `layout` says."""

    local: Any
    global_shape: Sequence[int]
    offset: Sequence[int] | None = None
    _: KW_ONLY
    layout: Layout | None = None

    def __post_init__(self) -> None:
        if (self.offset is None) == (self.layout is None):
            raise InvalidError("give `Sharded` either an offset or a layout")
        if not isinstance(self.layout, Layout | None):
            raise InvalidError(f"`layout` must be a `Layout`, not {self.layout!r}")


@dataclass(eq=False)
class Flat:
    """This rank's share of a buffer that joins several tensors, as ZeRO keeps them.

    The buffer has the tensors of `shapes` in order, each from a multiple of `align`, and is padded
    to a multiple of `pad_to_multiple`, or else of the number of shares. It is split evenly over all
    ranks, or along `axis` of `mesh`. Each tensor is stored under its own name and shape.
    """

    local: Any
    shapes: Mapping[str, Sequence[int]]
    _: KW_ONLY
    mesh: dict[str, int] | None = None
    axis: str = "dp"
    align: int = 1
    pad_to_multiple: int | None = None


@dataclass(eq=False)
class PerRank:
    """State that is this rank's own, and returns to it. A load fills or replaces `value`."""

    value: Any


class Merged:
    """Several modules, optimizers or dicts under one key, as when a rank has several stages."""

    def __init__(self, *parts: Any) -> None:
        self._parts = parts


class GlobalRng:
    """Stands for this process's global generators: Python's, numpy's, and torch's."""


class RankCopies(dict[int, Any]):
    """A per-rank leaf of a whole tree: each rank's copy, from a job of `world_size`.

    `has_diverged` if the ranks took it for a replica, and its copies turned out to differ.
    """

    def __init__(
        self, copies: Mapping[int, Any], *, world_size: int, has_diverged: bool = False
    ) -> None:
        super().__init__(copies)
        self.world_size, self.has_diverged = world_size, has_diverged

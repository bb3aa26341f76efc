"""From a state, and what a source offers, to the leaves that are filled.

The engine calls `targets` once it knows the source, `check` when it has the values, and `commit`
when it has filled the tensors. Nothing of the user's changes before that last part.
"""

from collections.abc import Callable, Iterable
from typing import Any

from ._errors import InvalidError
from ._filling import Filling, Loaded, Request, check_changeable
from ._leaves import Leaf, TensorLeaf, about
from ._offers import Offer
from ._overlaps import keep_apart
from ._paths import Path, name
from ._ranks import Ranks
from ._walk import check_root


class Loader:
    """The engine's side of a load. A resume may ask for targets for several checkpoints."""

    def __init__(
        self,
        state: Any,
        ranks: Ranks,
        *,
        strict: bool = True,
        cast: bool = False,
        only: Iterable[str] = (),
        sources: Callable[[], list[Leaf]] = list,
        adds_rng: bool = False,
    ) -> None:
        self.state, self.ranks = state, ranks
        self._request = Request(strict, cast, {prefix.rstrip(".") for prefix in only}, adds_rng)
        # The leaves of a source that is in this process's memory.
        self._sources = sources
        self.notes: list[str] = []

    def targets(self, offers: list[tuple[Any, ...]]) -> tuple[list[Leaf], list[Path]]:
        self._filling = filling = Filling(self.ranks, self._request, list(map(Offer._make, offers)))
        self._root = self.walk(filling)
        self._leaves, self.notes = filling.leaves.finish(), filling.notes
        for path, leaf, _ in self._leaves:
            if isinstance(leaf, TensorLeaf) and not leaf.memory.is_writable:
                raise InvalidError(f"{name(path)}: it is read-only, so it cannot be filled")
        self._put_back = keep_apart(self._leaves, self._sources(), filling.offers.at)
        return self._leaves, filling.ignored

    def walk(self, filling: Filling) -> Loaded:
        check_root(self.state)
        check_changeable(self.state)
        return filling.walk(self.state)

    def check(self) -> None:
        for path, check in self._filling.checks:
            with about(path):
                check()

    def commit(self) -> None:
        self._put_back()
        tensors = (it.content for it in self._leaves if self._filling.offers.at(it.path))
        for after_load in {it.memory.after_load for it in tensors if isinstance(it, TensorLeaf)}:
            if after_load:
                after_load()
        self._root()
        # An object's parts come before it.
        for _, path, commit in sorted(self._filling.commits, key=lambda it: (it[0], -len(it[1]))):
            with about(path):
                commit()
        # These refer back to this, and would keep the tensors until the next full collection.
        self._filling.checks.clear()
        self._filling.commits.clear()
        del self._filling, self._root, self._leaves, self._put_back

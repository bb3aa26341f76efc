"""What a source has, by place in the tree."""

import functools
from collections.abc import Iterable
from typing import Literal, NamedTuple

from .._native import NameIndex
from .paths import Path


class Offer(NamedTuple):
    path: Path
    name: str
    # `None` for a value.
    dtype: str | None
    shape: tuple[int, ...]
    framework: str
    # A per-rank leaf is this rank's `own`, is `absent` here, or is `foreign` to this world size.
    copy: Literal["shared", "own", "absent", "foreign"]
    # False if only some ranks' states had the leaf, unless this is one of those very ranks.
    is_own: bool
    # Equal for leaves that were one tensor.
    array: int | None


class Offers:
    """Finds leaves by the core's rules. A leaf at exactly the given path needs no call to it."""

    def __init__(self, offers: Iterable[Offer]) -> None:
        self.all = list(offers)
        self._by_path = {offer.path: offer for offer in self.all if offer.copy != "absent"}

    @functools.cached_property
    def _index(self) -> NameIndex:
        return NameIndex([offer.path for offer in self.all])

    def at(self, path: Path) -> Offer | None:
        if path in self._by_path or (at := self._index.find(path)) is None:
            return self._by_path.get(path)
        return self._by_path.get(self.all[at].path)

    def under(self, path: Path) -> list[tuple[Path, Offer]]:
        """The leaves at or below `path`, in their order, each with the rest of its path.

        Those below it include the ones that are absent here.
        """
        if path in self._by_path:
            return [((), self._by_path[path])]
        found = ((rest, self.all[at]) for at, rest in self._index.below(path))
        return [(rest, offer) for rest, offer in found if rest or offer.copy != "absent"]

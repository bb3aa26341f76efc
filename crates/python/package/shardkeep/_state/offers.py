"""What a source has, by place in the tree."""

import bisect
import functools
from collections.abc import Iterable
from typing import Literal, NamedTuple

from .paths import Path, key_name, name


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
    """Finds leaves by path, and else by name, as the engine matches them."""

    def __init__(self, offers: Iterable[Offer]) -> None:
        self.all = list(offers)
        present = [offer for offer in self.all if offer.copy != "absent"]
        self._by_path = {offer.path: offer for offer in present}
        self._by_name = {offer.name: offer for offer in present}

    @functools.cached_property
    def _sorted(self) -> list[tuple[str, int, Offer]]:
        return sorted((offer.name, at, offer) for at, offer in enumerate(self.all))

    def at(self, path: Path) -> Offer | None:
        return self._by_path.get(path) or self._by_name.get(name(path))

    def under(self, path: Path) -> list[tuple[Path, Offer]]:
        """The leaves at or below `path`, in their order, each with the rest of its path.

        Those below it include the ones that are absent here.
        """
        if path in self._by_path:
            return [((), self._by_path[path])]
        prefix, found = name(path), self._sorted
        if path:
            # "/" is the character after ".".
            start, end = (bisect.bisect_left(found, (prefix + it,)) for it in "./")
            found = found[start:end]
        below = [offer for _, _, offer in sorted(found, key=lambda it: it[1])]
        if exact := [offer for offer in below if offer.path[: len(path)] == path]:
            return [(offer.path[len(path) :], offer) for offer in exact]
        if path and prefix in self._by_name:
            return [((), self._by_name[prefix])]
        return [(_strip(offer.path, len(prefix) + 1), offer) for offer in below]


def _strip(path: Path, characters: int) -> Path:
    """`path` without the start of its name. A key with dots in it may be cut at one of them."""
    while characters > len(key_name(path[0])):
        path, characters = path[1:], characters - len(key_name(path[0])) - 1
    return (key_name(path[0])[characters:], *path[1:]) if characters else path

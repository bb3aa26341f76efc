"""A place in a state, and what its surroundings mean for the object there."""

from typing import NamedTuple

from .._errors import InvalidError
from .paths import Key, Path, name

# A cycle ends here, well before Python's own limit.
_MOST_KEYS = 100


class Spot(NamedTuple):
    path: Path = ()
    is_per_rank: bool = False
    # The path of the object in whose `state_dict()` it lies. Its form is that object's affair.
    owner: Path | None = None
    # The source is known to come from an object of that one's class.
    is_same_class: bool = False
    # Set in an optimizer's state, which a load makes anew: the packages of the optimizer's classes.
    packages: frozenset[str] | None = None
    # What is visited here is the contents of a labelled object, and not that object.
    is_unpacked: bool = False

    @property
    def is_inner(self) -> bool:
        return self.owner is not None

    def at(self, *keys: Key) -> "Spot":
        if len(self.path) > _MOST_KEYS:
            raise InvalidError(f"{name(self.path[:8])}: it is nested too deeply, or holds itself")
        path = self.path + keys
        return Spot(path, self.is_per_rank, self.owner, self.is_same_class, self.packages)

    def inner(self, is_same_class: bool = False) -> "Spot":
        """The inside of the object that is here."""
        return Spot(self.path, self.is_per_rank, self.path, is_same_class, self.packages)

    def unpacked(self) -> "Spot":
        return self._replace(is_unpacked=True)

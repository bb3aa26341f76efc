"""What saving and loading share: telling the kinds of object in a state apart."""

import heapq
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from ._arrays import torch_if_imported
from ._errors import Error, InvalidError
from ._leaves import Leaves, Part, about, part_of
from ._names import Named, Names
from ._native import Layout, Slot
from ._paths import Key, Path, is_key, key_name, name
from ._ranks import Ranks
from ._values import is_container
from ._wrappers import Flat, Merged, PerRank, Sharded

# A cycle ends here, well before Python's own limit.
_MOST_KEYS = 100


class Spot(NamedTuple):
    """A place in the state."""

    path: Path = ()
    is_per_rank: bool = False
    # It lies in an object's `state_dict()`, whose form is that object's affair.
    is_inner: bool = False

    def at(self, *keys: Key) -> "Spot":
        if len(self.path) > _MOST_KEYS:
            raise InvalidError(f"{name(self.path[:8])}: it is nested too deeply, or holds itself")
        return Spot(self.path + keys, self.is_per_rank, self.is_inner)

    def inner(self) -> "Spot":
        return Spot(self.path, self.is_per_rank, True)


def plain(value: Any) -> Slot | None:
    """The value, if it holds nothing but plain values."""
    try:
        return Slot.of(value)
    except TypeError:
        return None


def is_stateful(value: Any) -> bool:
    if is_container(value) or isinstance(value, type):
        return False
    return all(callable(getattr(value, it, None)) for it in ("state_dict", "load_state_dict"))


def is_stream(stateful: Any) -> bool:
    """Whether it reads data in an order of this rank's own, as torchdata's loaders do."""
    torch = torch_if_imported()
    kinds = (torch.utils.data.DataLoader, torch.utils.data.IterableDataset) if torch else ()
    homes = {kind.__module__.partition(".")[0] for kind in type(stateful).__mro__}
    is_hugging_faces = "datasets" in homes and not hasattr(stateful, "__len__")
    return isinstance(stateful, kinds) or "torchdata" in homes or is_hugging_faces


def has_usable_keys(container: Any) -> bool:
    return not isinstance(container, Mapping) or all(map(is_key, container))


class Walk(ABC):
    """One pass over a state."""

    def __init__(self, ranks: Ranks) -> None:
        self.leaves = Leaves(ranks)
        self.names = Names()
        self._failure: Error | None = None
        self.notes: list[str] = []
        self._postponed: list[tuple[bool, str, int, Callable[[], None]]] = []
        self._count = itertools.count()

    @abstractmethod
    def module(self, module: Any, spot: Spot) -> None: ...

    @abstractmethod
    def optimizer(self, optimizer: Any, spot: Spot) -> None: ...

    @abstractmethod
    def stateful(self, stateful: Any, spot: Spot) -> None: ...

    @staticmethod
    def is_module(item: Any) -> bool:
        torch = torch_if_imported()
        return torch is not None and isinstance(item, torch.nn.Module)

    def postpone(self, stateful: Any, spot: Spot) -> None:
        """Leaves an object for `finish_objects`."""
        torch = torch_if_imported()
        visit: Callable[[Any, Spot], None] = self.stateful
        if self.is_module(stateful):
            visit = self.module
        elif torch and isinstance(stateful, torch.optim.Optimizer):
            visit = self.optimizer
        order = (visit == self.optimizer, name(spot.path), next(self._count))
        heapq.heappush(self._postponed, (*order, lambda: visit(stateful, spot)))

    def finish_objects(self) -> None:
        """Visits objects by name, because `state_dict` may be collective and ranks may order their
        dicts differently. Optimizers come last, when their parameters have names."""
        while self._postponed:
            try:
                heapq.heappop(self._postponed)[-1]()
            except Error as error:
                self.fail(error)
        if self._failure:
            raise self._failure

    def fail(self, error: Error) -> None:
        """Keeps an error for later, so that no rank misses an object's collective `state_dict`."""
        self._failure = self._failure or error

    def add_tensor(
        self, tensor: Any, spot: Spot, part: Part | None = None, is_buffer: bool = False
    ) -> None:
        try:
            self.leaves.tensor(
                spot.path, tensor, is_per_rank=spot.is_per_rank, is_buffer=is_buffer, part=part
            )
        except Error as error:
            self.fail(error)

    def tensor(self, item: Any, spot: Spot, *, is_wanted: bool = True) -> None:
        """A tensor or a `Sharded` that the tree itself names."""
        part: Part | None = None
        if isinstance(item, Sharded):
            with about(spot.path):
                item, part = item.local, part_of(item)
        self.names.add(
            Named(item, spot.path[:-1], key_name(spot.path[-1]) if spot.path else "", part)
        )
        if is_wanted:
            self.add_tensor(item, spot, part=part)

    def members(self, flat: Flat) -> Iterator[tuple[str, Sharded]]:
        mesh, shapes = flat.mesh or {flat.axis: self.leaves.ranks.size}, list(flat.shapes.values())
        layouts = Layout._members(mesh, flat.axis, shapes, flat.align, flat.pad_to_multiple)
        for key, shape, layout in zip(flat.shapes, shapes, layouts, strict=True):
            yield key, Sharded(flat.local, shape, layout=layout)


def check_root(state: Any) -> None:
    if not (
        is_container(state) or is_stateful(state) or isinstance(state, Flat | Merged | PerRank)
    ):
        raise InvalidError(
            f"the state is a {type(state).__name__}; pass a dict, or an object with `state_dict`"
        )

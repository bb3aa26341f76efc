"""From a state to the leaves that are saved."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from ._arrays import is_tensor
from ._errors import InvalidError
from ._generators import GLOBAL_KEY, Generator, generator_of, global_generators
from ._leaves import Leaf, ValueLeaf, about
from ._native import Slot
from ._paths import children, is_key, name
from ._ranks import Ranks
from ._values import is_container
from ._walk import Spot, Walk, check_root, has_usable_keys, is_stateful, is_stream, plain
from ._wrappers import Flat, GlobalRng, Merged, PerRank, RankCopies, Sharded


class Saver(Walk):
    """With `overlap`, the copy of what optimizers change is deferred."""

    def __init__(
        self, state: Any, ranks: Ranks, *, adds_rng: bool = False, overlap: bool = False
    ) -> None:
        super().__init__(ranks)
        self._state, self._adds_rng, self._overlap = state, adds_rng, overlap
        # Each optimizer, and the tensors that change only in its step.
        self.optimizers: list[tuple[Any, list[Any]]] = []

    def __call__(self) -> list[Leaf]:
        self.walk()
        self.finish_objects()
        if self._adds_rng:
            self.visit(GlobalRng(), Spot((GLOBAL_KEY,)))
        stepped = (tensor for _, tensors in self.optimizers for tensor in tensors)
        listed = self.leaves.finish(stepped if self._overlap else ())
        # What is still alive when the garbage collector next runs costs it time.
        del self.leaves, self.names
        return listed

    def walk(self) -> None:
        check_root(self._state)
        self.visit(self._state, Spot())

    def visit(self, item: Any, spot: Spot) -> None:
        if is_tensor(item) or isinstance(item, Sharded):
            self.tensor(item, spot)
        elif is_container(item):
            self._container(item, spot)
        elif isinstance(item, PerRank):
            self.visit(item.value, spot._replace(is_per_rank=True))
        elif isinstance(item, Merged):
            for part in item._parts:
                self.visit(part, spot)
        elif isinstance(item, Flat):
            with about(spot.path):
                members = dict(self.members(item))
            self._items(members, spot)
        elif isinstance(item, RankCopies):
            self._copies(item, spot)
        elif isinstance(item, GlobalRng):
            self._adds_rng = False
            for key, each in global_generators().items():
                self._generator(each, spot.at(key))
        elif generator := generator_of(item):
            self._generator(generator, spot)
        elif is_stateful(item):
            self.postpone(item, spot)
        else:
            self.value(self._slot(item, spot), spot)

    def value(self, slot: Slot, spot: Spot, *, is_empty: bool = False) -> None:
        self.leaves.value(spot.path, ValueLeaf(slot, spot.is_per_rank, is_empty=is_empty))

    def module(self, module: Any, spot: Spot) -> None:
        from ._torch._modules import save_module

        save_module(self, module, spot)

    def optimizer(self, optimizer: Any, spot: Spot) -> None:
        from ._torch._optimizers import save_optimizer

        save_optimizer(self, optimizer, spot)

    def stateful(self, stateful: Any, spot: Spot) -> None:
        with about(spot.path):
            inner = stateful.state_dict()
        # Its state may be equal on all ranks, and still mean other samples on each.
        spot = spot._replace(is_per_rank=spot.is_per_rank or is_stream(stateful))
        if isinstance(inner, Mapping) and _are_names(inner) and not spot.is_per_rank:
            self._items(inner, spot.inner())
        else:
            self.visit(inner, spot.inner())

    def _container(self, container: Any, spot: Spot) -> None:
        # Ranks merge the leaves of a dict, so one whose keys may be data is kept in one piece.
        is_structure = not spot.path or (
            isinstance(container, Mapping)
            and _are_names(container)
            and not (spot.is_inner or spot.is_per_rank)
        )
        if not is_structure and (slot := plain(container)):
            self.value(slot, spot, is_empty=not container)
        elif has_usable_keys(container):
            self._items(container, spot)
        else:
            kind = next(type(key).__name__ for key in container if not is_key(key))
            problem = f"a {kind} can be a key only in an inner dict of plain values; use text"
            self.fail(InvalidError(f"{name(spot.path) or 'the state'}: {problem}"))

    def _items(self, container: Any, spot: Spot) -> None:
        for key, item in children(container):
            self.visit(item, spot.at(key))

    def _generator(self, generator: Generator, spot: Spot) -> None:
        with about(spot.path):
            self.leaves.value(spot.path, ValueLeaf(Slot.of(generator.get()), is_generator=True))

    def _copies(self, copies: RankCopies, spot: Spot) -> None:
        for rank, item in copies.items():
            path, copy = spot.at(rank).path, (rank, copies.world_size, copies.has_diverged)
            if is_tensor(item):
                self.leaves.tensor(path, item, is_per_rank=True, copy=copy)
            elif isinstance(item, list) and any(isinstance(it, Sharded) for it in item):
                problem = "these are shards whose replicas differed; join one copy of each"
                self.fail(InvalidError(f"{name(spot.path)}: {problem} into a tensor"))
            else:
                self.leaves.value(path, ValueLeaf(self._slot(item, spot.at(rank)), True), copy)

    def _slot(self, value: Any, spot: Spot) -> Slot:
        try:
            return Slot.of(value)
        except TypeError as advice:
            kind = type(value).__qualname__
            self.fail(InvalidError(f"{name(spot.path)}: its {kind} cannot be stored; {advice}"))
            return Slot()


def _are_names(mapping: Mapping[Any, Any]) -> bool:
    are_text = all(type(key) is str for key in mapping)
    return bool(mapping) and are_text and not isinstance(mapping, Counter)

"""From a state to the leaves that are saved."""

from typing import Any

from .._native import Slot, outline
from .._ranks.connection import Ranks
from .attributes import EMPTY
from .key_orders import KEY_ORDERS, orders_of
from .labels import HELPER, LABEL, Label
from .leaves import Leaf, ValueLeaf
from .registry import handler_of, handler_of_kind
from .sharing import SAME, Places
from .spot import Spot
from .values import plain
from .walk import Walk, check_root
from .wrappers import GLOBAL_KEY, GlobalRng


class Saver(Walk):
    """With `overlap`, the copy of what optimizers change is deferred."""

    def __init__(
        self, state: Any, ranks: Ranks, *, adds_rng: bool = False, overlap: bool = False
    ) -> None:
        super().__init__(ranks)
        self._state, self.adds_rng, self.overlap = state, adds_rng, overlap
        # The optimizers whose next step must wait for the deferred copy.
        self.to_fence: list[Any] = []
        self._places = Places()

    def __call__(self) -> tuple[list[Leaf], list[str]]:
        """The leaves, and the notes for the report."""
        self.walk()
        self.finish_objects()
        for path, first in self._places.shared():
            self.attribute(Spot(path), SAME, first)
        if self.adds_rng:
            self.visit(GlobalRng(), Spot((GLOBAL_KEY,)))
        listed = self.leaves.finish()
        # What is still alive when the garbage collector next runs costs it time.
        del self.leaves, self.names, self.optimizers, self._places, self._helpers
        return listed, self.notes

    def walk(self) -> None:
        check_root(self._state)
        self.visit_tree(self._state, Spot())

    def visit_tree(self, tree: Any, spot: Spot) -> None:
        """Visits the state or an object's own, and notes which of its parts are elsewhere too."""
        self.visit(tree, spot)
        if not self._failure:
            self._places.add(tree, spot.path)

    def visit(self, item: Any, spot: Spot) -> None:
        handler = handler_of(item)
        if spot.packages is not None and handler.needs_pattern(item):
            handler = handler_of_kind(HELPER)
        handler.save(self, item, spot)

    def value(self, slot: Slot, spot: Spot, *, is_empty: bool = False) -> None:
        self.leaves.value(spot.path, ValueLeaf(slot, spot.is_per_rank, is_empty=is_empty))
        if is_empty and self.leaves.ranks.size > 1:
            self.leaves.attribute(spot.path, EMPTY, slot)

    def as_one_value(self, item: Any, spot: Spot, *, is_empty: bool = False) -> bool:
        """Saves a container or a record in one piece, if it holds nothing but plain values."""
        if (slot := plain(item)) is None:
            return False
        self.value(slot, spot, is_empty=is_empty)
        if self.leaves.ranks.size > 1 and slot.has_orders and (orders := orders_of(outline(item))):
            self.attribute(spot, KEY_ORDERS, orders)
        return True

    def attribute(self, spot: Spot, attribute: str, value: Any) -> None:
        self.leaves.attribute(spot.path, attribute, self.slot(value, spot))

    def label(self, spot: Spot, label: Label) -> None:
        self.attribute(spot, LABEL, tuple(label))

    def slot(self, value: Any, spot: Spot) -> Slot:
        """A plain value. Any other fails the save."""
        try:
            return Slot.of(value)
        except TypeError as advice:
            self.refuse(spot, f"its {type(value).__qualname__} cannot be stored; {advice}")
            return Slot()

"""Where a tensor's elements are, whichever library holds them."""

import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

# Those that the format has, by name.
NUMPY_TYPES = {np.dtype(code).name: np.dtype(code).type for code in "?bBhHiIlLefdFD"}
# The attribute that holds a tensor's `dim_order`.
DIM_ORDER = "dim_order"


class Memory(NamedTuple):
    """A local tensor. Strides count elements."""

    address: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    item_size: int
    is_writable: bool
    framework: str
    # Keeps the elements alive.
    owner: Any
    # Equal for views that start at the same element.
    origin: Hashable
    # Tells the tensor that its elements were loaded.
    after_load: Callable[[], object] | None = None
    # The GPU that the address is on.
    gpu: int | None = None

    def window(self, start: int, length: int) -> "Memory":
        """A range of a tensor of one dimension."""
        address = self.address + start * self.strides[0] * self.item_size
        return self._replace(address=address, shape=(length,), origin=(self.origin, start))


# Tensors that the core cannot reach where they lie, by their origin, dtype and shape.
Copies = dict[Hashable, Memory]


def torch_if_imported() -> Any:
    """A state can hold torch's objects only if the program has imported it."""
    return sys.modules.get("torch")


def dim_order(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """The dimensions from the largest stride to the smallest. Those without a step stay put."""
    order = list(range(len(shape)))
    stepping = [dim for dim in order if shape[dim] > 1 and strides[dim]]
    for place, dim in zip(
        stepping, sorted(stepping, key=lambda it: -abs(strides[it])), strict=True
    ):
        order[place] = dim
    return order

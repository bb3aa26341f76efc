"""Where a tensor's elements are, whether numpy or torch holds them."""

import functools
import importlib
import sys
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from ._errors import InvalidError

# Those that the format has, by name.
NUMPY_TYPES = {np.dtype(code).name: np.dtype(code).type for code in "?bBhHiIlLefdFD"}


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


# Tensors that the engine cannot reach where they lie, by their origin, dtype and shape.
Copies = dict[Hashable, Memory]


def torch_if_imported() -> Any:
    """A state can hold torch's objects only if the program has imported it."""
    return sys.modules.get("torch")


def is_tensor(value: Any) -> bool:
    torch = torch_if_imported()
    return isinstance(value, np.ndarray) or torch is not None and isinstance(value, torch.Tensor)


def memory_of(local: Any, copies: Copies) -> Memory:
    """A tensor that needs a copy gets one only, however many leaves it has."""
    if isinstance(local, np.ndarray):
        return _numpy_memory(local, copies)
    memory: Memory = with_torch("_tensors").torch_memory(local, copies)
    return memory


@functools.cache
def with_torch(module: str) -> Any:
    """One of the modules that import torch. An `import` is too slow to run for each leaf."""
    return importlib.import_module(f"shardkeep._torch.{module}")


def _numpy_memory(array: np.ndarray[Any, Any], copies: Copies) -> Memory:
    if isinstance(array, np.ma.MaskedArray):
        raise InvalidError("it is a masked array; store its `.data` and its `.mask`")
    if array.dtype.kind in "OUSMm" or array.dtype.names:
        raise InvalidError(f"an array of {array.dtype} cannot be stored; store its `.tolist()`")
    size, origin = array.itemsize, (array.ctypes.data if array.size else id(array), array.strides)

    def lying_in(holder: Any, after_load: Callable[[], object] | None) -> Memory:
        form = (holder.dtype.name, holder.shape, tuple(it // size for it in holder.strides), size)
        is_writable = array.flags.writeable
        return Memory(holder.ctypes.data, *form, is_writable, "numpy", holder, origin, after_load)

    # The engine walks forwards over native elements.
    if array.dtype.isnative and all(step >= 0 and step % size == 0 for step in array.strides):
        return lying_in(array, None)
    if (key := (origin, array.dtype, array.shape)) not in copies:
        copy = array.astype(array.dtype.newbyteorder("="), order="C")
        copies[key] = lying_in(copy, lambda: np.copyto(array, copy))
    return copies[key]

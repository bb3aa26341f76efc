"""The flat list of leaves that the engine takes for a state."""

import math
import operator
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ._arrays import Copies, Memory, is_tensor, memory_of, with_torch
from ._errors import Error, InvalidError
from ._native import Layout, Slot
from ._paths import Path, name
from ._ranks import Ranks
from ._wrappers import Sharded

WHOLE, PER_RANK = Layout._whole(), Layout._per_rank()
# Smaller tensors take less time to copy than to watch.
_LEAST_DEFERRED_BYTES = 16 << 10

# The rank that had a copy, the size of its job, and whether it was taken for a replica.
Copy = tuple[int, int, bool]


@dataclass(slots=True)
class TensorLeaf:
    memory: Memory
    shape: tuple[int, ...]
    layout: Layout
    is_buffer: bool
    is_deferred: bool = False
    tie: Path | None = None


class ValueLeaf(NamedTuple):
    slot: Slot
    is_per_rank: bool = False
    is_generator: bool = False
    # An empty container.
    is_empty: bool = False
    # For a generator, a layout on the whole mesh that the DTensors' meshes were cut from.
    mesh: Layout | None = None


class Leaf(NamedTuple):
    path: Path
    content: TensorLeaf | ValueLeaf
    copy: Copy | None = None


class Part(NamedTuple):
    """What a local tensor is of a global one, where the tensor itself does not say."""

    shape: tuple[int, ...]
    layout: Layout
    # The start and length of the range that counts, in a flat tensor.
    window: tuple[int, int] | None = None

    def is_elsewhere(self) -> bool:
        return self.window is not None and self.window[1] == 0 and 0 not in self.shape


def part_of(sharded: Sharded) -> Part:
    if not is_tensor(sharded.local):
        raise InvalidError(f"its local part is a {type(sharded.local).__name__}, not a tensor")
    shape, local = _sizes(sharded.global_shape, "global shape"), tuple(sharded.local.shape)
    if sharded.layout is not None:
        return Part(shape, sharded.layout)
    offset = _sizes(sharded.offset if sharded.offset is not None else (), "offset")
    if not len(shape) == len(offset) == len(local):
        raise InvalidError(
            f"its local shape {list(local)}, global shape {list(shape)} and "
            f"offset {list(offset)} differ in their number of dimensions"
        )
    return Part(shape, Layout.boxes([(offset, local)]))


@contextmanager
def about(path: Path) -> Iterator[None]:
    """Gives a failure the name of the leaf or object that it concerns."""
    subject = name(path) or "the state"
    try:
        yield
    except Error as error:
        raise type(error)(f"{subject}: {error}") from error.__cause__
    except Exception as error:
        raise InvalidError(f"{subject}: {type(error).__name__}: {error}") from error


def _sizes(numbers: Iterable[int], what: str) -> tuple[int, ...]:
    sizes = tuple(map(operator.index, numbers))
    if not all(0 <= size < 2**63 for size in sizes):
        raise InvalidError(f"its {what} {list(sizes)} is out of range")
    return sizes


class Leaves:
    """Collects a state's leaves, and finds those that are one tensor."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        # Many DTensors have the same mesh and placements.
        self.layouts: dict[Hashable, Layout] = {}
        self.mesh: Layout | None = None
        self._copies: Copies = {}
        self._leaves: list[Leaf] = []
        # Each tensor's leaf, by the object that its memory was taken from.
        self._by_source: list[tuple[Any, TensorLeaf]] = []
        # The first name of each tensor.
        self._firsts: dict[Hashable, Path] = {}
        self._generators: list[int] = []

    def value(self, path: Path, leaf: ValueLeaf, copy: Copy | None = None) -> None:
        if leaf.is_generator:
            self._generators.append(len(self._leaves))
        self._leaves.append(Leaf(path, leaf, copy))

    def tensor(
        self,
        path: Path,
        tensor: Any,
        *,
        is_per_rank: bool = False,
        is_buffer: bool = False,
        part: Part | None = None,
        copy: Copy | None = None,
    ) -> None:
        if part and part.is_elsewhere():
            return
        try:
            if part:
                memory, shape, layout = memory_of(tensor, self._copies), part.shape, part.layout
                memory = memory.window(*part.window) if part.window else memory
            elif isinstance(tensor, np.ndarray):
                memory, shape, layout = memory_of(tensor, self._copies), tensor.shape, None
            else:
                local, layout = with_torch("_layouts").place(tensor, self)
                memory = with_torch("_tensors").torch_memory(local, self._copies)
                shape = tensor.size() if layout else memory.shape
        except Exception:
            with about(path):
                raise
        layout = layout or (PER_RANK if is_per_rank else WHOLE)
        leaf = TensorLeaf(memory, shape, layout, is_buffer)
        identity = (memory.origin, memory.dtype, memory.shape, shape, layout)
        if not copy and (first := self._firsts.setdefault(identity, path)) is not path:
            leaf.tie = first
        self._by_source.append((tensor, leaf))
        self._leaves.append(Leaf(path, leaf, copy))

    def finish(self, deferred: Iterable[Any] = ()) -> list[Leaf]:
        """The leaves. A background save may copy the `deferred` tensors later."""
        deferred_ids = set(map(id, deferred))
        for source, leaf in self._by_source if deferred_ids else ():
            if id(source) in deferred_ids:
                size = math.prod(leaf.memory.shape) * leaf.memory.item_size
                leaf.is_deferred = size >= _LEAST_DEFERRED_BYTES
        for position in self._generators if self.mesh else ():
            path, value, copy = self._leaves[position]
            assert isinstance(value, ValueLeaf)
            self._leaves[position] = Leaf(path, value._replace(mesh=self.mesh), copy)
        return self._leaves

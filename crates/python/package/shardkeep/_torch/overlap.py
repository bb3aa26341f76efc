"""Deferring a background save's copy of tensors, under copy-on-write clones.

The save copies from the clone. Whatever torch does to the tensor before that, a write, a resize or
a move to shared memory, gives the tensor other memory and leaves the clone's alone. A tensor that
cannot have such a clone is copied at once.
"""

import functools
import math
from typing import Any

import torch

from .._state.leaves import TensorLeaf

# Smaller tensors take less time to copy than to watch.
_LEAST_BYTES = 16 << 10


def defer(leaves: list[TensorLeaf]) -> None:
    """Call it last: asking a cloned tensor for its address would move it."""
    # Both are private to torch.
    if not hasattr(torch.Tensor, "_lazy_clone") or not hasattr(torch._C, "_data_address"):
        return
    may_move_on_gpus = functools.cache(_may_move_on_gpus)
    for leaf in leaves:
        memory = leaf.memory
        is_large = math.prod(memory.shape) * memory.item_size >= _LEAST_BYTES
        if not is_large or leaf.further or not isinstance(memory.owner, torch.UntypedStorage):
            continue
        if (memory.gpu is None or may_move_on_gpus()) and (
            clone := _clone(memory.owner)
        ) is not None:
            start = torch._C._data_address(clone)
            if start <= memory.address < start + clone.numel():
                leaf.memory, leaf.is_deferred = memory._replace(owner=clone), True


def _clone(storage: Any) -> Any:
    # torch fixes a storage's size when it lends the memory to numpy, whose writes it cannot see.
    if not storage.resizable():
        return None
    try:
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)._lazy_clone()
    except RuntimeError:
        # The memory is shared, mapped or another library's.
        return None


def _may_move_on_gpus() -> bool:
    """A CUDA graph keeps using a tensor's old address. Graphs have memory pools of their own."""
    if torch.cuda.get_allocator_backend() != "native":
        return False
    return all(tuple(it["segment_pool_id"]) == (0, 0) for it in torch.cuda.memory_snapshot())

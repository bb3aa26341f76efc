"""Which tensors of an object's `state_dict()` are loaded into new ones, and which in place.

New ones leave the object alone until its `load_state_dict`, whatever that does with its own, and
can have another shape. But memory is bounded, so past a budget large tensors are filled in place.
"""

import math
from typing import Any

import numpy as np

from ._allocation import empty
from ._arrays import torch_if_imported
from ._offers import Offer

_BUDGET_BYTES = 128 << 20
_SMALL_BYTES = 64 << 10


class Renewal:
    def __init__(self, *, cast: bool) -> None:
        self._cast, self._room = cast, _BUDGET_BYTES

    def of(self, old: Any, offer: Offer) -> Any:
        """A new tensor to load in place of `old`, or `None`."""
        torch = None if isinstance(old, np.ndarray) else torch_if_imported()
        # A distributed tensor has a layout to keep, and a parameter an identity.
        if torch and (type(old) is not torch.Tensor or old.requires_grad or old.is_meta):
            return None
        shape, dtype = tuple(old.shape), str(old.dtype).removeprefix("torch.")
        # Counters and histories change their form. A matrix that does is the wrong one.
        if len(shape) <= 1 or 0 in shape:
            is_cast = self._cast and shape == offer.shape
            shape, dtype = offer.shape, dtype if is_cast else str(offer.dtype)
        if (shape, dtype) == (tuple(old.shape), str(old.dtype).removeprefix("torch.")):
            size = math.prod(shape) * old.itemsize
            if size > max(self._room, _SMALL_BYTES):
                return None
            self._room -= size
            return (torch or np).empty_like(old)
        new = empty(dtype, shape, "torch" if torch else "numpy")
        return new.to(old.device) if torch else new

"""New tensors, in the library that saved them."""

import sys
from typing import Any

import numpy as np

from ._arrays import NUMPY_TYPES
from ._errors import InvalidError


def _library(dtype: str, framework: str) -> tuple[Any, Any]:
    """The library to give a saved tensor to, and its dtype there."""
    if framework != "torch" and dtype in NUMPY_TYPES:
        return np, np.dtype(dtype)
    if framework == "numpy" and hasattr(sys.modules.get("ml_dtypes"), dtype):
        return np, np.dtype(dtype)
    try:
        import torch
    except ImportError:
        if dtype in NUMPY_TYPES:
            return np, np.dtype(dtype)
        raise InvalidError(f"numpy has no {dtype}; install torch to read such tensors") from None
    return torch, getattr(torch, dtype)


def empty(dtype: str, shape: tuple[int, ...], framework: str) -> Any:
    library, element = _library(dtype, framework)
    return (
        library.empty(shape, dtype=element, device="cpu")
        if library is not np
        else np.empty(shape, element)
    )


def over(buffer: Any, dtype: str, shape: list[int], framework: str) -> Any:
    """A tensor whose elements are the bytes of `buffer`."""
    if 0 in shape:
        return empty(dtype, tuple(shape), framework)
    library, element = _library(dtype, framework)
    return library.frombuffer(buffer, dtype=element).reshape(shape)

"""Where a local torch tensor's elements are."""

from functools import partial

import torch
from torch.autograd.graph import increment_version
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from .._arrays import Copies, Memory
from .._errors import InvalidError

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_DTYPES = {
    it: (str(it).removeprefix("torch."), it.itemsize)
    for it in vars(torch).values()
    if type(it) is torch.dtype
}


def torch_memory(tensor: torch.Tensor, copies: Copies) -> Memory:
    """A job waits while this runs for each tensor, so it asks torch little."""
    if type(tensor) not in _PLAIN:
        tensor = _unwrapped(tensor)
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise InvalidError("it is sparse or nested; store `.to_dense()`, or its parts")
    if tensor.is_quantized:
        raise InvalidError("it is quantized; store `.int_repr()` and its scales")
    # The engine reads the memory of the host and of NVIDIA's GPUs as it lies.
    gpu, is_reachable = None, tensor.is_cpu
    if not is_reachable:
        if tensor.is_meta:
            raise InvalidError("it is on the meta device; give it memory with `to_empty` first")
        if is_reachable := tensor.is_cuda and not torch.version.hip:
            gpu = tensor.get_device()
    storage, offset = tensor.untyped_storage(), tensor.storage_offset()
    (dtype, size), shape, strides = _DTYPES[tensor.dtype], tensor.shape, tensor.stride()
    span = tensor.numel()
    if not tensor.is_contiguous():
        span = 1 + sum((length - 1) * step for length, step in zip(shape, strides, strict=True))
    if span and (offset + span) * size > storage.nbytes():
        raise InvalidError("its memory has been freed, as a sharding or offloading wrapper does")

    if is_reachable and not tensor.is_conj() and not tensor.is_neg():
        address, loaded = tensor.data_ptr(), partial(increment_version, tensor)
        place = (address or (storage._cdata, offset), strides, gpu)
        return Memory(
            address, dtype, shape, strides, size, True, "torch", storage, place, loaded, gpu
        )
    origin = (storage._cdata, offset, strides, tensor.is_conj(), tensor.is_neg())
    if (key := (origin, dtype, shape)) not in copies:
        copy = torch.empty(shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
        memory = torch_memory(copy, copies)._replace(owner=(storage, copy), origin=origin)
        copies[key] = memory._replace(after_load=lambda: tensor.detach().copy_(copy))
    return copies[key]


def _unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that has the elements of a subclass's."""
    kind = type(tensor).__name__
    if torch.nn.parameter.is_lazy(tensor):
        raise InvalidError("it is lazy, and has no shape yet; run the module once first")
    if kind == "AsyncCollectiveTensor":
        return _unwrapped(tensor.wait())
    if is_traceable_wrapper_subclass(tensor):
        inner = [getattr(tensor, it) for it in tensor.__tensor_flatten__()[0]]
        inner = [it for it in inner if isinstance(it, torch.Tensor)]
        is_plain = len(inner) == 1 and (inner[0].shape, inner[0].dtype) == (
            tensor.shape,
            tensor.dtype,
        )
        if is_plain and kind != "DTensor":
            return _unwrapped(inner[0])
    elif type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        return tensor
    raise InvalidError(f"a {kind} cannot be stored here; store the plain tensors that it holds")

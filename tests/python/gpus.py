"""CUDA tensors for a test's ranks: real ones if REAL_GPUS says how many GPUs there are.

Otherwise they are torch's own CUDA tensors over the stand-in's memory. torch cannot compute with
those, so making them, and its idea of the current stream, are replaced here.
"""

import ctypes
import os
from types import SimpleNamespace

import torch
import torch.distributed as dist
from jobs import ROOT, run
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.overrides import TorchFunctionMode

IS_REAL = "REAL_GPUS" in os.environ
COUNT = int(os.environ.get("REAL_GPUS", 8))
BUILT = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "debug"
STAND_IN = os.environ.get("STAND_IN_LIBRARY", str(BUILT / "deps/libstand_in.so"))
_driver, _stream = None, ctypes.c_size_t()


def on_gpus(world, rank_code, *arguments, shared=False):
    """As `jobs.run`. Each rank has a GPU of its own, while there are enough."""

    def rank_main():
        gpu = 0 if shared else dist.get_rank() % COUNT
        if IS_REAL:
            torch.cuda.set_device(gpu)
            with torch.cuda.stream(torch.cuda.Stream()):
                return rank_code(*arguments)
        _start_stand_in(gpu)
        with _Allocations():
            return rank_code(*arguments)

    return run(world, rank_main)


def number(name, value=None):
    """Reads or sets one of the stand-in's numbers."""
    if value is not None:
        _driver.stand_in_set(name.encode(), ctypes.c_int64(value))
    return _driver.stand_in_get(name.encode())


def to_gpu(tensor):
    """The same view of a copy of its storage, which is still on its way in the current stream."""
    raw = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
    copy = torch.empty(raw.shape, dtype=torch.uint8, device="cuda")
    write(copy, raw)
    return copy.view(tensor.dtype).as_strided(
        tensor.shape, tensor.stride(), tensor.storage_offset()
    )


def write(target, source):
    """Queues a copy between dense tensors."""
    if IS_REAL:
        source = source.cuda()
        torch.cuda._sleep(20_000_000)
        target.detach().copy_(source)
    elif source.numel():
        _call("cuMemcpyHtoDAsync_v2", target.data_ptr(), source.data_ptr(), source.nbytes, _stream)


def to_host(tensor):
    assert tensor.is_cuda
    if IS_REAL:
        return tensor.detach().cpu()
    storage = tensor.untyped_storage()
    raw = torch.empty(storage.nbytes(), dtype=torch.uint8)
    if raw.numel():
        _call("cuMemcpyDtoHAsync_v2", raw.data_ptr(), storage.data_ptr(), raw.nbytes, _stream)
    return raw.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def distribute(whole, mesh, placement):
    """A DTensor with its local part on the GPU. The mesh is gloo's, which only names the ranks."""
    local = whole
    if placement.is_shard():
        size = -(-whole.shape[placement.dim] // mesh.size())
        part = slice(dist.get_rank() * size, (dist.get_rank() + 1) * size)
        local = whole[(slice(None),) * placement.dim + (part,)]
    spec = DTensorSpec(mesh, (placement,), TensorMeta(whole.shape, whole.stride(), whole.dtype))
    return DTensor(to_gpu(local.clone()), spec, requires_grad=False)


def _call(function, *arguments):
    words = (ctypes.c_size_t(it) if isinstance(it, int) else it for it in arguments)
    assert getattr(_driver, function)(*words) == 0


def _start_stand_in(gpu):
    global _driver
    _driver, context = ctypes.CDLL(STAND_IN), ctypes.c_size_t()
    os.environ["SHARDKEEP_NCCL_LIBRARY"] = STAND_IN
    _call("cuInit", 0)
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), gpu)
    _call("cuCtxSetCurrent", context)
    _call("cuStreamCreate", ctypes.byref(_stream), 1)
    _Allocations.device = torch.device("cuda", gpu)
    torch.cuda._lazy_init = lambda: None
    torch.cuda.current_stream = lambda device: SimpleNamespace(cuda_stream=_stream.value)


class _Allocations(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords = keywords or {}
        if function is torch.empty and str(keywords.get("device")).startswith("cuda"):
            return self._like(torch.empty(*arguments, dtype=keywords.get("dtype")))
        if function is torch.empty_like and arguments[0].is_cuda:
            like = arguments[0]
            return self._like(torch.empty(like.shape, dtype=keywords.get("dtype", like.dtype)))
        return function(*arguments, **keywords)

    def _like(self, tensor):
        address = ctypes.c_size_t()
        if tensor.numel():
            _call("cuMemAlloc_v2", ctypes.byref(address), tensor.nbytes)
        place = dict(data_ptr=address.value, device=self.device, nbytes=tensor.nbytes)
        form = dict(dtype=tensor.dtype, size=tensor.shape, stride=tensor.stride(), storage_offset=0)
        storage = torch._C._construct_storage_from_data_pointer(*place.values())
        return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(place | form, storage)

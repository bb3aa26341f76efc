"""Connecting ranks over the MPI that mpi4py has loaded.

The core calls that library's C functions itself, so its background threads need no GIL, and the
package links no MPI.
"""

import ctypes
import json
import sys
from collections.abc import Hashable
from functools import partial
from typing import Any

from .. import _native
from .._report import log
from . import tcp
from .waits import ticks, timed_out

_MESSAGE_BYTES = 512
# MPI cannot cancel a collective, so one that timed out keeps its buffers.
_abandoned: list[Any] = []
# A rank that was late joins the copy that the others began, so they go on waiting for that one.
_copies: dict[Hashable, tuple[Any, Any]] = {}


def connect(mpi: Any, comm: Any, key: Hashable, timeout: float) -> _native.Communicator:
    """Collective."""
    if mpi.Query_thread() != mpi.THREAD_MULTIPLE:
        if comm.Get_rank() == 0:
            log.warning(
                "MPI was not started with MPI_THREAD_MULTIPLE, which background saves need, "
                "so the ranks fall back to TCP connections of their own"
            )
        return tcp.connect(partial(_exchange, comm), comm.Get_rank(), comm.Get_size(), timeout)
    if key not in _copies:
        _copies[key] = comm.Idup()
    _wait(_copies[key][1], timeout)
    own = _copies.pop(key)[0]
    own.Set_errhandler(mpi.ERRORS_RETURN)
    # The core uses it until MPI ends, and mpi4py warns of one that is dropped without being freed.
    _abandoned.append(own)
    handles = [_handle(mpi, it) for it in (own, mpi.COMM_SELF, mpi.BYTE)]
    find = partial(_address, [ctypes.CDLL(None), ctypes.CDLL(mpi.__file__)])
    return _native.over_mpi(find, *handles, mpi.ANY_SOURCE, _source_offset(mpi))


def abort_at_exit(status: int) -> None:
    """Ends the whole job at exit. Finalizing MPI would wait for ever for a rank that is lost."""
    if "mpi4py.MPI" in sys.modules:
        from mpi4py.run import set_abort_status

        set_abort_status(status)


def _address(libraries: list[ctypes.CDLL], name: str) -> int | None:
    """In the dynamic linker's order, so that a profiler's wrappers see these calls too."""
    found = (getattr(it, name) for it in libraries if hasattr(it, name))
    return ctypes.cast(next(found, 0), ctypes.c_void_p).value


def _bytes_of(mpi: Any, item: Any) -> bytes:
    """What a C program would have in its variable."""
    return ctypes.string_at(mpi._addressof(item), mpi._sizeof(item))


def _handle(mpi: Any, item: Any) -> int:
    return int.from_bytes(_bytes_of(mpi, item), sys.byteorder, signed=True)


def _source_offset(mpi: Any) -> int:
    status, marker = mpi.Status(), 0x12345678
    status.Set_source(marker)
    return _bytes_of(mpi, status).index(marker.to_bytes(4, sys.byteorder))


def _wait(request: Any, timeout: float) -> None:
    if not any(request.Test() for _ in ticks(timeout)):
        raise timed_out("some rank", timeout)


def _exchange(comm: Any, message: Any, answers: tcp.Answers, timeout: float) -> Any:
    mine = json.dumps(message).encode().ljust(_MESSAGE_BYTES)
    everyone = bytearray(_MESSAGE_BYTES * comm.Get_size())
    _abandoned.append(transfer := (comm.Iallgather(mine, everyone), mine, everyone))
    _wait(transfer[0], timeout)
    _abandoned.pop()
    starts = range(0, len(everyone), _MESSAGE_BYTES)
    messages = [json.loads(everyone[at : at + _MESSAGE_BYTES]) for at in starts]
    return answers(messages)[comm.Get_rank()]

"""Which processes make a call together."""

import os
import sys
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from .. import _native
from .._errors import InvalidError
from .meeting import Exchange, label_of, through_mpi, through_store

_ALONE = 'pass group="solo" to call from this process alone'


class Group(NamedTuple):
    # Groups of one kind with the same members share a connection.
    kind: Hashable
    # Each member's rank in the whole job.
    members: Sequence[int]
    rank: int
    meeting: Callable[[], Exchange] | None = None
    # Whether the process group that it was found in is still the job's.
    is_current: Callable[[], bool] = lambda: True


_SOLO = Group("solo", [0], 0)


def group_of(group: Any) -> Group:
    """What the argument `group` stands for. It talks to no other rank."""
    dist, mpi = initialised_torch(), sys.modules.get("mpi4py.MPI")
    if group is None:
        return of_torch(range(dist.get_world_size())) if dist else _launched()
    if isinstance(group, str) and group == "solo":
        return of_torch([dist.get_rank()]) if dist else _SOLO
    if dist and isinstance(group, dist.ProcessGroup):
        return of_torch(dist.get_process_group_ranks(group))
    if dist and isinstance(group, dist.DeviceMesh):
        return of_torch(group.mesh.flatten().tolist())
    if mpi and isinstance(group, mpi.Intracomm) and group != mpi.COMM_NULL:
        return _of_mpi(mpi, group)
    raise InvalidError(
        f"`group` cannot be {group!r}; pass a process group, a device mesh or an mpi4py "
        'communicator that this process is in, or "solo"'
    )


def initialised_torch() -> Any:
    dist = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() else None


def of_torch(members: Sequence[int], purpose: str = "") -> Group:
    """Calls for another `purpose` may overlap this one's, so they get a connection of their own."""
    dist = initialised_torch()
    if dist.get_rank() not in members:
        raise InvalidError(f"rank {dist.get_rank()} is not in the group")
    rank, world = members.index(dist.get_rank()), weakref.ref(dist.group.WORLD)

    def meeting() -> Exchange:
        store = dist.distributed_c10d._get_default_store()
        label = label_of(members, purpose)
        return through_store(store, label, rank, len(members))

    return Group(("torch", purpose), members, rank, meeting, lambda: world() is dist.group.WORLD)


def _of_mpi(mpi: Any, comm: Any) -> Group:
    group, world = comm.Get_group(), mpi.COMM_WORLD.Get_group()
    members = mpi.Group.Translate_ranks(group, range(comm.Get_size()), world)
    group.Free()
    world.Free()
    return Group("mpi", members, comm.Get_rank(), lambda: through_mpi(comm))


def _launched() -> Group:
    size = os.environ.get("WORLD_SIZE", "")
    is_torch_job = "RANK" in os.environ and size.isdigit() and int(size) > 1
    launched = _native.launched_size() or 1
    if is_torch_job and launched == 1:
        raise InvalidError(
            f"this is one of {size} ranks, but torch.distributed is not initialised; "
            f"call `init_process_group` first, or {_ALONE}"
        )
    if launched == 1:
        return _SOLO
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise InvalidError(
            f"this is one of {launched} ranks, but they cannot reach each other; "
            f"initialise torch.distributed, install mpi4py, or {_ALONE}"
        ) from error
    if not MPI.Is_initialized() or MPI.Is_finalized():
        raise InvalidError(f"MPI is not running; initialise it, or {_ALONE}")
    if MPI.COMM_WORLD.Get_size() == 1:
        raise InvalidError(
            f"the launcher started {launched} ranks, but mpi4py sees only this one; "
            "use the launcher of the MPI that mpi4py has loaded"
        )
    return _of_mpi(MPI, MPI.COMM_WORLD)

"""shardkeep as the storage of `torch.distributed.checkpoint`.

    dcp.save(state, storage_writer=shardkeep.dcp.StorageWriter(path))
    dcp.load(state, storage_reader=shardkeep.dcp.StorageReader(path))

DCP's planner says what the state is, and the core moves it. So the checkpoint is an ordinary one
of ours, and values never pass through pickle.
"""

from .._exports import publish
from .._torch.version import require

require()

# ruff: noqa: E402
from ._storage import StorageReader, StorageWriter

__all__ = ["StorageReader", "StorageWriter"]

publish(__name__)
del publish, require

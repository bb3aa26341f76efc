"""shardkeep as the storage of `torch.distributed.checkpoint`.

    dcp.save(state, storage_writer=shardkeep.dcp.StorageWriter(path))
    dcp.load(state, storage_reader=shardkeep.dcp.StorageReader(path))

DCP's planner says what the state is, and the engine moves it. So the checkpoint is an ordinary one
of ours, and values never pass through pickle.
"""

import dataclasses
import os
from collections.abc import Iterable
from typing import Any, Unpack

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._traverse import set_element
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.futures import Future

from . import _native
from ._calls import AnyPath, SaveSettings, Settings
from ._errors import InvalidError
from ._groups import group_of, initialised_torch, of_torch
from ._leaves import part_of
from ._loader import Filling, Loaded, Loader
from ._offers import Offer
from ._paths import Path, name
from ._ranks import Ranks, connected
from ._report import logged, report_of
from ._saver import Saver
from ._walk import Spot
from ._wrappers import Sharded

__all__ = ["StorageReader", "StorageWriter"]


class _Storage:
    def __init__(self, path: AnyPath | None, settings: Any) -> None:
        self.path, self._settings = path, settings
        self._uses_collectives = True
        _native.Options(**settings)

    def reset(self, checkpoint_id: AnyPath | None = None) -> None:
        self.path = checkpoint_id or self.path

    @property
    def checkpoint_id(self) -> AnyPath | None:
        return self.path

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: AnyPath) -> bool:
        return "://" not in os.fspath(checkpoint_id).removeprefix("s3://")

    # DCP does not say which ranks make the call, so they sign their plans.
    def prepare_local_plan(self, plan: Any) -> Any:
        dist = initialised_torch()
        return dataclasses.replace(plan, storage_data=dist and dist.get_rank())

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        members = [plan.storage_data for plan in plans]
        return [dataclasses.replace(plan, storage_data=members) for plan in plans]

    def _ranks(self, plan: Any, purpose: str) -> Ranks:
        dist, timeout = initialised_torch(), self._settings.get("timeout")
        if not dist:
            return connected(group_of(None), timeout)
        members = plan.storage_data if self._uses_collectives else range(dist.get_world_size())
        return connected(of_torch(members, purpose), timeout)

    def _folder(self) -> AnyPath:
        if self.path is None:
            raise InvalidError("give the storage a path, or pass `checkpoint_id`")
        return self.path


class StorageWriter(_Storage, dcp.StorageWriter):
    """For `dcp.save` and `dcp.async_save`. It takes the settings of `shardkeep.save`."""

    def __init__(self, path: AnyPath | None = None, **settings: Unpack[SaveSettings]) -> None:
        super().__init__(path, settings)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self._uses_collectives = kwargs.get("use_collectives", True)

    def write_data(self, plan: Any, planner: Any) -> Future[Any]:
        # `async_save` calls this on a thread of its own, beside whatever the job does.
        ranks = self._ranks(plan, "dcp.save")
        saver = _Saver(plan, planner, ranks)
        fields = ranks.native.save(saver, self._folder(), _native.Options(**self._settings))
        logged("saved", report_of(fields, saver.notes), ranks.rank)
        return _finished([])

    def finish(self, metadata: Any, results: Any) -> None:
        """The checkpoint was committed in `write_data`."""


class StorageReader(_Storage, dcp.StorageReader):
    """For `dcp.load`. Unlike DCP's own, it converts dtypes only with `cast`."""

    def __init__(
        self, path: AnyPath | None = None, *, cast: bool = False, **settings: Unpack[Settings]
    ) -> None:
        super().__init__(path, {**settings, "cast": cast})

    def read_metadata(self) -> Any:
        entries, paths = {}, {}
        for offer in map(Offer._make, _native.describe(self._folder(), 0, 1)):
            # To DCP, a tuple is one value, even if it holds tensors.
            tuples = [at for at, key in enumerate(offer.path) if isinstance(key, tuple) and key[1]]
            path = offer.path[: min(tuples, default=len(offer.path))]
            paths[name(path)] = tuple(it[0] if isinstance(it, tuple) else str(it) for it in path)
            entries[name(path)] = dcp.BytesStorageMetadata()
            if offer.dtype and not tuples:
                size, origin = torch.Size(offer.shape), torch.Size([0] * len(offer.shape))
                properties = TensorProperties(dtype=getattr(torch, offer.dtype))
                chunks = [dcp.ChunkStorageMetadata(origin, size)]
                entries[name(path)] = dcp.TensorStorageMetadata(properties, size, chunks)
        return dcp.Metadata(entries, planner_data=paths)

    def set_up_storage_reader(
        self, metadata: Any, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        self._metadata = metadata

    def read_data(self, plan: Any, planner: Any) -> Future[Any]:
        ranks = self._ranks(plan, "")
        loader = _Loader(plan, planner, self._metadata, ranks)
        fields = ranks.native.load(loader, self._folder(), _native.Options(**self._settings))
        logged("loaded", report_of(fields, loader.notes), ranks.rank)
        return _finished(None)


def _finished(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future


def _overrides(planner: Any, default: type, methods: Iterable[str]) -> bool:
    if not isinstance(planner, default):
        raise InvalidError(f"the planner must derive from {default.__name__}")
    return any(getattr(type(planner), it) is not getattr(default, it) for it in methods)


def _path(planner: Any, key: str) -> Path:
    """The keys that the planner joined, unless it has renamed the result since."""
    keys = getattr(planner, "mappings", {}).get(key, (key,))
    path = tuple((it, False) if isinstance(it, int) else it for it in keys)
    return path if name(path) == key else (key,)


class _Saver(Saver):
    def __init__(self, plan: Any, planner: Any, ranks: Ranks) -> None:
        super().__init__({}, ranks)
        self._plan, self._planner = plan, planner

    def walk(self) -> None:
        planner, items = self._planner, self._planner.state_dict.items()
        steps = ("resolve_data", "lookup_object", "transform_object", "create_local_plan")
        if _overrides(planner, dcp.DefaultSavePlanner, steps):
            items = [(it.index.fqn, self._resolved(it)) for it in self._plan.items]
        # Otherwise every rank gives all that it has, so that replicas are compared.
        for key, item in items:
            self.visit(item, Spot(_path(planner, key), is_inner=True))

    def _resolved(self, item: Any) -> Any:
        if item.tensor_data is None:
            return self._planner.lookup_object(item.index)
        data = item.tensor_data
        return Sharded(self._planner.resolve_data(item), data.size, data.chunk.offsets)


class _Loader(Loader):
    def __init__(self, plan: Any, planner: Any, metadata: Any, ranks: Ranks) -> None:
        super().__init__({}, ranks)
        self._plan, self._planner, self._metadata = plan, planner, metadata

    def walk(self, filling: Filling) -> Loaded:
        planner, values, tensors = self._planner, {}, []
        steps = ("resolve_tensor", "lookup_tensor", "transform_tensor", "commit_tensor")
        is_custom, seen = _overrides(planner, dcp.DefaultLoadPlanner, steps), set()
        for item in self._plan.items:
            key, saved = item.dest_index.fqn, item.storage_index.fqn
            entry, spot = self._metadata.state_dict_metadata[saved], Spot((saved,), is_inner=True)
            if isinstance(entry, dcp.BytesStorageMetadata):
                values[key] = filling.visit(planner.state_dict[key], spot)
            elif is_custom:
                tensors.append((item, tensor := planner.resolve_tensor(item)))
                part = part_of(Sharded(tensor, entry.size, item.storage_offsets))
                filling.add_tensor(tensor, spot, is_buffer=True, part=part)
            elif key not in seen:
                seen.add(key)
                # DCP takes plain tensors for replicas, so one rank's may stand for all.
                filling.add_tensor(planner.state_dict[key], spot, is_buffer=True)
        filling.finish_objects()
        # The planner has checked for missing names, and DCP allows unexpected ones.
        filling.ignored += [offer.path for offer in filling.offers.all]

        def commit() -> None:
            for item, tensor in tensors:
                planner.commit_tensor(item, tensor)
            for key, loaded in values.items():
                if planner.flatten_state_dict:
                    set_element(planner.original_state_dict, planner.mappings[key], loaded())
                else:
                    planner.state_dict[key] = loaded()

        return commit

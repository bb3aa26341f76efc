"""Modules, under the names that they would have without their wrappers."""

import functools
import inspect
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from .._filling import Filling, Turn
from .._leaves import Part, about
from .._names import Named
from .._saver import Saver
from .._walk import Spot, Walk
from ._fsdp1 import Flattened, flattened
from ._wrappers import FSDP1_CHILD, unwrapped_name, wrapped_child


class _Entry(NamedTuple):
    name: str
    # In the module's own `state_dict()`.
    key: str
    value: Any
    part: Part | None = None


class _Entries:
    """A module's state. Listing it makes no collective call, and copies nothing."""

    def __init__(self, root: Module) -> None:
        # A wrapper would bypass the model's own `state_dict` and `load_state_dict`.
        while (child := wrapped_child(root)) and child != FSDP1_CHILD:
            root = root._modules[child]
        self.root, self.modules = root, list(root.modules())
        children = [wrapped_child(it) for it in self.modules]
        self.is_fsdp1, self.metadata = FSDP1_CHILD in children, None
        # Under FSDP1, the module of each extra state.
        self.owners: dict[str, Module] = {}
        if self.is_fsdp1:
            wrappers = [it for it in self.modules if wrapped_child(it) == FSDP1_CHILD]
            self.all = list(self._walk(root, "", flattened(wrappers)))
        else:
            state = root.state_dict(**_accepted(root.state_dict, keep_vars=True))
            self.metadata, is_wrapped = getattr(state, "_metadata", None), any(children)
            self.all = [
                _Entry(unwrapped_name(root, key) if is_wrapped else key, key, value)
                for key, value in state.items()
            ]
        # Not earlier: FSDP2 puts its sharded parameters back when it is asked for its state.
        self.parameters = {id(it) for module in self.modules for it in module._parameters.values()}
        self.buffers = {
            id(it): module for module in self.modules for it in module._buffers.values()
        }

    def _walk(self, module: Module, prefix: str, flat: Flattened) -> Iterator[_Entry]:
        """As `state_dict` would, which under FSDP1 gathers every parameter."""
        members = flat.get(id(module), [])
        for name, tensor, part in members:
            yield _Entry(prefix + name, prefix + name, tensor, part)
        skipped = {"_flat_param", *module._non_persistent_buffers_set, *(it[0] for it in members)}
        for name, tensor in (module._parameters | module._buffers).items():
            if tensor is not None and name not in skipped:
                yield _Entry(prefix + name, prefix + name, tensor)
        if type(module).get_extra_state is not Module.get_extra_state:
            self.owners[name := prefix + "_extra_state"] = module
            yield _Entry(name, name, module.get_extra_state())
        for name, inner in module._modules.items():
            if inner is not None:
                is_wrapped = name == wrapped_child(module)
                yield from self._walk(inner, prefix if is_wrapped else f"{prefix}{name}.", flat)

    def is_optional(self, entry: _Entry) -> bool:
        """Whether it is our dropout's count of calls, which torch's dropout did not save."""
        return entry.name.endswith("_extra_state") and entry.name in self._counts

    @functools.cached_property
    def _counts(self) -> set[str]:
        modules = self.root.named_modules(remove_duplicate=False)
        ours = (name for name, it in modules if hasattr(type(it), "_shardkeep_counts"))
        return {unwrapped_name(self.root, f"{name}._extra_state".lstrip(".")) for name in ours}

    def add(self, walk: Walk, entry: _Entry, spot: Spot) -> None:
        is_buffer = id(entry.value) in self.buffers
        walk.add_tensor(entry.value, spot.at(entry.name), is_buffer=is_buffer, part=entry.part)


def _accepted(method: Any, **keywords: Any) -> dict[str, Any]:
    """An override may take fewer arguments than torch's method."""
    taken = inspect.signature(method).parameters
    takes_all = any(it.kind is it.VAR_KEYWORD for it in taken.values())
    return {key: it for key, it in keywords.items() if takes_all or key in taken}


def _listed(walk: Walk, module: Module, spot: Spot) -> _Entries:
    with about(spot.path):
        entries = _Entries(module)
    for entry in entries.all:
        walk.names.add(Named(entry.value, spot.path, entry.name, entry.part))
    return entries


def save_module(saver: Saver, module: Module, spot: Spot) -> None:
    entries = _listed(saver, module, spot)
    for entry in entries.all:
        if isinstance(entry.value, torch.Tensor):
            entries.add(saver, entry, spot)
        else:
            saver.visit(entry.value, spot.at(entry.name).inner())


def load_module(filling: Filling, module: Module, spot: Spot) -> None:
    entries, others = _listed(filling, module, spot), {}
    # A lone module with `only="model"` can mean nothing but the one that was saved there.
    if not spot.path and len(filling.request.only) == 1:
        (prefix,) = filling.request.only
        is_there = any(filling.offers.at((prefix, it.name)) for it in entries.all)
        spot = spot.at(prefix) if is_there else spot

    def is_filled_in_place(entry: _Entry) -> bool:
        if (owner := entries.buffers.get(id(entry.value))) is None:
            return entry.part is not None or id(entry.value) in entries.parameters
        # A module that loads its buffers itself may resize them, as quantization observers do.
        offer = filling.offers.at(spot.at(entry.name).path)
        is_resized = offer is not None and offer.shape != tuple(entry.value.shape)
        return entries.is_fsdp1 or not (is_resized and _has_custom_loading(owner))

    for entry in entries.all:
        if entries.is_optional(entry) and not filling.offers.at(spot.at(entry.name).path):
            continue
        if not is_filled_in_place(entry):
            others[entry.key] = filling.visit(entry.value, spot.at(entry.name).inner())
        elif filling.is_chosen(spot.at(entry.name).path):
            entries.add(filling, entry, spot)

    def commit() -> None:
        if entries.is_fsdp1:
            for key, loaded in others.items():
                entries.owners[key].set_extra_state(loaded())
            return
        state: Any = OrderedDict((it.key, it.value) for it in entries.all)
        state.update((key, loaded()) for key, loaded in others.items())
        state._metadata = entries.metadata
        # The names have been checked, and a `state_dict` may leave out what is frozen.
        load = entries.root.load_state_dict
        load(state, **_accepted(load, strict=False))

    # `load_state_dict` is slow on large models, and has nothing left to do unless it is customised.
    if (others or any(map(_has_custom_loading, entries.modules))) and filling.offers.under(
        spot.path
    ):
        filling.commits.append((Turn.MODULE, spot.path, commit))


def _has_custom_loading(module: Module) -> bool:
    hooks = (module._load_state_dict_pre_hooks | module._load_state_dict_post_hooks).values()
    steps = [type(module).load_state_dict, type(module)._load_from_state_dict]
    steps += [getattr(hook, "hook", hook) for hook in hooks]
    homes = (getattr(it, "__module__", None) or "" for it in steps)
    return not all(it.startswith(("torch.nn.", "torch.distributed.")) for it in homes)

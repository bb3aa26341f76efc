"""Giving an optimizer's groups the hyperparameters that their parameters were saved with."""

from collections.abc import Mapping
from typing import Any

import torch

from .._errors import MismatchError
from .._filling import NOTHING, Filling, Loaded
from .._paths import Key
from .._walk import Spot
from ._optimizers import Contents, Parameter, hyperparameters, offers_for

# They choose kernels for this job's devices, so the optimizer keeps its own.
_KERNEL_CHOICES = {"foreach", "fused", "capturable", "differentiable"}
_FROM_SCHEDULERS = {"initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr"}
# They tell torch's own optimizers apart, even where one has all of another's hyperparameters.
_TELLING = {"amsgrad", "momentum_decay"}

Settings = dict[str, Any]


class Hyperparameters:
    def __init__(
        self, filling: Filling, contents: Contents, parameters: list[Parameter], spot: Spot
    ) -> None:
        self._filling, self._contents, self._parameters = filling, contents, parameters
        offered = filling.offers.under(spot.path)
        self._listed: Loaded | None = None
        self._own: dict[int, list[tuple[Key, Loaded]]] = {}
        # torch's own form is a list of groups, each of which names its parameters.
        if offered and all(not rest or isinstance(rest[0], tuple) for rest, _ in offered):
            self._listed = filling.grow(offered)
            return
        for parameter in parameters:
            found = [(it.key, offers_for(filling, spot, it)) for it in parameter.aliases]
            self._own[parameter.position] = [(key, filling.grow(it)) for key, it in found if it]
            if self._own[parameter.position] or not filling.is_chosen(spot.path):
                continue
            if offered and isinstance(found[0][0], int) and filling.request.strict:
                raise MismatchError(
                    f"its parameter {found[0][0]} is not in the state, so it has no name to load "
                    "by; add the model, and build the optimizer after `to_empty` and sharding"
                )
            # A target that nothing fills, so that the engine lists it as missing.
            filling.value(spot.at(found[0][0]).path)

    def check(self) -> None:
        self._by_group(self._saved(), are_tensors_loaded=False)

    def commit(self) -> set[int]:
        """Returns the positions of the parameters that were saved."""
        saved, contents = self._saved(), self._contents
        filled: set[int] = set()
        for number, settings in self._by_group(saved, are_tensors_loaded=True).items():
            group = contents.groups[number]
            for key in settings.keys() - _KERNEL_CHOICES:
                old, new = group.get(key), settings[key]
                if isinstance(old, torch.Tensor):
                    # A compiled or captured step refers to the tensor that it was made with, but
                    # groups that share one may have been saved with different rates.
                    new = torch.as_tensor(new, dtype=old.dtype, device=old.device).clone()
                    new = new if id(old) in filled and not torch.equal(old, new) else old.copy_(new)
                    filled.add(id(old))
                group[key] = new
                if contents.is_direct:
                    contents.keeper.param_groups[number][key] = new
        return {position for position, found in saved.items() if found}

    def _saved(self) -> dict[int, list[tuple[Key, Settings]]]:
        """For each parameter, the hyperparameters that were saved under each of its names."""
        if self._listed is None:
            loaded = {at: [(key, it()) for key, it in own] for at, own in self._own.items()}
            return {at: [it for it in own if it[1] is not NOTHING] for at, own in loaded.items()}
        groups = [] if (listed := self._listed()) is NOTHING else listed
        by_key = {key: hyperparameters(group) for group in groups for key in group["params"]}
        found = {}
        for parameter in self._parameters:
            keys = [it.key for it in parameter.aliases] + [parameter.position]
            found[parameter.position] = [(key, by_key[key]) for key in keys if key in by_key]
            if not found[parameter.position] and self._filling.request.strict:
                raise MismatchError(f"no saved parameter group has {keys[0]}")
        return found

    def _by_group(
        self, saved: dict[int, list[tuple[Key, Settings]]], *, are_tensors_loaded: bool
    ) -> dict[int, Settings]:
        firsts: dict[int, tuple[Key, Settings]] = {}
        for parameter in self._parameters:
            for key, settings in saved[parameter.position]:
                first, expected = firsts.setdefault(parameter.group, (key, settings))
                if differing := _differing(expected, settings, are_tensors_loaded):
                    raise MismatchError(
                        f"{first} and {key} are in one parameter group, but were saved with "
                        f"different {differing}; group the parameters as they were"
                    )
        for number, (_, settings) in firsts.items():
            self._check_kind(set(settings), set(self._contents.groups[number]))
        return {number: settings for number, (_, settings) in firsts.items()}

    def _check_kind(self, saved: set[str], group: set[str]) -> None:
        """Keys on one side alone may come from a scheduler, or from a later release of torch."""
        keeper = self._contents.keeper
        lacking = set(keeper.defaults) - saved - _KERNEL_CHOICES
        unknown = saved - group - _FROM_SCHEDULERS - _KERNEL_CHOICES
        if lacking and unknown or (lacking | unknown) & _TELLING:
            raise MismatchError(
                f"it was saved from another kind of optimizer than {type(keeper).__name__}; "
                f"only one of the two has {', '.join(sorted(lacking | unknown))}"
            )


def _differing(first: Mapping[str, Any], second: Mapping[str, Any], with_tensors: bool) -> str:
    def is_equal(a: Any, b: Any) -> bool:
        if torch.is_tensor(a) or torch.is_tensor(b):
            return not with_tensors or torch.equal(torch.as_tensor(a), torch.as_tensor(b))
        if isinstance(a, tuple | list) and isinstance(b, tuple | list):
            return len(a) == len(b) and all(map(is_equal, a, b))
        return bool(a == b)

    keys = (first.keys() | second.keys()) - _KERNEL_CHOICES
    return ", ".join(sorted(it for it in keys if not is_equal(first.get(it), second.get(it))))

"""Filling an optimizer, which may never have stepped, with the state that was saved."""

from contextlib import nullcontext
from typing import Any

import torch
from torch.optim import Optimizer

from .._filling import NOTHING, Filling, Loaded, Turn
from .._leaves import about
from .._names import Alias
from .._offers import Offer
from .._paths import Key, key_name
from .._walk import Spot
from ._hyperparameters import Hyperparameters
from ._layouts import is_dtensor
from ._optimizers import SHARED_STATE, Contents, Parameter, offers_for

# These always have their parameter's shape, so any other is a mismatch.
_MOMENTS = {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "square_avg", "variance"}


def load_optimizer(filling: Filling, optimizer: Optimizer, spot: Spot) -> None:
    with about(spot.path):
        contents = Contents(optimizer)
    if not contents.is_usual:
        return filling.stateful(optimizer, spot)
    with about(spot.path):
        loading = _Loading(filling, contents, spot.inner())
    if filling.offers.under(spot.path):
        filling.checks.append((spot.path, loading.hyperparameters.check))
        filling.commits.append((Turn.OPTIMIZER, spot.path, loading.commit))


class _Loading:
    def __init__(self, filling: Filling, contents: Contents, spot: Spot) -> None:
        self._filling, self._contents, self._spot = filling, contents, spot
        self._parameters = contents.parameters(filling, spot)
        by_position = [it._replace(aliases=[Alias(it.position)]) for it in self._parameters]
        is_flat = any(alias.part for it in self._parameters for alias in it.aliases)
        if not is_flat and not self._is_offered(self._parameters) and self._is_offered(by_position):
            self._parameters = by_position
        self._state = {it.position: self._new_state(it) for it in self._parameters if it.is_here}

        groups = spot.at("param_groups")
        self.hyperparameters = Hyperparameters(filling, contents, self._parameters, groups)

        self._extras = {key: filling.visit(it, spot.at(key)) for key, it in contents.extras.items()}
        self._shared = filling.grow(filling.offers.under(spot.at(SHARED_STATE).path))
        known = {"state", "param_groups", SHARED_STATE, *map(str, self._extras)}
        for rest, _ in () if contents.is_direct else filling.offers.under(spot.path):
            if rest and key_name(rest[0]).partition(".")[0] not in known:
                known.add(key_name(rest[0]))
                self._extras[rest[0]] = filling.grow(filling.offers.under(spot.at(rest[0]).path))

    def _is_offered(self, parameters: list[Parameter]) -> bool:
        spots = [self._spot.at("state"), self._spot.at("param_groups")]
        aliases = (alias for it in parameters for alias in it.aliases)
        return any(offers_for(self._filling, spot, alias) for alias in aliases for spot in spots)

    def _new_state(self, parameter: Parameter) -> dict[Key, Loaded]:
        state: dict[Key, Loaded] = {}
        aliases = [it for it in parameter.aliases if not it.is_elsewhere()]
        for alias in aliases:
            entries: dict[Key, list[tuple[Any, Offer]]] = {}
            saved = self._filling.offers.at(alias.path) if alias.path else None
            for rest, offer in offers_for(self._filling, self._spot.at("state"), alias):
                # If each rank had a parameter of its own, another's state is not for this one.
                is_shared = offer.copy != "absent" and (saved is None or saved.copy == "shared")
                if rest and (offer.is_own or is_shared):
                    entries.setdefault(rest[0], []).append((rest[1:], offer))
                elif not rest:
                    self._filling.ignored.append(offer.path)
            for key, offers in entries.items():
                (rest, offer), is_new = offers[0], key not in state
                if rest or offer.dtype is None or offer.copy == "foreign":
                    state[key] = self._filling.grow(offers)
                elif is_new:
                    state[key] = self._new_tensor(parameter, aliases, alias, key, offer)
        return state

    def _new_tensor(
        self, parameter: Parameter, aliases: list[Alias], alias: Alias, key: Key, offer: Offer
    ) -> Loaded:
        """One tensor, which each of the parameter's names fills, or fills a part of."""
        like, dtype = parameter.tensor, getattr(torch, str(offer.dtype))
        shape = alias.part.shape if alias.part else tuple(like.shape)
        is_moment = key in _MOMENTS or offer.shape == shape and key != "step"
        saved = self._filling.offers.at(alias.path) if alias.path else None
        if is_moment and self._filling.request.cast and saved and saved.dtype == offer.dtype:
            dtype = like.dtype
        tensor = self._contents.state.get(parameter.position, {}).get(key)
        form = (tuple(like.shape) if is_moment else offer.shape, dtype)
        if not isinstance(tensor, torch.Tensor) or (tuple(tensor.shape), tensor.dtype) != form:
            if is_moment:
                allocate = torch.zeros_like if alias.part else torch.empty_like
                tensor = allocate(like.detach(), dtype=dtype)
            else:
                tensor = self._other_tensor(parameter, offer.shape, dtype)
        for each in aliases:
            place = self._spot.at("state", each.key, key)
            self._filling.add_tensor(tensor, place, part=each.part if is_moment else None)
        return lambda: tensor

    def _other_tensor(
        self, parameter: Parameter, shape: tuple[int, ...], dtype: torch.dtype
    ) -> Any:
        """A step count, or a factor such as Adafactor's, where the optimizer would have put it."""
        like, group = parameter.tensor, self._contents.groups[parameter.group]
        is_on_host = not shape and not (group.get("fused") or group.get("capturable"))
        tensor = torch.empty(shape, dtype=dtype, device="cpu" if is_on_host else like.device)
        if shape and is_dtensor(like):
            from torch.distributed.tensor import DTensor

            return DTensor.from_local(tensor, like.device_mesh, run_check=False)
        return tensor

    def commit(self) -> None:
        contents, saved = self._contents, self.hyperparameters.commit()
        state: dict[Any, Any] = dict(contents.state)
        for parameter in self._parameters:
            loaded = {key: it() for key, it in self._state.get(parameter.position, {}).items()}
            loaded = {key: it for key, it in loaded.items() if it is not NOTHING}
            place = self._spot.at("state", parameter.aliases[0].key)
            # A saved parameter without state had never been stepped, and so it is again.
            if parameter.position in saved and self._filling.is_chosen(place.path):
                state.pop(parameter.position, None)
            if loaded:
                state[parameter.position] = {**state.get(parameter.position, {}), **loaded}
        extras = {key: new for key, it in self._extras.items() if (new := it()) is not NOTHING}
        if (shared := self._shared()) is not NOTHING:
            state |= shared
        elif not self._filling.is_chosen(self._spot.path):
            state |= contents.shared
        if contents.is_direct:
            self._assign(state)
        else:
            self._hand_over(state, extras)

    def _assign(self, state: dict[Any, Any]) -> None:
        keeper, tensors = self._contents.keeper, self._contents.tensors
        keeper.state.clear()
        keeper.state.update(
            {tensors[key] if type(key) is int else key: it for key, it in state.items()}
        )
        # Optimizers bring older forms of their state up to date here.
        keeper.__setstate__({"state": keeper.state, "param_groups": keeper.param_groups})

    def _hand_over(self, state: dict[Any, Any], extras: dict[Any, Any]) -> None:
        optimizer = self._contents.optimizer
        with getattr(torch.optim, "preserve_state_dtype_on_load", nullcontext)():
            optimizer.load_state_dict(
                {"state": state, "param_groups": self._contents.groups, **extras}
            )
        # Older releases of torch cast the state to its parameter's dtype.
        for position, tensor in enumerate(self._contents.tensors):
            for key, it in state.get(position, {}).items():
                now = optimizer.state.get(tensor, {}).get(key)
                if torch.is_tensor(it) and torch.is_tensor(now) and now.dtype != it.dtype:
                    optimizer.state[tensor][key] = it

"""Learning-rate schedulers. Their lists go by a group's position, which a load may have changed."""

from collections.abc import Mapping
from typing import Any

import torch

from .._errors import MismatchError
from .._handlers.objects import Stateful
from .._state.filling import Filling, Loaded
from .._state.spot import Spot
from .hyperparameters import Regrouping, is_equal

# The lists of torch's schedulers that have an item for each group.
_BY_GROUP = {
    *("base_lrs", "max_lrs", "min_lrs", "_last_lr"),
    *("base_momentums", "max_momentums", "lr_lambdas"),
}
# Where a scheduler of torch's keeps those that it combines.
_PARTS = "_schedulers"


class Scheduler(Stateful):
    """Any object with `state_dict` whose `optimizer` is one of torch's."""

    def takes(self, item: Any) -> bool:
        optimizer = getattr(item, "__dict__", {}).get("optimizer")
        return isinstance(optimizer, torch.optim.Optimizer) and super().takes(item)

    def adjusted(
        self, filling: Filling, item: Any, pattern: Any, loaded: Loaded, spot: Spot
    ) -> Loaded:
        is_per_rank = any(it.copy != "shared" for _, it in filling.offers.under(spot.path))

        def state(are_tensors_loaded: bool = True) -> Any:
            count = len(item.optimizer.param_groups)
            regrouping = filling.optimizers.get(id(item.optimizer))
            groups = regrouping() if regrouping else Regrouping([set()] * count)
            if is_per_rank and not groups.is_own:
                raise MismatchError(
                    "each rank saved a schedule of its own, and the parameters have changed ranks"
                )
            return _Reordering(groups, are_tensors_loaded).of(item, pattern, loaded())

        filling.checks.append((spot.path, lambda: state(are_tensors_loaded=False)))
        return state


class _Reordering:
    def __init__(self, groups: Regrouping, are_tensors_loaded: bool) -> None:
        self._groups, self._are_tensors_loaded = groups, are_tensors_loaded

    def of(self, scheduler: Any, pattern: Any, saved: Any) -> Any:
        """The saved state, with its lists in the order of the optimizer's groups."""
        groups, count = self._groups, len(self._groups.sources)
        if groups.is_unchanged() or not all(isinstance(it, Mapping) for it in (pattern, saved)):
            return saved
        lists = {key: it for key, it in saved.items() if isinstance(it, list)}
        known = _BY_GROUP & lists.keys() if _is_torchs(scheduler) else set()
        if groups.saved_count is None and (
            not known or any(len(lists[it]) == count for it in known)
        ):
            return saved
        state = dict(saved)
        for key, items in lists.items():
            own = pattern.get(key)
            if key == _PARTS and isinstance(own, list) and len(own) == len(items):
                parts = zip(getattr(scheduler, _PARTS), own, items, strict=True)
                state[key] = [self.of(*it) for it in parts]
            elif key in known:
                state[key] = [self._item(key, items, number) for number in range(count)]
            elif self._may_go_by_group(scheduler, items, own):
                raise MismatchError(
                    f"its `{key}` may have an item for each parameter group, but the groups are "
                    "not those that were saved; group the parameters as they were"
                )
        return state

    def _item(self, key: str, items: list[Any], group: int) -> Any:
        # A group that comes from no known one takes what all had in common.
        sources = self._groups.sources[group] or range(len(items))
        found = [items[it] for it in sorted(sources) if it < len(items)]
        if (
            not found
            or len(found) < len(sources)
            or not all(self._equal(found[0], it) for it in found)
        ):
            raise MismatchError(
                f"it was saved for {len(items)} parameter groups, whose `{key}` do not tell the "
                f"schedule of group {group}; group the parameters as they were"
            )
        return found[0]

    def _may_go_by_group(self, scheduler: Any, items: list[Any], own: Any) -> bool:
        """Whether a list of another library's scheduler would differ if it were reordered."""
        if type(scheduler).__module__.startswith("torch.optim.") or not isinstance(own, list):
            return False
        if (len(items), len(own)) != (self._groups.saved_count, len(self._groups.sources)):
            return False
        is_uniform = len(items) == len(own) and all(self._equal(items[0], it) for it in items)
        return not is_uniform and not self._equal(items, own)

    def _equal(self, first: Any, second: Any) -> bool:
        return is_equal(first, second, self._are_tensors_loaded)


def _is_torchs(scheduler: Any) -> bool:
    return isinstance(scheduler, torch.optim.lr_scheduler.LRScheduler)

"""Dropout whose mask follows from seed, step, layer, sample and coordinates."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from .._errors import InvalidError
from ._batches import Rows, current, unsigned, warn
from ._masks import Address, dropped
from ._recomputation import repeatable


@dataclass
class Frame:
    """A module of a converted model, while it runs."""

    caller: object
    seed: int
    layer: str
    batch_dim: int
    rows: Rows | None


class _Running(threading.local):
    def __init__(self) -> None:
        self.frames: list[Frame] = []


running = _Running()


def eagerly(function: Callable[..., Any], *arguments: Any) -> Any:
    """Addresses are Python's affair, which `torch.compile` must not trace."""
    is_traced = torch.compiler.is_compiling()
    return (torch.compiler.disable(function) if is_traced else function)(*arguments)


def address_of(rows: Rows, seed: int, layer: str, shape: Any, dim: int) -> Address:
    if len(shape) > dim and shape[dim] == rows.length:
        return Address(seed, layer, rows.batch.step, *rows.take((seed, layer)), dim)
    warn(
        f"the batch has {rows.length} samples, and the input of {layer or 'a layer'} "
        f"has another length in dimension {dim}"
    )
    first = rows._replace(length=1).take((seed, layer)) if rows.length else ([0], [0])
    return Address(seed, layer, rows.batch.step, *first, None)


def in_frame(x: torch.Tensor, shape: Any, p: float, inplace: bool, dim: int | None = None) -> Any:
    """Dropout for the converted module that is running."""
    # A repeated call may be in no module at all, and then has only its ticket.
    frame = running.frames[-1] if running.frames else None

    def fresh() -> Address:
        assert frame is not None
        if frame.rows is None:
            raise InvalidError(
                f"dropout in {frame.layer or 'the model'} cannot tell which sample a row is; take "
                "batches from `shardkeep.torch.DataLoader`, or name them with `samples`"
            )
        rows_dim = dim if dim is not None else frame.batch_dim if len(shape) > 2 else 0
        return address_of(frame.rows, frame.seed, frame.layer, shape, rows_dim)

    if p == 0 or x.numel() == 0:
        return x
    return dropped(x, shape, p, repeatable(frame and frame.caller, shape, fresh), inplace)


class Dropout(torch.nn.Dropout):
    """Dropout with the same mask on every device, world size and release of torch.

    Inside a loop over a `DataLoader`, or a `samples` block, those give the step and each row's
    sample. Otherwise a row's index is its sample, and the step is the number of earlier such calls,
    which is in the `state_dict`. Modules that work that way need a `seed` or `layer` of their own.
    """

    # A load accepts a checkpoint without the count.
    _shardkeep_counts = True

    def __init__(
        self,
        p: float = 0.5,
        inplace: bool = False,
        *,
        seed: int = 0,
        layer: str = "",
        batch_dim: int = 0,
    ) -> None:
        if not 0 <= p <= 1:
            raise InvalidError(f"a dropout probability must be from 0 to 1, not {p}")
        super().__init__(p, inplace)
        self.seed, self.layer = unsigned(seed, "`seed`"), layer
        self.batch_dim, self._calls = unsigned(batch_dim, "`batch_dim`"), 0
        self._caller = object()

    def forward(self, input: torch.Tensor) -> Any:
        if not self.training or self.p == 0 or input.numel() == 0:
            return input
        return eagerly(self._drop, input)

    def _drop(self, x: torch.Tensor) -> torch.Tensor:
        address = repeatable(self._caller, x.shape, lambda: self._address(x.shape))
        return dropped(x, x.shape, self.p, address, self.inplace)

    def _address(self, shape: Any) -> Address:
        frame = running.frames[-1] if running.frames else None
        layer = self.layer or (frame.layer if frame else "")
        if rows := frame.rows if frame else current():
            return address_of(rows, self.seed, layer, shape, self.batch_dim)
        if frame:
            warn(f"{layer or 'the model'} was called outside a loop over a `DataLoader`")
        dim = self.batch_dim if len(shape) > self.batch_dim else None
        count = 1 if dim is None else shape[dim]
        self._calls += 1
        return Address(self.seed, layer, self._calls - 1, list(range(count)), [0] * count, dim)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, seed={self.seed}"

    def get_extra_state(self) -> torch.Tensor:
        return torch.tensor(self._calls, device="cpu")

    def set_extra_state(self, state: torch.Tensor) -> None:
        self._calls = int(state)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        # Weights that were trained with torch's dropout have no count.
        state.setdefault(f"{prefix}_extra_state", self.get_extra_state())
        super()._load_from_state_dict(state, prefix, *rest)

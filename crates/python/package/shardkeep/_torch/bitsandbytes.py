"""bitsandbytes' 4-bit layers, which save their weights' scales and do not load them back."""

from typing import Any

from bitsandbytes.functional import QuantState
from bitsandbytes.nn import Params4bit
from torch.nn import Module

from .._errors import MismatchError
from .module_entries import RESTORERS


def _restorer(module: Module, entry: str) -> Any:
    is_scale = entry.startswith("weight.") and isinstance(getattr(module, "weight", 0), Params4bit)
    return _restore if is_scale else None


def _restore(module: Any, entries: dict[str, Any]) -> None:
    weight = module.weight
    state = QuantState.from_dict(dict(entries), weight.device)
    if state.shape != weight.quant_state.shape:
        shapes = f"saved as {list(state.shape)}, but {list(weight.quant_state.shape)} in the state"
        raise MismatchError(f"a 4-bit weight was {shapes}")
    weight.quant_state = module.quant_state = state
    weight.blocksize, weight.compress_statistics = state.blocksize, state.nested


RESTORERS.append(_restorer)

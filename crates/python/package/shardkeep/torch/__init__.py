"""A data loader and dropout whose randomness depends on neither the ranks nor the device."""

from .._exports import publish
from .._torch.version import require

require()

# ruff: noqa: E402
from ._batches import UnknownSampleWarning, samples
from ._conversion import convert_dropout
from ._data import DataLoader, MicroBatch
from ._dropout import Dropout

__all__ = [
    "DataLoader",
    "Dropout",
    "MicroBatch",
    "UnknownSampleWarning",
    "convert_dropout",
    "samples",
]

publish(__name__)
del publish, require

"""Waiting for other ranks under a deadline, before there is a connection."""

import time
from collections.abc import Iterator

from .._errors import CommunicationError


def ticks(timeout: float) -> Iterator[None]:
    """Short waits end promptly, and long ones cost little."""
    started = time.monotonic()
    while (waited := time.monotonic() - started) < timeout:
        yield
        time.sleep(min(waited / 16 + 1e-4, 0.2))


def timed_out(who: str, timeout: float) -> CommunicationError:
    return CommunicationError(
        f"{who} was silent for {timeout:g}s: it is dead or stuck, or did not make this call"
    )

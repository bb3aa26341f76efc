"""What calls return, and its way into `logging`."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

log = logging.getLogger("shardkeep")


@dataclass(frozen=True, kw_only=True)
class Report:
    """What a call did. Times are this rank's, in seconds."""

    # A `str` if it is in a bucket.
    path: Path | str | None
    step: int | None
    # The tensors that were saved or matched. Replicas and ties count once.
    raw_bytes: int
    stored_bytes: int
    # For a load, the raw size of the chunks that were read, over all ranks.
    decoded_bytes: int
    duration: float
    # How long the caller waited.
    stall: float
    # The names are for people, and may change.
    phases: list[tuple[str, float]]
    slowest_rank: int
    # With `strict=False`: names in the state that were not filled, and saved ones not used.
    missing: list[str]
    unexpected: list[str]
    # What a user should know, such as replicas that differed or generators that were reseeded.
    notes: list[str]

    def __str__(self) -> str:
        return "\n  note: ".join([_figures(self), *self.notes])


@dataclass(frozen=True, kw_only=True)
class Saved:
    """One checkpoint of a run. What its manifest would tell is `None` if that cannot be read."""

    path: Path | str
    step: int
    # When it was committed, in seconds since 1970.
    time: float | None
    metric: float | None
    world_size: int | None
    stored_bytes: int | None
    is_newest: bool
    is_best: bool
    # What is known to be wrong with it, without reading its data.
    problem: str | None


def report_of(fields: dict[str, Any], notes: Sequence[str]) -> Report:
    return Report(**{**fields, "notes": [*fields["notes"], *notes]})


def logged(verb: str, report: Report, rank: int) -> Report:
    log.debug("rank %d: %s", rank, ", ".join(f"{it} {time:.3f} s" for it, time in report.phases))
    if rank == 0:
        log.info("%s %s", verb, _figures(report))
        for note in report.notes:
            log.warning("%s", note)
    return report


def _figures(report: Report) -> str:
    units = [("GB", 1e9), ("MB", 1e6)]
    unit, scale = next((it for it in units if report.raw_bytes >= it[1]), ("kB", 1e3))
    line = f"{report.raw_bytes / scale:.2f} {unit} in {report.duration:.3f} s"
    if report.stall < report.duration:
        line += f", of which the caller waited {report.stall:.3f} s"
    return f"{report.path}: {line}" if report.path else line

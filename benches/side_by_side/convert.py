"""Turning a DCP folder into one file."""

import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from . import limits
from .harness import OURS, Bench, Samples, Setup, command, on_ranks
from .states import Shards, gpt2


def conversions(setup: Setup) -> Samples:
    source, folder, peak = setup.disk / "source", setup.disk / "target", setup.disk / "peak"
    program, setup = shutil.which("shardkeep"), setup._replace(device="cpu")
    on_ranks(setup, lambda _: dcp.save(Shards(gpt2(setup), "cpu").state, checkpoint_id=source))

    def by_torch(target: Path) -> None:
        dcp_to_torch_save(source, target)
        limits.sync(target, folder)

    def job(bench: Bench) -> None:
        export = partial(command, "time", "-f%M", "-o", peak, program, "export", source)
        contenders: dict[str, tuple[str, Callable[[Path], None]]] = {
            OURS: ("whole.safetensors", export),
            "torch's converter": ("whole.pt", by_torch),
        }
        for label, prepare in (("cold", limits.evict), ("warm", limits.cache)):
            for name, (file, work) in bench.turns(contenders):
                target = bench.empty(folder) / file
                prepare(source)
                bench.time(f"convert DCP, {label}", name, partial(work, target))
                command(program, "diff", source, target)
                if name == OURS:
                    bench.record("convert DCP: MiB of memory", name, int(peak.read_text()) / 1024)

    return on_ranks(setup, job, 1)

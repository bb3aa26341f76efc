"""Moving a state between ranks, and to another number of them."""

import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import shardkeep as sk

from . import limits
from .harness import OURS, Bench, Samples, Setup, command, on_ranks
from .states import Shards, check_bits, gpt2


def gathers(setup: Setup) -> Samples:
    def job(bench: Bench) -> None:
        shards = Shards(gpt2(setup), setup.device)

        def full_tensors() -> Any:
            wholes = ((name, it.full_tensor()) for name, it in shards.state.items())
            return {name: whole for name, whole in wholes if bench.rank == 0}

        how: Any = {"device": "cuda", "nccl": True} if setup.device == "cuda" else {}
        contenders: dict[str, Callable[[], Any]] = {
            OURS: partial(sk.gather, shards.state, **how),
            "full_tensor": full_tensors,
        }
        for name, gather in bench.turns(contenders):
            gathered = bench.time("gather", name, gather)
            for key, whole in gpt2(setup) if bench.rank == 0 else ():
                check_bits(key, gathered[key], whole)
            del gathered

    return on_ranks(setup, job) if setup.ranks > 1 else {}


def reshards(setup: Setup) -> Samples:
    source, folder = setup.disk / "source", setup.disk / "target"
    on_ranks(setup, lambda _: sk.save(Shards(gpt2(setup), setup.device).state, source))

    def copy(target: Path) -> None:
        command("cp", "-r", "--reflink=never", source, target)
        limits.sync(*limits.files(target), target, folder)

    def job(bench: Bench) -> None:
        program = shutil.which("shardkeep")
        reshard = partial(command, program, "reshard", "--world-size", setup.ranks + 1, source)
        contenders: dict[str, Callable[[Path], None]] = {OURS: reshard, "cp": copy}
        for label, prepare in (("cold", limits.evict), ("warm", limits.cache)):
            for name, work in bench.turns(contenders):
                target = bench.empty(folder) / "checkpoint"
                prepare(source)
                bench.time(f"reshard, {label}", name, partial(work, target))
                command(program, "diff", source, target)

    return on_ranks(setup._replace(device="cpu"), job, 1)

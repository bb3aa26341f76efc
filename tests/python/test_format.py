"""Stored checkpoints with what only Python writes, such as tags and ties, and the rarer fields."""

import argparse
import datetime
import enum
import io
import json
import math
import os
import random
import shutil
from collections import deque
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
import torch.distributed as dist
from jobs import BIN, ROOT, assert_same, execute, run
from test_values import VALUES
from torch import nn

import shardkeep as sk

FIXTURES = ROOT / "tests/fixtures"
VERSIONS = [1]
MORE = FIXTURES / "version-1-more"


def sample(rank, is_filled):
    model = nn.Sequential(
        nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False), nn.BatchNorm1d(1)
    )
    model[1].weight = model[0].weight
    optimizer = torch.optim.SGD(model.parameters(), lr=0.25 if is_filled else 9, momentum=0.5)
    values = {key: it if is_filled else None for key, it in VALUES.items() if key != "large"}
    rng = np.random.default_rng(rank if is_filled else 9)
    if is_filled:
        model[0].weight.data = torch.arange(4.0).reshape(2, 2)
        model[2].running_mean += rank
        optimizer.state[model[0].weight]["momentum_buffer"] = torch.eye(2)
    values["only on rank 1"] = [torch.ones(1)] * rank * is_filled
    same = np.random.default_rng(5 if is_filled else rank)
    return {"model": model, "optim": optimizer, "values": values, "rng": rng, "same": same}


def contents(state):
    by_object = [state[it].state_dict() for it in ("model", "optim")]
    return by_object, state["values"], state["rng"].bit_generator.state


def test_every_version_still_loads():
    def load(path):
        sk.load(state := sample(dist.get_rank(), False), path)
        assert_same(contents(state), contents(sample(dist.get_rank(), True)))

    def load_elsewhere(path):
        sk.load(state := sample(dist.get_rank(), False), path, only="same")
        assert state["same"].random() == np.random.default_rng(5).random()

    newest = FIXTURES / f"python-{VERSIONS[-1]}"
    if os.environ.get("SHARDKEEP_WRITE_FIXTURE") and not newest.exists():
        run(2, lambda: sk.save(sample(dist.get_rank(), True), newest))
    for version in VERSIONS:
        run(2, load, FIXTURES / f"python-{version}")
        run(3, load_elsewhere, FIXTURES / f"python-{version}")


class Mode(enum.Enum):
    SLOW = "slow"
    FAST = "fast"


class Versioned(nn.Linear):
    _version = 7

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        self.loaded_version = metadata["version"]
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def with_attributes(rank, is_filled):
    model = nn.Sequential(Versioned(2, 2))
    groups = [{"params": [], "lr": 0.5 if is_filled else 9}, {"params": model.parameters()}]
    optimizer = torch.optim.SGD(groups, lr=0.25, momentum=0.5)
    if not is_filled:
        model[0]._version = 8
        rest = dict.fromkeys(["columns", "keys", "recent", "settings", "quantized"])
        return {"model": model, "optim": optimizer, **rest}
    nn.init.ones_(model[0].weight), nn.init.zeros_(model[0].bias)
    optimizer.state[model[0].weight]["momentum_buffer"] = torch.arange(4.0).reshape(2, 2).T
    day, file = datetime.date(2001, 2, 3), io.BytesIO(b"ab")
    return {
        **{"model": model, "optim": optimizer, "columns": torch.arange(6).reshape(2, 3).T},
        "keys": {(1, 2.5): torch.ones(1)},
        "recent": deque([torch.ones(1)], maxlen=3 + rank),
        "settings": argparse.Namespace(mode=Mode.FAST, day=day, file=file),
        "quantized": torch.quantize_per_tensor(torch.arange(3.0), 0.5, 1, torch.quint8),
    }


def test_stored_attributes_still_restore_classes_versions_and_strides():
    def load():
        sk.load(state := with_attributes(dist.get_rank(), False), path)
        saved = with_attributes(dist.get_rank(), True)
        assert state["model"][0].loaded_version == 7
        assert_same(state["optim"].state_dict(), saved["optim"].state_dict())
        (moment,) = state["optim"].state[state["model"][0].weight].values()
        assert (moment.stride(), state["columns"].stride()) == ((1, 2), (1, 3))
        assert_same(state["keys"], saved["keys"])
        assert (state["recent"], state["recent"].maxlen) == (saved["recent"], 3 + dist.get_rank())
        assert state["quantized"].equal(saved["quantized"])
        assert vars(state["settings"]).pop("file").read() == b"ab"
        assert state["settings"] == argparse.Namespace(mode=Mode.FAST, day=saved["settings"].day)

    path = FIXTURES / "python-1-attributes"
    if os.environ.get("SHARDKEEP_WRITE_FIXTURE") and not path.exists():
        run(2, lambda: sk.save(with_attributes(dist.get_rank(), True), path))
    run(2, load)


def numbered(*shape):
    return np.arange(1, math.prod(shape) + 1, dtype="f4").reshape(shape)


def combined_layouts():
    """Whole tensors, each with a layout on 4 ranks."""
    on = sk.Layout.on({"dp": 2, "tp": 2}, ranks=[3, 1, 0, 2])
    rows, columns = np.indices((300, 1100), "i4")
    return {
        "padded": (numbered(3, 5), on.pad(1, 8).split("tp", 1).split_flat("dp", 1, 14)),
        "nested": (numbered(13), on.split_strided("tp", 0, 2).split_sections("dp", 0, [6, 7])),
        "flat": (numbered(3, 6, 3), on.split_strided("dp", 1, 2).split_flat("tp", 2, 39)),
        "scalar": (numbered(), on.split_flat("tp", 1, 2)),
        "empty": (numbered(0, 2), on.split("tp", 0)),
        "tiled": (rows // 50 * 11 + columns // 100, on.split("tp", 1)),
    }


def sharded(rank, fill):
    def part(whole, layout):
        local = np.full(layout.local_shape(whole.shape, rank), fill, whole.dtype)
        return sk.Sharded(local, whole.shape, layout=layout)

    strided = sk.Layout.on({"dp": 2, "tp": 2}).split_strided("tp", 0, 2)
    state = {name: part(*it) for name, it in combined_layouts().items()}
    return state, {"diverged": part(numbered(8), strided), "diverged value": fill // 2}


def wholes():
    return {name: whole for name, (whole, _) in combined_layouts().items()}


def write_more():
    def save_sharded():
        state, diverged = sharded(dist.get_rank(), dist.get_rank())
        sk.scatter(wholes(), state)
        sk.save(state | diverged, MORE / "sharded", compression="zstd")

    def save_run():
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(1)
        # Enough for several direct writes, which have padding between them.
        state = {"zeros": np.zeros(9 << 17)}
        with sk.Checkpointer(MORE / "run", state, best_mode="max", compression="zstd") as ckpt:
            ckpt.save(7, metric=0.5)

    run(4, save_sharded)
    run(1, save_run)
    safetensors.numpy.save_file({"x": numbered(2)}, "x.safetensors", {"note": "é"})
    execute(BIN / "shardkeep", "import", "x.safetensors", MORE / "imported")
    layout = ["--mesh", "dp=3,tp=2", "--compression", "zstd"]
    execute(BIN / "shardkeep", "reshard", MORE / "sharded", MORE / "resharded", *layout)
    in_parts = ["reshard", MORE / "sharded", MORE / "parts", "--world-size", "1", *layout[2:]]
    execute(ROOT / "scripts/mpirun", "-n", "3", ROOT / "target/debug/cli", *in_parts)


@pytest.fixture
def more():
    """The fixture with the fields that the others lack. It is a copy, since a resume may write."""
    if os.environ.get("SHARDKEEP_WRITE_FIXTURE") and not MORE.exists():
        write_more()
    return shutil.copytree(MORE, Path("more"))


@pytest.mark.parametrize("name", ["sharded", "resharded", "parts"])
def test_combined_layouts_and_diverged_replicas_still_load(more, name):
    def load():
        _, state = sharded(dist.get_rank(), 9)
        sk.load(state, more / name, only=list(state))
        return state["diverged"].local.tolist(), state["diverged value"]

    assert_same(sk.read(more / name, only=list(wholes())), wholes())
    assert run(4, load) == [([rank] * 4, rank // 2) for rank in range(4)]
    execute(BIN / "shardkeep", "verify", more / name)


def test_a_stored_run_still_resumes(more):
    def resume():
        with sk.Checkpointer(more / "run", state := {"zeros": np.ones(9 << 17)}) as ckpt:
            assert ckpt.resume() == 7 and not state["zeros"].any()
        return random.random(), np.random.rand(), torch.rand(1).item()

    from_torch = torch.rand(1, generator=torch.Generator().manual_seed(1)).item()
    draws = random.Random(1).random(), np.random.RandomState(1).rand(), from_torch
    assert run(1, resume) == [draws]
    assert [(it.step, it.metric) for it in sk.ls(more / "run")] == [(7, 0.5)]
    execute(BIN / "shardkeep", "verify", more / "run")


def test_stored_metadata_is_still_shown(more):
    shown = json.loads(execute(BIN / "shardkeep", "inspect", more / "imported", "--json").stdout)
    assert shown["metadata"] == {"note": "é"}
    assert_same(sk.read(more / "imported"), {"x": numbered(2)})

"""Real multi-process jobs. Importing torch is slow, so ranks are forked from this process."""

import multiprocessing
import pickle
import subprocess
import sys
import tempfile
import textwrap
import traceback
from pathlib import Path

import numpy as np
import torch
import torch._dynamo
import torch.distributed as dist
import torch.distributed.checkpoint.state_dict
import torch.distributed.optim
import torch.distributed.tensor.parallel

ROOT = Path(__file__).parent.parent.parent
BIN = Path(sys.executable).parent
DEADLINE = 180


def run(world, rank_code, *arguments, may_die=(), join=None):
    """Runs `rank_code` on each rank of a gloo job, and returns what each returned."""

    def join_by_file(rank, folder):
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=world)

    def rank_main(rank, folder):
        try:
            (join or join_by_file)(rank, folder)
            outcome = True, rank_code(*arguments)
        except BaseException:
            outcome = False, traceback.format_exc()
        Path(folder, str(rank)).write_bytes(pickle.dumps(outcome))

    with tempfile.TemporaryDirectory() as folder:
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=rank_main, args=(rank, folder)) for rank in range(world)]
        for process in ranks:
            process.start()
        try:
            for process in ranks:
                process.join(DEADLINE)
                assert not process.is_alive(), "a rank hangs"
        finally:
            for process in ranks:
                process.kill()
        files = [Path(folder, str(rank)) for rank in range(world) if rank not in may_die]
        outcomes = [pickle.loads(file.read_bytes()) for file in files]
    assert all(is_ok for is_ok, _ in outcomes), "\n".join(it for ok, it in outcomes if not ok)
    return [result for _, result in outcomes]


def execute(*command, status=0, timeout=600, **options):
    words = list(map(str, command))
    finished = subprocess.run(words, capture_output=True, text=True, timeout=timeout, **options)
    assert finished.returncode == status, finished.stdout + finished.stderr
    return finished


def script(code):
    Path("job.py").write_text(textwrap.dedent(code))
    return "job.py"


def mpirun(world, code, *arguments, **options):
    launcher = [ROOT / "scripts/mpirun", "-n", world]
    return execute(*launcher, sys.executable, script(code), *arguments, **options)


def torchrun_command(world):
    return [BIN / "torchrun", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={world}"]


def torchrun(world, *arguments, **options):
    return execute(*torchrun_command(world), *arguments, **options)


def assert_same(actual, expected, place="state"):
    """Equal types, structure and bits."""
    if isinstance(expected, torch.Tensor):
        assert isinstance(actual, torch.Tensor), place
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), place
        assert _bits(actual) == _bits(expected), place
        return
    assert type(actual) is type(expected), place
    if isinstance(expected, np.ndarray | np.generic | float):
        actual, expected = np.asarray(actual), np.asarray(expected)
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), place
        assert actual.tobytes() == expected.tobytes(), place
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys(), place
        for key in expected:
            assert_same(actual[key], expected[key], f"{place}.{key}")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), place
        for at, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, f"{place}.{at}")
    else:
        assert actual == expected, place


def _bits(tensor):
    dense = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
    return dense.reshape(-1).view(torch.uint8).tolist()

"""Starting ranks, and timing contenders on them in turns."""

import multiprocessing
import multiprocessing.connection
import os
import pickle
import random
import shutil
import subprocess
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")
# Each job's contenders, with a number from each round.
Samples = dict[str, dict[str, list[float]]]
OURS = "shardkeep"


class Setup(NamedTuple):
    state: Path
    disk: Path
    tmpfs: Path
    rounds: int
    ranks: int
    device: str
    without: Sequence[str]


class Bench:
    """One rank's side of a job."""

    def __init__(self, setup: Setup) -> None:
        self.setup, self.rank = setup, dist.get_rank()
        self.samples: Samples = {}
        self._is_warm = True

    def turns(self, contenders: Mapping[str, T]) -> Iterator[tuple[str, T]]:
        """Each contender in each round, after one round that does not count. Orders vary."""
        chosen = [
            it for it in contenders.items() if not it[0].startswith(tuple(self.setup.without))
        ]
        for number in range(self.setup.rounds + 1):
            self._is_warm = number > 0
            yield from random.Random(number).sample(chosen, len(chosen))

    @property
    def is_warming(self) -> bool:
        return not self._is_warm

    def meet(self) -> None:
        if self.setup.device == "cuda":
            torch.cuda.synchronize()
        dist.all_reduce(torch.zeros(1, device="cpu"))

    def record(self, job: str, contender: str, value: float) -> None:
        """Keeps the highest of the ranks' values."""
        highest = torch.tensor(value, dtype=torch.float64, device="cpu")
        dist.all_reduce(highest, dist.ReduceOp.MAX)
        if self._is_warm:
            self.samples.setdefault(job, {}).setdefault(contender, []).append(highest.item())

    def time(self, job: str, contender: str, work: Callable[[], T]) -> T:
        """From when all ranks start until the last ends."""
        self.meet()
        seconds, result = self.stopwatch(work)
        self.record(job, contender, seconds)
        return result

    def stopwatch(self, work: Callable[[], T]) -> tuple[float, T]:
        started = time.perf_counter()
        result = work()
        if self.setup.device == "cuda":
            torch.cuda.current_stream().synchronize()
        return time.perf_counter() - started, result

    def once(self, work: Callable[[], object]) -> None:
        """Rank 0 does something that is not timed."""
        self.meet()
        if self.rank == 0:
            work()
        self.meet()

    def empty(self, folder: Path) -> Path:
        """An empty folder, on a store that has nothing left to write."""
        self.once(lambda: empty(folder))
        return folder


def command(*words: object) -> None:
    subprocess.run(list(map(str, words)), check=True, stdout=subprocess.DEVNULL)


def empty(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    os.sync()


def on_ranks(setup: Setup, work: Callable[[Bench], object], ranks: int | None = None) -> Samples:
    """Runs `work` in a new job. Its ranks are forked, since importing torch takes seconds."""
    size = ranks or setup.ranks

    def rank_main(rank: int, folder: str) -> None:
        os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1", LOCAL_RANK=str(rank))
        warnings.simplefilter("ignore")
        torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // size))
        backend = "gloo"
        if setup.device == "cuda":
            torch.cuda.set_device(rank % torch.cuda.device_count())
            backend = "cpu:gloo,cuda:nccl" if size <= torch.cuda.device_count() else backend
        dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=size)
        work(bench := Bench(setup))
        bench.once(lambda: Path(folder, "samples").write_bytes(pickle.dumps(bench.samples)))

    with tempfile.TemporaryDirectory() as folder:
        fork = multiprocessing.get_context("fork")
        running = [fork.Process(target=rank_main, args=(rank, folder)) for rank in range(size)]
        for process in running:
            process.start()
        try:
            while running:
                ended = multiprocessing.connection.wait([it.sentinel for it in running])
                for process in [it for it in running if it.sentinel in ended]:
                    process.join()
                    if process.exitcode:
                        raise ChildProcessError(f"a rank ended with status {process.exitcode}")
                    running.remove(process)
        finally:
            for process in running:
                process.kill()
        samples: Samples = pickle.loads(Path(folder, "samples").read_bytes())
    return samples

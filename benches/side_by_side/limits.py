"""What the machine can do with no format, checksums or coordination."""

import mmap
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np


def aligned(size: int) -> memoryview:
    """Whole pages of noise, which no layer below can skip or compress."""
    pages = mmap.mmap(-1, -(-size // 4096) * 4096, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    np.random.default_rng(0).random(out=np.frombuffer(pages))
    return memoryview(pages)


class Method(NamedTuple):
    is_direct: bool
    threads: int
    request: int

    def write(self, path: Path, source: memoryview) -> None:
        file = self._open(path, os.O_WRONLY | os.O_CREAT)
        if self.is_direct:
            os.posix_fallocate(file, 0, len(source))
        self._each(len(source), lambda at: os.pwrite(file, source[at : at + self.request], at))
        os.fsync(file)
        os.close(file)

    def read(self, path: Path, target: memoryview) -> None:
        """Into memory of the file's size, as a load must."""
        file = self._open(path, os.O_RDONLY)
        self._each(len(target), lambda at: os.preadv(file, [target[at : at + self.request]], at))
        os.close(file)

    def _open(self, path: Path, flags: int) -> int:
        with suppress(OSError):
            return os.open(path, flags | os.O_DIRECT * self.is_direct)
        return os.open(path, flags)

    def _each(self, size: int, request: Callable[[int], int]) -> None:
        offsets = iter(range(0, size, self.request))
        with ThreadPoolExecutor(self.threads) as pool:
            moved = pool.map(lambda _: sum(map(request, offsets)), range(self.threads))
            if sum(moved) != size:
                raise OSError("a raw transfer was cut short")


# The limit is the faster one.
METHODS = {"raw, direct": Method(True, 4, 4 << 20), "raw, buffered": Method(False, 1, 1 << 20)}


def files(folder: Path) -> list[Path]:
    return [it for it in folder.rglob("*") if it.is_file()]


def evict(folder: Path) -> None:
    for path in files(folder):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def cache(folder: Path) -> None:
    buffer = bytearray(1 << 20)
    for path in files(folder):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def sync(*paths: Path) -> None:
    for path in paths:
        file = os.open(path, os.O_RDONLY)
        os.fsync(file)
        os.close(file)

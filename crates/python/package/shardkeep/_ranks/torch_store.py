"""Introducing ranks through torch's key-value store, which every backend has.

The store outlives restarts, so it may have the keys of an earlier meeting. A counter says which
meeting is the next. Rank 0 begins by calling that one off, since it cannot tell old keys from new,
and the ranks that were early come again. Each rank makes a few requests, however long it waits.
"""

import datetime
import hashlib
import json
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from .._errors import CommunicationError
from .tcp import Answers
from .waits import ticks, timed_out

# A wait holds the store's client, which the job shares, and goes on after Ctrl-C for this long.
_LONGEST_WAIT = 60.0
# After the deadline, the time for finding out who is missing.
_GRACE = 2.0


def label_of(members: Sequence[int], purpose: str) -> str:
    return hashlib.sha256(repr((list(members), purpose)).encode()).hexdigest()[:16]


class StoreMeeting:
    """One rank's side of one meeting."""

    def __init__(self, store: Any, label: str, rank: int, size: int) -> None:
        self._store, self._rank, self._size = store, rank, size
        self._counter = f"shardkeep/{label}"
        self._number, self._round = 0, 0
        self._is_given_up = False

    def exchange(self, message: Any, answers: Answers, timeout: float) -> Any:
        def work() -> Any:
            try:
                if self._rank == 0:
                    return self._lead(message, answers, timeout)
                return self._follow(message, timeout)
            except RuntimeError as error:
                raise CommunicationError(f"torch.distributed's store failed: {error}") from error

        try:
            answer = _on_another_thread(work, timeout)
        except BaseException:
            self._is_given_up = True
            raise
        self._round += 1
        return answer

    def _key(self, kind: str, rank: int = 0) -> str:
        return f"{self._counter}/{self._number}/{self._round}/{kind}/{rank}"

    def _answer_all(self, answers: list[Any]) -> None:
        keys = [self._key("answer", rank) for rank in range(1, self._size)]
        self._store.multi_set(keys, [json.dumps(it) for it in answers[1:]])

    def _lead(self, message: Any, answers: Answers, timeout: float) -> Any:
        if self._round == 0:
            self._number = self._store.add(self._counter, 1) - 1
            self._answer_all([None] * self._size)
            self._number += 1
        keys, awaited = [self._key("message", rank) for rank in range(1, self._size)], 0
        came = 0
        for _ in ticks(timeout):
            while came < len(keys) and self._store.check([keys[came]]):
                came += 1
            if came == len(keys) or self._is_given_up:
                break
            if awaited != came + 1:
                self._store.set(self._key("awaited"), str(awaited := came + 1))
        if self._round == 0:
            self._store.add(self._counter, 1)
        if came < len(keys):
            error = timed_out(f"rank {came + 1}", timeout)
            said = "rank 0 was interrupted" if self._is_given_up else str(error)
            self._answer_all([{"error": said}] * self._size)
            raise error
        each = answers([message, *map(json.loads, self._store.multi_get(keys))])
        self._answer_all([{"answer": it} for it in each])
        return each[0]

    def _follow(self, message: Any, timeout: float) -> Any:
        deadline = time.monotonic() + timeout
        if self._round == 0:
            self._number = self._store.add(self._counter, 0)
        while True:
            self._store.set(self._key("message", self._rank), json.dumps(message))
            if not self._wait(key := self._key("answer", self._rank), deadline):
                is_known = self._store.check([key := self._key("awaited")])
                raise timed_out(f"rank {int(self._store.get(key)) if is_known else 0}", timeout)
            if (reply := json.loads(self._store.get(key))) is None:
                self._number += 1
            elif "error" in reply:
                raise CommunicationError(reply["error"])
            else:
                return reply["answer"]

    def _wait(self, key: str, deadline: float) -> bool:
        while (left := deadline - time.monotonic()) > 0 and not self._is_given_up:
            with suppress(RuntimeError):
                self._store.wait([key], datetime.timedelta(seconds=min(left, _LONGEST_WAIT) + 0.01))
                return True
            # A timeout and a broken store raise alike, but only the latter raises again.
            if self._store.check([key]):
                return True
        return False


def _on_another_thread(work: Callable[[], Any], timeout: float) -> Any:
    """The store's calls have no deadline when its host has vanished, and ignore Ctrl-C."""
    result: Future[Any] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    thread = threading.Thread(target=run, name="shardkeep-meeting", daemon=True)
    thread.start()
    thread.join(min(timeout + _GRACE, threading.TIMEOUT_MAX))
    if not result.done():
        raise CommunicationError(
            f"torch.distributed's store was silent for {timeout:g}s: its host, "
            "which is usually that of rank 0, is dead or cut off"
        )
    return result.result()

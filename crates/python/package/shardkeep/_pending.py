"""A save in the background."""

import threading
from collections.abc import Sequence

from . import _native
from ._report import Report


class PendingSave:
    """A save in the background. It finishes whether or not this handle is kept.

    A failure that `wait` has not raised is raised by the next save or load. If there is none, it
    is printed when the process exits, and the exit status becomes 1.
    """

    def __init__(self, native: _native.Pending, notes: Sequence[str], rank: int) -> None:
        # The core keeps the notes and logs them. The released signature must stay as it is.
        del notes, rank
        self._native = native
        # This thread logs the save's outcome. Python waits for it at exit, even in a
        # `multiprocessing` child, which runs no exit handlers.
        self._watcher = threading.Thread(
            target=native.wait_quietly, name="shardkeep-watch", daemon=False
        )
        try:
            self._watcher.start()
        except RuntimeError:
            native.wait_quietly()

    def wait(self) -> Report:
        """Waits until the checkpoint is durable, or raises why it is not. Not collective."""
        try:
            return Report(**self._native.wait())
        finally:
            # A forked child has no such thread, and an interrupted wait must not go on.
            if self._native.done() and self._watcher.is_alive():
                self._watcher.join()

    def done(self) -> bool:
        """Whether `wait` would return at once."""
        return self._native.done()

"""The `shardkeep` command."""

import sys

from ._native import Communicator, run_command
from ._ranks.connection import connected
from ._ranks.groups import of_launcher
from ._ranks.mpi import abort_at_exit


def main() -> int:
    used: list[Communicator] = []

    def connect(timeout: float) -> Communicator:
        advice = "install mpi4py, or run the command once, with --alone if it is inside a job"
        used.append(connected(of_launcher(advice), timeout).native)
        return used[0]

    status = run_command(["shardkeep", *sys.argv[1:]], connect)
    if status and (not used or used[0].is_broken()):
        abort_at_exit(status)
    return status


if __name__ == "__main__":
    sys.exit(main())

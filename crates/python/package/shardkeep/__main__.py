"""The `shardkeep` command."""

import sys

from ._native import run_command


def main() -> int:
    return run_command(["shardkeep", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())

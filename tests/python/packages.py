"""Installed packages with what they require. As a program, it copies some into a folder."""

import shutil
import sys
from collections.abc import Iterable
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement


def top_level_paths(names: Iterable[str], without: Iterable[str] = ()) -> set[Path]:
    """The files and folders in site-packages that these packages and their requirements own."""
    waiting, seen, paths = list(names), set(without), set()
    while waiting:
        if (name := waiting.pop()) in seen:
            continue
        seen.add(name)
        package = distribution(name)
        tops = {file.parts[0] for file in package.files or ()} - {"..", "__pycache__"}
        paths |= {Path(str(package.locate_file(top))) for top in tops}
        for required in map(Requirement, package.requires or ()):
            if not required.marker or required.marker.evaluate({"extra": ""}):
                waiting.append(required.name)
    return paths


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir()
    # numpy is built for one version of Python, so the machine that runs the copy brings its own.
    for path in top_level_paths(sys.argv[2:], without=["numpy"]):
        if path.is_dir():
            shutil.copytree(path, folder / path.name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(path, folder)

"""`pip install` into a fresh environment, outside the checkout."""

import os
import shutil
import sys
from pathlib import Path

import pytest
from jobs import ROOT, execute

TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).resolve()


def wheel():
    (built,) = TARGET.glob("python/wheels/shardkeep-*-cp311-abi3-*.whl")
    return built


def git_url():
    leftovers = shutil.ignore_patterns("target", ".*", "*.so", "__pycache__", "Cargo.lock")
    shutil.copytree(ROOT, "source", symlinks=True, ignore=leftovers)
    git = ["git", "-C", "source", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init"], ["add", "."], ["commit", "--message=test"]):
        execute(*git, *words)
    return f"git+{Path('source').resolve().as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_package_and_the_command_work_without_mpi_or_torch(source):
    execute(sys.executable, "-m", "venv", "fresh")
    quick = {"CARGO_TARGET_DIR": str(TARGET / "python/git"), "MATURIN_PEP517_ARGS": "--profile dev"}
    execute("fresh/bin/pip", "install", source(), env=os.environ | quick, timeout=1800)
    shutil.rmtree("source", ignore_errors=True)

    code = """if True:
    import numpy as np, shardkeep as sk
    sk.save({"weight": np.arange(6.0)}, "ckpt")
    assert sk.read("ckpt")["weight"].sum() == 15
    assert "libmpi" not in open("/proc/self/maps").read()
    """
    execute("fresh/bin/python", "-c", code)
    execute("fresh/bin/shardkeep", "reshard", "ckpt", "three", "--world-size", "3")
    execute("fresh/bin/shardkeep", "diff", "ckpt", "three")
    assert "no checkpoint" in execute("fresh/bin/shardkeep", "verify", "nothing", status=2).stderr
    (package,) = Path("fresh").glob("lib/*/site-packages/shardkeep")
    assert (package / "py.typed").exists() and (package / "_native.pyi").exists()

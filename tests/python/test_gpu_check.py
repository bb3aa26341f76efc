"""The bundle of `scripts/gpu-check`, outside the checkout, on a Python with only torch and numpy.

This is how the suite runs `test_gpu.py`.
"""

import json
import os
import re
import sys
import tempfile
import venv
from pathlib import Path

import gpus
import pytest
import torch
from jobs import ROOT, execute
from packages import top_level_paths
from safetensors.torch import save_file


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder, suite = tmp_path_factory.mktemp("machine") / "bundle", gpus.BUILT / "gpu-suite"
    execute(ROOT / "scripts/gpu-check", "--assemble", folder, suite, sys.executable)
    return folder


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("python")
    venv.create(folder, symlinks=True)
    (site_packages,) = folder.glob("lib/*/site-packages")
    for path in top_level_paths(["numpy", "torch"]):
        (site_packages / path.name).symlink_to(path)
    return folder / "bin/python"


def environment(**variables):
    inherited = {name: it for name, it in os.environ.items() if not name.startswith("PYT")}
    return inherited | {name: str(it) for name, it in variables.items()}


def test_the_python_part_passes_on_the_stand_in_beside_the_toolkits_stub(bundle, python, tmp_path):
    # As in CUDA's toolkit, the stub has the name for linking, and answers that it is a stub.
    Path("stub.c").write_text("int cuInit(unsigned flags) { return 34; }")
    execute("cc", "-shared", "-Wl,-soname,libcuda.so.1", "-o", "libcuda.so", "stub.c")
    Path("libcuda.so.1").symlink_to(gpus.STAND_IN)
    machine = environment(PYTHON=python, STAND_IN_LIBRARY=gpus.STAND_IN, LD_LIBRARY_PATH=tmp_path)
    output = execute(bundle / "run", "python", env=machine).stdout
    tests = re.findall(r"^def (test_\w+)", (ROOT / "tests/python/test_gpu.py").read_text(), re.M)
    assert set(re.findall(r"::(test_\w+)\S* PASSED", output)) == set(tests), output


def test_the_tests_run_under_each_allocator_and_a_failure_names_it(bundle):
    """With a script in place of Python, since torch's allocators need a real GPU."""
    Path("python").write_text(
        '#!/bin/sh\n[ "$1" = -c ] && echo 1 && exit\n'
        'echo "$PYTORCH_CUDA_ALLOC_CONF $REAL_GPUS" >>runs\n'
        '[ "$PYTORCH_CUDA_ALLOC_CONF" != expandable_segments:True ]\n'
    )
    Path("python").chmod(0o755)
    machine = environment(PYTHON="./python")
    errors = execute(bundle / "run", "python", "allocators", env=machine, status=1).stderr
    assert errors == "gpu-check: the python suite with expandable_segments:True failed\n"
    allocators = ["backend:native", "expandable_segments:True", "backend:cudaMallocAsync"]
    assert Path("runs").read_text().splitlines() == [f"{it} 1" for it in allocators]


def test_the_load_benchmark_keeps_its_figures_where_no_reads_are_counted(bundle, python):
    """Linux counts no reads from tmpfs, as gVisor counts none at all."""
    save_file({"model.weight": torch.randn(64, 64)}, "state.safetensors")
    options = "load --ranks 1 --rounds 1 --without Orbax --state state.safetensors --json out.json"
    machine = environment(PYTHONPATH=f"{bundle}/python:{bundle}")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as disk:
        ran = execute(python, "-m", "side_by_side", *options.split(), "--disk", disk, env=machine)
    assert "note: cold load: the kernel counted" in ran.stderr
    report = json.loads(Path("out.json").read_text())
    for job in ("warm load", "cold load, perhaps cached", "warm load into columns"):
        assert {"shardkeep", "DCP"} <= report["jobs"][job].keys()
    assert "cold load" not in [target["job"] for target in report["targets"]]

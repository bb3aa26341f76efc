"""The GPT-2 example. It is tiny unless the variable GPT2 names a real model."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from jobs import BIN, ROOT, execute, torchrun, torchrun_command

import shardkeep as sk

EXAMPLE = ROOT / "examples/gpt2"


def kill_once_it_has_saved(command):
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL) as launcher:
        try:
            deadline = time.monotonic() + 600
            while not list(Path("out/run").glob("step-*/manifest.pb")):
                assert launcher.poll() is None and time.monotonic() < deadline, "it does not save"
                time.sleep(0.05)
        finally:
            lists = Path(f"/proc/{launcher.pid}/task").glob("*/children")
            for process in [int(it) for each in lists for it in each.read_text().split()]:
                os.kill(process, signal.SIGKILL)
            launcher.kill()


def test_gpt2_is_saved_on_two_ranks_killed_resumed_on_three_and_exported():
    model, text = os.environ.get("GPT2", "tiny"), ROOT / "LICENSE-APACHE"
    arguments = [EXAMPLE / "finetune.py", "out", "--model", model, "--text", text, "--save-every=2"]
    kill_once_it_has_saved([*torchrun_command(2), *arguments, "--steps=100000"])
    (saved,) = [it for it in sk.ls("out/run") if it.is_newest]
    resumed = torchrun(3, *arguments, f"--steps={saved.step + 2}")
    assert resumed.stdout.startswith(f"step {saved.step + 1}:")
    kept = [(it.step, it.world_size) for it in sk.ls("out/run")]
    assert kept == [(saved.step, 2), (saved.step + 2, 3)]
    execute(BIN / "shardkeep", "export", "out/run", "out/hf/model.safetensors", "--only", "model")
    assert "the logits are equal" in execute(sys.executable, EXAMPLE / "compare.py", "out").stdout

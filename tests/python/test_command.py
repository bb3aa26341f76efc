"""The command in a terminal and in a shell: progress, signals, pipes and completions."""

import json
import os
import pty
import signal
import struct
import subprocess
import termios
from pathlib import Path

import numpy as np
import pytest
from jobs import BIN, execute

import shardkeep as sk

COMMAND = BIN / "shardkeep"


def endless_source():
    """A sparse file of a terabyte, which no command gets through."""
    tensor = {"dtype": "U8", "shape": [1 << 20, 1 << 20], "data_offsets": [0, 1 << 40]}
    header = json.dumps({"weight": tensor}).encode()
    with open("huge.safetensors", "wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.truncate(file.tell() + (1 << 40))
    return "huge.safetensors"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("line", ["import {} out --compression zstd", "diff {0} {0}"])
def test_progress_is_shown_and_a_signal_leaves_nothing_behind(line, number):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    words, environment = line.format(endless_source()).split(), os.environ | {"TERM": "xterm"}
    with subprocess.Popen([COMMAND, *words], stderr=terminal, env=environment) as process:
        try:
            os.close(terminal)
            shown = b""
            while b"left" not in shown:
                shown += os.read(screen, 4096)
            process.send_signal(number)
            assert process.wait(60) == -number
        finally:
            process.kill()
            os.close(screen)
    assert b"%" in shown and b"B/s" in shown and b"error" not in shown
    assert os.listdir() == ["huge.safetensors"]


@pytest.mark.parametrize("line", ["inspect ckpt", "completions bash", "--help"])
def test_a_closed_pipe_is_no_error(line):
    sk.save({"weight": np.ones(3)}, "ckpt")
    reader, writer = os.pipe()
    os.close(reader)
    finished = subprocess.run([COMMAND, *line.split()], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (finished.returncode, finished.stderr) == (0, b"")


def test_bash_completes_a_flag():
    Path("completions").write_text(execute(COMMAND, "completions", "bash").stdout)
    typed = "COMP_WORDS=(shardkeep reshard --wor); COMP_CWORD=2; _shardkeep shardkeep --wor reshard"
    completed = execute("bash", "-c", f"source completions; {typed}; echo $COMPREPLY")
    assert completed.stdout == "--world-size\n"


def test_a_rule_for_either_name_of_a_tie_applies():
    sk.save({"embedding": (weight := np.ones((4, 4))), "head": weight}, "ckpt")
    Path("rules.toml").write_text('[[rule]]\nmatch = "head"\nsplit = { tp = 1 }')
    execute(COMMAND, "reshard", "ckpt", "new", "--mesh=tp=2", "--rules=rules.toml")
    assert "tp splits dim 1" in execute(COMMAND, "inspect", "new", "--tensor", "head").stdout

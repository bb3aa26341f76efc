"""What a large cluster is short of: descriptors, requests to torch's store, and memory."""

import os
import resource
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch.distributed as dist
from jobs import execute, run, script

import shardkeep as sk
from shardkeep._ranks.torch_store import StoreMeeting


def listening_ports():
    links = {os.readlink(it) for it in os.scandir("/proc/self/fd") if os.path.exists(it)}
    rows = (it.split() for it in Path("/proc/self/net/tcp").read_text().splitlines()[1:])
    own = (it for it in rows if it[3] == "0A" and f"socket:[{it[9]}]" in links)
    return {int(it[1].split(":")[1], 16) for it in own}


def leave_descriptors(count):
    """As in a job that has nearly all of the usual 1,024 open."""
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )
    opened = []
    with pytest.raises(OSError, match="Too many open files"):
        while True:
            opened.append(os.open(os.devnull, os.O_RDONLY))
    for it in opened[-count:]:
        os.close(it)
    return opened[:-count]


@pytest.mark.parametrize("has_connected", [False, True])
def test_sixteen_ranks_work_with_twenty_descriptors_to_spare(has_connected):
    whole = np.arange(2**19, dtype="f4").reshape(16, -1)

    def job():
        rank = dist.get_rank()
        rows = {"w": sk.Sharded(whole[rank : rank + 1], whole.shape, (rank, 0))}
        if has_connected:
            sk.save({"w": whole}, "ckpt")
        opened = leave_descriptors(20)
        sk.save(rows, "ckpt")
        sk.load(replica := {"w": whole * 0}, "ckpt")
        columns = sk.Sharded(np.zeros((16, 2048), "f4"), whole.shape, (0, 2048 * rank))
        sk.load({"w": columns}, "ckpt")
        assert (columns.local == whole[:, 2048 * rank :][:, :2048]).all()
        assert (replica["w"] == whole).all() and (sk.all_gather(rows)["w"] == whole).all()
        list(map(os.close, opened))

    run(16, job)


@pytest.mark.parametrize("greeting", [b"", b"GET /", b"\xff" * 100])
def test_probes_of_the_listening_port_have_no_effect(greeting):
    def job():
        before = listening_ports()
        sk.save({"x": 1}, "ckpt")
        dist.broadcast_object_list(ports := list(listening_ports() - before))
        if dist.get_rank() == 0:
            leave_descriptors(200)
        dist.barrier()
        probes = []
        resource.setrlimit(resource.RLIMIT_NOFILE, (2048, 2048)) if dist.get_rank() else None
        for _ in range(1500 * dist.get_rank()):
            probes.append(socket.create_connection(("127.0.0.1", ports[0])))
            probes[-1].send(greeting)
        dist.barrier()
        sk.save({"x": 2}, "ckpt", timeout=30)

    run(2, job)
    assert sk.read("ckpt") == {"x": 2}


class Counted:
    def __init__(self, store):
        self.store, self.requests = store, 0

    def __getattr__(self, name):
        self.requests += 1
        return getattr(self.store, name)


@pytest.mark.parametrize("late", [0, 63])
def test_a_rank_makes_few_requests_to_the_store_while_it_waits(late):
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    stores = [Counted(server) for _ in range(64)]

    def meet(rank):
        time.sleep(2 * (rank == late))
        meeting = StoreMeeting(stores[rank], "job", rank, 64)
        return [meeting.exchange(rank + it, lambda all: all[::-1], 60) for it in (0, 100)]

    with ThreadPoolExecutor(64) as ranks:
        assert list(ranks.map(meet, range(64))) == [[63 - it, 163 - it] for it in range(64)]
    assert max(it.requests for it in stores[1:]) <= 30
    assert stores[0].requests < 8 * 64 + 400


MEASURE = """
    import io, os, resource, sys
    import shardkeep as sk

    def peak():
        return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) >> 10

    sk.save({"warm": b"x" * 2**24}, "warm")
    state = {"value": %s}
    open("/proc/self/clear_refs", "w").write("5")
    before = peak()
    try:
        %s
    except sk.InvalidError as error:
        print(error, file=sys.stderr)
    print(peak() - before)
"""


@pytest.mark.parametrize(
    ("value", "call"),
    [
        ("b'x' * 200 * 2**20", "sk.save(state, 'ckpt')"),
        ("bytearray(b'x') * 200 * 2**20", "sk.async_save(state, 'ckpt').wait()"),
        (
            "{'a': [io.BytesIO(b'x' * 2**20)] * 100, 'b': 'x' * 100 * 2**20}",
            "sk.save(state, 'ckpt')",
        ),
    ],
)
def test_a_large_value_is_copied_once(value, call):
    assert int(execute(sys.executable, script(MEASURE % (value, call))).stdout) < 200 + 70
    assert len(sk.read("ckpt")["value"]) in (2, 200 * 2**20)


@pytest.mark.parametrize("value", ["b'x' * 1100 * 2**20", "[b'x' * 2**20] * 1100"])
def test_too_large_a_value_is_refused_before_it_is_copied(value):
    finished = execute(sys.executable, script(MEASURE % (value, "sk.save(state, 'ckpt')")))
    assert "value: a value exceeds 1 GiB" in finished.stderr and int(finished.stdout) < 20

"""Ranks of torch.distributed on three hosts, with a network or a mount that fails them."""

import ctypes
import os
import re
import signal
import socket
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch.distributed as dist
from hosts import Cluster, wait_until
from jobs import run

import shardkeep as sk

WHOLE = np.arange(3 * 2**19, dtype="f4").reshape(3, -1)


@pytest.fixture
def cluster():
    with Cluster(".") as cluster:
        yield cluster


def on_hosts(cluster, rank_code, variables=None, **options):
    """One rank on each host."""

    def join(rank, _):
        cluster.hosts[rank].enter()
        os.environ |= {"GLOO_SOCKET_IFNAME": "eth0", "MASTER_ADDR": "node0", "MASTER_PORT": "29500"}
        dist.init_process_group("gloo", rank=rank, world_size=3)
        del os.environ["GLOO_SOCKET_IFNAME"]
        os.environ |= variables or {}

    return run(3, rank_code, join=join, **options)


def meet(name):
    """A barrier that needs no network."""
    Path(f"{name}-{dist.get_rank()}").touch()
    wait_until(lambda: len(list(Path().glob(f"{name}-*"))) == 3)


def rows():
    return {"w": sk.Sharded(WHOLE[(rank := dist.get_rank()) : rank + 1], WHOLE.shape, (rank, 0))}


def save_and_gather(**settings):
    sk.save(rows(), "served/ckpt", **settings)
    assert (sk.all_gather(rows(), **settings)["w"] == WHOLE).all()


def own_listeners(cluster):
    lines = cluster.hosts[dist.get_rank()].shell("ss -Hltnp").splitlines()
    return {it.split()[3] for it in lines if f"pid={os.getpid()}," in it}


def test_a_partition_that_heals_only_delays_a_call(cluster):
    def job():
        save_and_gather()
        if dist.get_rank() == 1:
            cluster.hosts[1].unplug()
            threading.Timer(5, cluster.hosts[1].plug).start()
        meet("cut")
        started = time.monotonic()
        save_and_gather()
        assert time.monotonic() - started > 3

    on_hosts(cluster, job)


def test_a_partition_that_lasts_fails_every_rank_by_the_deadline(cluster):
    def job():
        save_and_gather()
        meet("saved")
        if dist.get_rank() == 2:
            cluster.hosts[2].unplug()
        meet("cut")
        with pytest.raises(sk.CommunicationError) as raised:
            sk.save({"x": 1}, "served/ckpt", timeout=3)
        meet("failed")
        cluster.hosts[2].plug()
        assert (sk.read("served/ckpt")["w"] == WHOLE).all()
        save_and_gather()
        return str(raised.value)

    errors = on_hosts(cluster, job)
    assert [it.split(" was silent")[0] for it in errors] == ["rank 2", "rank 2", "rank 0"]
    assert "connecting to it at 10.77.0.3" in errors[0]


def test_packet_loss_changes_no_bit(cluster):
    def job():
        with cluster.hosts[dist.get_rank()].dropping("numgen random mod 100 < 8"):
            save_and_gather()
            sk.load(loaded := {"w": np.zeros_like(WHOLE)}, "served/ckpt", shared_folder=False)
            assert (loaded["w"] == WHOLE).all()
        meet("done")

    on_hosts(cluster, job)


def test_new_connections_that_are_dropped_for_a_while_are_waited_for(cluster):
    def job():
        host = cluster.hosts[dist.get_rank()]
        host.drop("tcp flags & (syn | ack) == syn")
        threading.Timer(14, host.shell, ["nft delete table inet faults"]).start()
        meet("dropping")
        started = time.monotonic()
        save_and_gather()
        assert time.monotonic() - started > 11

    on_hosts(cluster, job)


def test_connections_that_a_firewall_has_forgotten_are_replaced(cluster):
    def job():
        save_and_gather()
        meet("saved")
        host = cluster.hosts[dist.get_rank()]
        lines = host.shell("ss -Htn state established").splitlines()
        ports = [re.findall(r":(\d+)(?: |$)", it) for it in lines]
        assert len(ports) >= 4
        host.drop(*(f"tcp dport {own} tcp sport {peer}" for own, peer in ports))
        meet("forgotten")
        save_and_gather(timeout=30)
        meet("done")

    on_hosts(cluster, job)


@pytest.mark.parametrize("has_connected", [False, True], ids=["first call", "reconnect"])
def test_a_store_whose_host_has_vanished_fails_the_call_by_the_deadline(cluster, has_connected):
    def job():
        if has_connected:
            save_and_gather()
        meet("ready")
        if dist.get_rank() == 0:
            cluster.hosts[0].unplug()
        meet("cut")
        said = []
        for _ in range(2 if dist.get_rank() else 0):
            with pytest.raises(sk.CommunicationError) as raised:
                sk.save({"x": 1}, "served/ckpt", timeout=1)
            said.append(str(raised.value))
        meet("failed")
        return said

    for said in on_hosts(cluster, job)[1:]:
        assert "rank 0" in said[0] and "store was silent for 1s" in said[1]


@pytest.mark.parametrize("variables", [{}, {"GLOO_SOCKET_IFNAME": "eth0"}], ids=str)
def test_hosts_with_only_ipv6(variables):
    with Cluster(".", is_ipv6=True) as cluster:

        def job():
            before = own_listeners(cluster)
            save_and_gather()
            return own_listeners(cluster) - before

        for (address,) in on_hosts(cluster, job, variables):
            assert address.startswith("[fd00:77::")


@pytest.mark.parametrize(
    ("variables", "network"),
    [
        ({}, "10.77."),
        ({"NCCL_SOCKET_IFNAME": "ib"}, "10.88."),
        ({"NCCL_SOCKET_IFNAME": "^eth,lo"}, "10.88."),
        ({"NCCL_SOCKET_IFNAME": "=ib,eth0"}, "10.77."),
        ({"NCCL_SOCKET_IFNAME": "absent"}, "10.77."),
        ({"NCCL_SOCKET_IFNAME": "eth", "SHARDKEEP_SOCKET_IFNAME": "absent, ib0"}, "10.88."),
    ],
    ids=str,
)
def test_the_chosen_interface_is_used(cluster, variables, network):
    for number, host in enumerate(cluster.hosts):
        cluster.switch.shell(f"""
            ip link add fast{number} type veth peer name ib0 netns {host.holder.pid}
            ip link set fast{number} master hub up""")
        host.shell(f"ip address add 10.88.0.{number + 1}/24 dev ib0; ip link set ib0 up")

    def job():
        before = own_listeners(cluster)
        save_and_gather()
        return own_listeners(cluster) - before

    assert all(it.startswith(network) for (it,) in on_hosts(cluster, job, variables))


def test_containers_with_one_network_and_their_own_names_may_use_loopback(cluster):
    def join(rank, folder):
        cluster.hosts[0].enter()
        assert ctypes.CDLL(None).unshare(0x04000000) == 0, "CLONE_NEWUTS"
        socket.sethostname(f"container{rank}")
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=3)

    run(3, save_and_gather, join=join)


def test_an_interface_that_is_not_there_is_named_on_every_rank(cluster):
    def job():
        if dist.get_rank() == 1:
            os.environ["SHARDKEEP_SOCKET_IFNAME"] = "ib7"
        with pytest.raises(sk.CommunicationError, match="rank 1 cannot listen: .* is ib7"):
            save_and_gather()
        meet("failed")

    on_hosts(cluster, job)


@pytest.mark.parametrize(("call", "hung"), [("save", 0), ("load", 1)])
def test_a_mount_that_hangs_fails_every_rank_by_the_deadline(cluster, call, hung):
    for host in cluster.hosts:
        host.mount()

    def signal_sshfs(number):
        if dist.get_rank() == hung:
            cluster.hosts[hung].signal(number, lambda words: words[0] == "sshfs")

    def job():
        sk.save(rows(), "mounted/ckpt")
        signal_sshfs(signal.SIGSTOP)
        with pytest.raises(sk.StorageError, match="the file system has not answered"):
            getattr(sk, call)({"w": WHOLE * 0}, "mounted/ckpt", timeout=2)
        meet("failed")
        signal_sshfs(signal.SIGCONT)
        assert (sk.read("mounted/ckpt")["w"] == WHOLE).all()
        meet("read")
        sk.save(rows(), "mounted/ckpt")

    on_hosts(cluster, job)

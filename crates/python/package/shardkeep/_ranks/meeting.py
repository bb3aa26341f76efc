"""Introducing ranks to each other through the library that the job already uses.

After that the core talks over sockets of its own. So its background threads need no GIL, never
meet the job's collectives, and outlive the job's process group.
"""

import fcntl
import hashlib
import ipaddress
import json
import os
import secrets
import socket
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from .. import _native
from .._errors import CommunicationError

# Takes this rank's message, what to make of all ranks' messages, a timeout, and the round's number.
Exchange = Callable[[Any, Callable[[list[Any]], Any], float, int], Any]

_MPI_MESSAGE_BYTES = 512
_SIOCGIFADDR = 0x8915
# MPI cannot cancel a collective, so one that timed out keeps its buffers.
_abandoned: list[Any] = []


def connect(exchange: Exchange, rank: int, timeout: float) -> _native.Communicator:
    """Collective."""
    mine = {"host": socket.gethostname(), "network": _network(), "token": secrets.token_hex(16)}

    def two_hosts(everyone: list[Any]) -> list[Any]:
        first = everyone[0]
        return [first, next((it for it in everyone if it["network"] != first["network"]), first)]

    hosts = exchange(mine, two_hosts, timeout, 0)
    try:
        others = [it["host"] for it in hosts if it["network"] != mine["network"]]
        listening = _native.Listening(_own_address(others[0]) if others else "127.0.0.1")
        place: str | dict[str, str] = listening.address
    except OSError as error:
        advice = "set SHARDKEEP_SOCKET_IFNAME to the network interface that joins the hosts"
        place = {"error": f"rank {rank} cannot listen: {str(error)[:200]}; {advice}"}
    places = exchange(place, list, timeout, 1)
    if errors := [it["error"] for it in places if isinstance(it, dict)]:
        raise CommunicationError(errors[0])
    token = bytes.fromhex(hosts[0]["token"])
    return listening.join(rank, places, token, _native.Options(timeout=timeout))


def _network() -> str:
    """Equal for processes that share a loopback interface."""
    parts = [socket.gethostname()]
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        parts += [boot.read(), os.readlink("/proc/self/ns/net")]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _own_address(other_host: str) -> str:
    """That of the chosen interface, or else the one from which another host is reached."""
    if names := os.environ.get("SHARDKEEP_SOCKET_IFNAME") or os.environ.get("GLOO_SOCKET_IFNAME"):
        with socket.socket() as probe:
            request = struct.pack("256s", names.split(",")[0].encode()[:15])
            return socket.inet_ntoa(fcntl.ioctl(probe, _SIOCGIFADDR, request)[20:24])
    for host in filter(None, [os.environ.get("MASTER_ADDR"), other_host, socket.gethostname()]):
        with suppress(OSError):
            family, kind, _, _, target = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
            # Connecting a datagram socket picks a route, and sends nothing.
            with socket.socket(family, kind) as probe:
                probe.connect(target)
                if not ipaddress.ip_address(address := probe.getsockname()[0]).is_loopback:
                    return str(address)
    raise OSError(f"no route to {other_host} is known")


def _ticks(timeout: float) -> Iterator[None]:
    started = time.monotonic()
    while (waited := time.monotonic() - started) < timeout:
        yield
        time.sleep(min(waited / 16 + 1e-4, 0.2))


def through_store(store: Any, label: str, rank: int, size: int) -> Exchange:
    """Over torch's key-value store, which every backend has, and which outlives restarts.

    Keys may be left from an earlier meeting, so rank 0 opens each under a new name, and the others
    pass over one that was finished before they came.
    """

    def get(key: str) -> Any:
        return json.loads(store.get(key)) if store.check([key]) else None

    def lead(opening: str, message: Any, summarise: Any, timeout: float) -> Any:
        store.set(opening, json.dumps(meeting := secrets.token_hex(8)))
        came = [message]
        for _ in _ticks(timeout):
            while len(came) < size and (next_one := get(f"{opening}/{meeting}/{len(came)}")):
                came.append(next_one)
            if len(came) == size:
                store.set(f"{opening}/{meeting}/all", json.dumps(summary := summarise(came)))
                return summary
        return None

    def follow(opening: str, message: Any, _: Any, timeout: float) -> Any:
        seen, is_open = None, False
        for _ in _ticks(timeout):
            if (meeting := get(opening)) != seen:
                seen, is_open = meeting, not store.check([f"{opening}/{meeting}/all"])
                store.set(f"{opening}/{meeting}/{rank}", json.dumps(message))
            if is_open and (summary := get(f"{opening}/{meeting}/all")):
                return summary
        return None

    def exchange(message: Any, summarise: Any, timeout: float, number: int) -> Any:
        opening = f"shardkeep/{label}/{number}"
        try:
            if summary := (follow if rank else lead)(opening, message, summarise, timeout):
                return summary
            meeting = get(opening)
            absent = (it for it in range(1, size) if not get(f"{opening}/{meeting}/{it}"))
            raise _timed_out(f"rank {next(absent, 0) if meeting else 0}", timeout)
        except RuntimeError as error:
            raise CommunicationError(f"torch.distributed's store failed: {error}") from error

    return exchange


def through_mpi(comm: Any) -> Exchange:
    def exchange(message: Any, summarise: Any, timeout: float, _: int) -> Any:
        mine = json.dumps(message).encode().ljust(_MPI_MESSAGE_BYTES)
        everyone = bytearray(_MPI_MESSAGE_BYTES * comm.Get_size())
        _abandoned.append(transfer := (comm.Iallgather(mine, everyone), mine, everyone))
        if not any(transfer[0].Test() for _ in _ticks(timeout)):
            raise _timed_out("some rank", timeout)
        _abandoned.pop()
        starts = range(0, len(everyone), _MPI_MESSAGE_BYTES)
        return summarise([json.loads(everyone[at : at + _MPI_MESSAGE_BYTES]) for at in starts])

    return exchange


def label_of(members: Sequence[int], purpose: str) -> str:
    return hashlib.sha256(repr((list(members), purpose)).encode()).hexdigest()[:16]


def _timed_out(who: str, timeout: float) -> CommunicationError:
    return CommunicationError(
        f"{who} was silent for {timeout:g}s: it is dead or stuck, or did not make this call"
    )

"""Saves to and loads from an S3 server on loopback."""

import os
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._fsspec_filesystem import FsspecWriter

import shardkeep as sk

from . import limits
from .harness import OURS, Bench, Samples, Setup, on_ranks
from .states import Shards, gpt2

BUCKET = "test.bucket"
Call = Callable[[str], object]


def _client() -> Any:
    # The other groups run without it.
    import botocore.config
    import botocore.session

    config = botocore.config.Config(signature_version="s3v4", retries={"total_max_attempts": 1})
    return botocore.session.Session().create_client("s3", config=config)


@contextmanager
def _server(folder: Path) -> Iterator[None]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    variables = {name: it for name, it in os.environ.items() if not name.startswith("AWS_")} | {
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "test-key-id",
        "AWS_SECRET_ACCESS_KEY": "test-secret-key",
        "AWS_DEFAULT_REGION": "eu-test-1",
    }
    command: list[Any] = [Path(__file__).parents[2] / "scripts/s3-server", folder, str(port)]
    with subprocess.Popen(command) as process, patch.dict(os.environ, variables, clear=True):
        try:
            client = _client()
            for _ in range(600):
                with suppress(Exception):
                    client.head_bucket(Bucket=BUCKET)
                    break
                time.sleep(0.1)
            else:
                raise ChildProcessError("the S3 server does not start")
            yield
        finally:
            process.kill()


class Raw:
    """One rank's object, straight from and into memory, with no hash of the bytes on this side."""

    def __init__(self, rank: int, memory: memoryview, threads: int, request: int) -> None:
        self._client, self._rank, self._memory = _client(), rank, memory
        self._threads, self._request = threads, request

    def write(self, folder: str) -> None:
        place = self._place(folder)
        place["UploadId"] = self._client.create_multipart_upload(**place)["UploadId"]

        def send(number: int, at: int) -> dict[str, Any]:
            with self._connect("upload_part", place | {"PartNumber": number}) as (server, url):
                server.request("PUT", url, self._memory[at : at + self._request])
                return {"PartNumber": number, "ETag": server.getresponse().headers["ETag"]}

        parts = {"Parts": self._each(send)}
        self._client.complete_multipart_upload(**place, MultipartUpload=parts)

    def read(self, folder: str) -> None:
        def fetch(_: int, at: int) -> int:
            with self._connect("get_object", self._place(folder)) as (server, url):
                server.request(
                    "GET", url, headers={"Range": f"bytes={at}-{at + self._request - 1}"}
                )
                return server.getresponse().readinto(self._memory[at : at + self._request])

        if sum(self._each(fetch)) != len(self._memory):
            raise OSError("a raw transfer was cut short")

    def _place(self, folder: str) -> dict[str, Any]:
        return {"Bucket": BUCKET, "Key": f"{urlsplit(folder).path[1:]}/rank-{self._rank}"}

    @contextmanager
    def _connect(self, verb: str, place: dict[str, Any]) -> Iterator[tuple[HTTPConnection, str]]:
        url = urlsplit(self._client.generate_presigned_url(verb, place))
        with closing(HTTPConnection(url.netloc)) as connection:
            yield connection, f"{url.path}?{url.query}"

    def _each(self, request: Callable[[int, int], Any]) -> list[Any]:
        offsets = range(0, len(self._memory), self._request)
        with ThreadPoolExecutor(self._threads) as pool:
            return list(pool.map(request, range(1, len(offsets) + 1), offsets))


def _contenders(bench: Bench, shards: Shards) -> dict[str, tuple[Call, Call]]:
    state, planner = shards.state, dcp.DefaultSavePlanner(enable_plan_caching=True)
    memory = limits.aligned(shards.bytes)

    def save_tuned(url: str) -> None:
        dcp.save(state, storage_writer=FsspecWriter(url, thread_count=4), planner=planner)

    def save_with_crc(url: str) -> None:
        with patch.dict(
            os.environ, AWS_UNSIGNED_PAYLOAD="true", AWS_CHECKSUM_ALGORITHM="crc64nvme"
        ):
            sk.save(state, url)

    def load(url: str) -> None:
        dcp.load(state, checkpoint_id=url)

    raws = {f"raw, {it} MiB": Raw(bench.rank, memory, 4, it << 20) for it in (8, 64)}
    return {
        OURS: (partial(sk.save, state), partial(sk.load, state)),
        f"{OURS}, CRC": (save_with_crc, partial(sk.load, state)),
        "DCP": (lambda url: dcp.save(state, checkpoint_id=url), load),
        "DCP, tuned": (save_tuned, load),
        **{name: (it.write, it.read) for name, it in raws.items()},
    }


def _empty() -> None:
    client = _client()
    for found in client.list_objects_v2(Bucket=BUCKET).get("Contents", []):
        client.delete_object(Bucket=BUCKET, Key=found["Key"])
    os.sync()


def transfers(setup: Setup) -> Samples:
    def job(bench: Bench) -> None:
        shards = Shards(gpt2(setup), setup.device)
        for turn, (name, (save, load)) in enumerate(bench.turns(_contenders(bench, shards))):
            url = f"s3://{BUCKET}/turn-{turn}"
            bench.once(_empty)
            bench.time("save to a bucket", name, partial(save, url))
            if fills_shards := not name.startswith("raw"):
                shards.clear()
            bench.time("load from a bucket", name, partial(load, url))
            if fills_shards:
                shards.check(gpt2(setup))

    with _server(setup.disk):
        return on_ranks(setup, job)

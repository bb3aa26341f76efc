"""A real S3 server on loopback."""

import os
import socket
import subprocess
import time
from pathlib import Path

import pytest
from jobs import ROOT

import shardkeep as sk

SECRET = "test-secret-key"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [ROOT / "scripts/s3-server", tmp_path_factory.mktemp("s3"), str(port)]
    with subprocess.Popen(command) as process, pytest.MonkeyPatch.context() as patch:
        for name in [it for it in os.environ if it.startswith("AWS_")]:
            patch.delenv(name)
        patch.setenv("AWS_CONFIG_FILE", os.devnull)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
        patch.setenv("AWS_ACCESS_KEY_ID", "test-key-id")
        patch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
        patch.setenv("AWS_REGION", "eu-test-1")
        try:
            deadline = time.monotonic() + 120
            while not is_ready():
                assert process.poll() is None and time.monotonic() < deadline, "it does not start"
            # This process now has connections, which the forked ranks must do without.
            yield
        finally:
            process.kill()


def is_ready():
    try:
        return bool(sk.save({"ready": True}, "s3://test.bucket/ready"))
    except sk.StorageError:
        return False


@pytest.fixture
def bucket(server, tmp_path):
    yield f"s3://test.bucket/{tmp_path.name}"
    assert not Path("s3:").exists()

"""AWS's files and variables, read as botocore reads them. Each server is a mock on loopback."""

import http.server
import json
import os
import signal
import threading
import time
from pathlib import Path

import botocore.session
import numpy as np
import pytest

import shardkeep as sk


class Mock(http.server.BaseHTTPRequestHandler):
    """An empty bucket, and a container's agent."""

    def do_GET(self):
        status, body, said = 200, "<ListBucketResult/>", self.headers.get("Authorization", "")
        if self.path == "/keys":
            keys = {"AccessKeyId": f"for-{said}", "SecretAccessKey": "s", "Token": "t"}
            body = json.dumps(keys | {"Expiration": "2999-01-01T00:00:00Z"})
        else:
            status = 200 if "list-type" in self.path else 404
            status = 503 if self.path.startswith("/busy") else status
            key, _, region = said.split("Credential=")[1].split("/")[:3]
            self.server.seen.append((self.path.split("/")[1], key, region))
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def mock(monkeypatch):
    for name in [it for it in os.environ if it.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", os.getcwd())
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    Path(".aws").mkdir()
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Mock) as server:
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", server.url)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def keys(name):
    return f"aws_access_key_id = {name}\naws_secret_access_key = secret\n"


PLAIN = "[default]\nregion = plain-1\nendpoint_url = URL/plain\n" + keys("plain")
JOB = "region = job-1\nendpoint_url = URL/job\n" + keys("job")
SERVICES = (
    "[services own]\nsts =\n  endpoint_url = URL/sts\n"
    "s3 =\n  # ours\n  endpoint_url = URL/own\nec2 =\n  endpoint_url = URL/ec2\n"
)
AGENT = {"AWS_CONTAINER_CREDENTIALS_FULL_URI": "URL/keys", "SHARDKEEP_INSTANCE_CREDENTIALS": "1"}
NO_KEYS = "[default]\nregion = plain-1\nendpoint_url = URL/plain\n"
CASES = {
    "services": (f"{PLAIN}services = own\n{SERVICES}", {}),
    "a variable before services": (
        f"{PLAIN}services = own\n{SERVICES}",
        {"AWS_ENDPOINT_URL": "URL/set"},
    ),
    "other services": (
        f"{PLAIN}services = own\n[services own]\nsts =\n  endpoint_url = URL/sts",
        {},
    ),
    "nested settings": (f"{PLAIN}s3 =\n  region = no-1\n  endpoint_url = URL/no\n", {}),
    "default profile": (f"{PLAIN}[profile job]\n{JOB}", {"AWS_DEFAULT_PROFILE": "job"}),
    "profile default": (f"[profile default]\n{JOB}", {}),
    "quotes and spaces": (f'{PLAIN}[profile   "job"]\n{JOB}', {"AWS_PROFILE": "job"}),
    "capitals": (PLAIN.replace("aws_", "AWS_").replace("region", "Region"), {}),
    "continued lines": (PLAIN.replace("]\n", "] # mine\nnote = 'a\n   b\n"), {}),
    "a tilde": (PLAIN, {"AWS_CONFIG_FILE": "~/.aws/config"}),
    "a container's token": (NO_KEYS, AGENT | {"AWS_CONTAINER_AUTHORIZATION_TOKEN": "word"}),
    "a container without one": (NO_KEYS, AGENT),
}


@pytest.mark.parametrize(("config", "variables"), CASES.values(), ids=CASES)
def test_the_server_keys_and_region_are_botocores(mock, monkeypatch, config, variables):
    Path(".aws/config").write_text(config.replace("URL", mock.url))
    for name, value in variables.items():
        monkeypatch.setenv(name, value.replace("URL", mock.url))
    botocore.session.Session().create_client("s3").list_objects_v2(Bucket="bucket")
    (expected,), mock.seen = mock.seen, []
    assert sk.ls("s3://bucket") == []
    assert set(mock.seen) == {expected}


def test_a_profiles_role_is_not_passed_over(mock):
    Path(".aws/config").write_text(
        PLAIN.replace("URL", mock.url) + "role_arn = arn:aws:iam::1:role/a"
    )
    with pytest.raises(sk.StorageError, match="has role_arn"):
        sk.ls("s3://bucket")
    assert not mock.seen


@pytest.mark.parametrize("config", ["[default\nendpoint_url = URL", "[default]\nservices = gone"])
def test_a_file_that_may_name_the_server_is_not_passed_over(mock, monkeypatch, config):
    Path(".aws/config").write_text(config)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "key")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
    # If it were passed over, this would be the next error, so no request can leave the machine.
    monkeypatch.setenv("AWS_REGION", "no region")
    with pytest.raises(sk.StorageError, match="malformed|no section"):
        sk.ls("s3://bucket")


def test_ctrl_c_ends_the_retries_of_a_busy_server(mock):
    Path(".aws/config").write_text(PLAIN.replace("URL/plain", f"{mock.url}/busy"))
    threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        sk.ls("s3://bucket")
    assert 1 < len(mock.seen) < 9


def test_a_background_save_keeps_the_variables_of_its_call(bucket, monkeypatch):
    state = {"x": np.ones(2**23)}
    with sk.Checkpointer(f"{bucket}/run", state) as ckpt:
        for start in lambda: sk.async_save(state, f"{bucket}/one"), lambda: ckpt.save(1):
            pending = start()
            with monkeypatch.context() as patch:
                while not pending.done():
                    patch.setenv("AWS_SECRET_ACCESS_KEY", "another")
                    time.sleep(0.001)
            pending.wait()
        # The next save reads them again.
        with monkeypatch.context() as patch, pytest.raises(sk.StorageError, match="signature"):
            patch.setenv("AWS_SECRET_ACCESS_KEY", "another")
            ckpt.save(2).wait()
    assert sk.read(f"{bucket}/one")["x"].sum() == sk.read(f"{bucket}/run")["x"].sum() == 2**23

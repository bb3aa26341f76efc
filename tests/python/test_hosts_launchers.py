"""Real mpirun and torchrun jobs on three hosts, some of which are lost."""

import os
import random
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from buckets import SECRET
from hosts import Cluster, wait_until
from jobs import BIN, ROOT
from launchers import JOB, Job

import shardkeep as sk

KILLS = int(os.environ.get("SHARDKEEP_KILLS", 4))
FOREVER = 10**9


@pytest.fixture
def cluster():
    with Cluster(".") as cluster:
        yield cluster


def four_ranks(cluster, **variables):
    return Job(dict(zip(cluster.hosts, [2, 1, 1], strict=True)), **variables)


@pytest.mark.parametrize("launcher", ["mpirun", "torchrun"])
def test_every_call_works_across_hosts(cluster, launcher):
    job = getattr(four_ranks(cluster), launcher)("exchange").succeed()
    assert sorted(it[1] for it in job.events("exchanged")) == ["node0", "node0", "node1", "node2"]
    assert [it[2] for it in job.events("refused")] == ["True"] * 4
    assert Path("disk0/one/manifest.pb").exists() and not Path("disk1/one").exists()


def test_the_command_shares_its_work_across_hosts(cluster):
    sk.save({"weight": np.arange(3e6).reshape(1000, -1)}, "served/one")
    for line in ["reshard served/one served/six --world-size 6", "diff served/one served/six"]:
        four_ranks(cluster).mpirun(*line.split(), program=[BIN / "shardkeep"]).succeed()
        assert len(set(said := Path("output").read_text().splitlines())) == len(said) > 0
    assert sk.read("served/six")["weight"].sum() == 3e6 * (3e6 - 1) / 2


@pytest.mark.parametrize(
    ("launcher", "lost"), [("mpirun", 2), ("mpirun", 0), ("torchrun", 0)], ids=str
)
def test_a_job_that_lost_a_host_resumes_on_the_others_with_the_same_bits(cluster, launcher, lost):
    """With STATE, it runs on that file's tensors."""
    timeout = 30 if "STATE" in os.environ else 4
    job = getattr(four_ranks(cluster, TIMEOUT=timeout), launcher)("train", "served/run", FOREVER)
    job.wait_for("durable", 8)
    (gone := cluster.hosts[lost]).vanish()
    others = [it for it in cluster.hosts if it is not gone]
    ranks = [int(it[-1]) for it in job.events("resumed") if it[1] != gone.name]
    job.wait_until(lambda: not any(it in host.processes() for host in others for it in ranks))
    assert {it[2] for it in job.events("failed")} == {"CommunicationError"}, job.story()
    durable = job.durable()
    job.kill()

    job = getattr(Job(dict(zip(others, [1, 2], strict=True))), launcher)
    resumed = job("train", "served/run", durable + 2).succeed().events("resumed")
    assert len(resumed) == 3 and {int(it[2]) for it in resumed} <= {durable, durable + 1}


def test_an_elastic_job_goes_from_two_hosts_to_three_and_back(cluster):
    variables = {"TIMEOUT": 4, "PAUSE": 0.2, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1}
    job = Job(dict.fromkeys(cluster.hosts, 1), **variables)

    def join(host):
        rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=node0:29400", "--rdzv-id=job"]
        patience = "--rdzv-conf=last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=5"
        flags = ["--nnodes=2:3", "--max-restarts=9", *rendezvous, patience]
        job.start(host, BIN / "torchrun", *flags, JOB, "train", "served/run", FOREVER)

    def go_on_with(size):
        durable, earlier = job.durable(), len(job.events("resumed"))

        def resumed():
            return [int(it[2]) for it in job.events("resumed")[earlier:] if int(it[3]) == size]

        start = job.wait_until(resumed)[0]
        assert start >= durable
        job.wait_until(lambda: job.durable() >= start + 2)

    join(cluster.hosts[0]), join(cluster.hosts[1])
    go_on_with(2)
    join(cluster.hosts[2])
    go_on_with(3)
    cluster.hosts[2].vanish()
    go_on_with(2)
    job.kill()


@pytest.fixture
def mount(cluster):
    for host in cluster.hosts:
        host.mount()
    return "mounted/run", {}


@pytest.fixture
def bucket_on_the_switch(cluster):
    server = cluster.switch.command(ROOT / "scripts/s3-server", "s3", 9000, cluster.address(99))
    variables = {
        "AWS_ENDPOINT_URL": "http://switch:9000",
        "AWS_ACCESS_KEY_ID": "test-key-id",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "eu-test-1",
        "AWS_CONFIG_FILE": os.devnull,
        "NO_PROXY": "*",
        "no_proxy": "*",
    }
    ask = cluster.hosts[0].command(BIN / "shardkeep", "ls", "s3://test.bucket/run")
    with subprocess.Popen(server) as process:
        try:
            options = {"env": os.environ | variables, "capture_output": True, "text": True}
            wait_until(lambda: "no checkpoint" in subprocess.run(ask, **options).stderr)
            yield "s3://test.bucket/run", variables
        finally:
            process.kill()


@pytest.mark.parametrize("store", ["mount", "bucket_on_the_switch"])
def test_ranks_that_are_killed_restart_on_any_hosts_with_all_that_was_durable(
    cluster, store, request
):
    (run, variables), seeded, durable = request.getfixturevalue(store), random.Random(17), 0
    for _ in range(KILLS + 1):
        placement = {it: seeded.randint(1, 2) for it in seeded.sample(cluster.hosts, 3)}
        job = Job(placement, **variables).mpirun("train", run, FOREVER)
        resumed = sorted(job.wait_for("resumed", sum(placement.values())))
        assert durable <= (start := int(resumed[0][2])) <= durable + 1
        # The job does little else than save, so nearly every moment is inside a save or a prune.
        job.wait_for("durable", seeded.choice([0, 1, 1, 1]))
        time.sleep(seeded.uniform(0, 0.3))
        for victim in seeded.choice([resumed, [seeded.choice(resumed)]]):
            os.kill(int(victim[-1]), signal.SIGKILL)
        time.sleep(seeded.uniform(0, 0.2))
        job.kill()
        assert {it[2] for it in job.events("failed")} <= {"CommunicationError"}, job.story()
        durable = max(start, job.durable())
    assert durable > 0

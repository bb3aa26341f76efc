"""Launchers, groups, absent ranks, Ctrl-C and exit."""

import gc
import os
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from jobs import ROOT, assert_same, execute, mpirun, run, script, torchrun
from setups import build

import shardkeep as sk

ROWS = """
    import sys
    import numpy as np
    import shardkeep as sk
    from mpi4py import MPI

    def rows(whole, comm=MPI.COMM_WORLD):
        mine = np.array_split(np.arange(len(whole)), comm.size)[comm.rank]
        return sk.Sharded(whole[mine], whole.shape, (mine[0], 0))
"""


def test_numpy_under_mpi_trades_checkpoints_with_torch():
    weights = run(
        3,
        lambda: (
            sk.save((job := build("fsdp2")).model, "torch")
            and job.model.embed.weight.full_tensor().detach()
        ),
    )[0]
    code = """
    state = {"embed.weight": rows(np.zeros((11, 5), "f4")), "rng": np.random.default_rng(0)}
    sk.load(state, "torch", only="embed")
    state["embed.weight"].local += 1
    sk.async_save(state, "numpy")
    half = MPI.COMM_WORLD.Split(MPI.COMM_WORLD.rank % 2)
    whole = np.arange(12).reshape(4, 3) * (MPI.COMM_WORLD.rank % 2)
    assert (sk.all_gather({"x": rows(whole, half)}, group=half)["x"] == whole).all()
    assert "torch" not in sys.modules
    """
    mpirun(4, ROWS + code)

    def load():
        sk.load(model := build("fsdp2").model, "numpy", only="embed")
        return model.embed.weight.full_tensor().detach()

    assert_same(run(2, load)[0], weights + 1)


def test_an_mpi_rank_that_raises_ends_the_job():
    code = """
    sk.save({"x": rows(np.ones((4, 3)))}, "first")
    assert MPI.COMM_WORLD.rank == 0, "its own trouble"
    sk.save({"x": rows(np.ones((4, 3)))}, "second")
    """
    assert "rank 1 left the job" in mpirun(2, ROWS + code, status=1).stderr


def test_under_torchrun_a_save_outlives_the_process_group():
    code = """
    import torch, torch.distributed as dist
    import shardkeep as sk

    # As with NCCL on the host, this backend cannot carry the ranks' messages.
    dist.init_process_group("cuda:gloo")
    rank = dist.get_rank()
    sk.async_save({"x": sk.Sharded(torch.full([2**22], rank), [2**23], [rank * 2**22])}, "ckpt")
    dist.destroy_process_group()
    """
    torchrun(2, script(code))
    assert sk.read("ckpt")["x"].sum() == 2**22


@pytest.mark.parametrize(
    ("launcher", "words"),
    [
        ({"RANK": "0", "WORLD_SIZE": "2"}, "call `init_process_group` first"),
        ({"OMPI_COMM_WORLD_SIZE": "2"}, "install mpi4py"),
    ],
)
def test_launched_ranks_that_cannot_meet_do_not_save_alone(launcher, words):
    code = """
    import sys
    import shardkeep as sk
    sys.modules["mpi4py"] = None
    sk.save({"x": 1}, "alone", group="solo")
    sk.save({"x": 1}, "ckpt")
    """
    assert (
        words in execute(sys.executable, script(code), env=os.environ | launcher, status=1).stderr
    )
    assert os.path.exists("alone") and not os.path.exists("ckpt")


def test_a_rank_that_never_comes_is_named():
    def save():
        if dist.get_rank() != 2:
            with pytest.raises(sk.CommunicationError, match="rank 2 was silent for 1s"):
                sk.save({"x": 1}, "ckpt", timeout=1)
        dist.barrier()
        sk.save({"x": 1}, "ckpt")

    run(3, save)


def test_a_killed_rank_is_named_without_waiting_for_the_timeout():
    def save():
        sk.save({"x": 1}, "ckpt")
        if dist.get_rank() == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(sk.CommunicationError, match="rank 2 has died"):
            sk.save({"x": 2}, "ckpt", timeout=float("inf"))

    run(4, save, may_die=[2])
    assert sk.read("ckpt") == {"x": 1}


def test_ctrl_c_ends_a_wait_and_the_next_call_works():
    def save():
        sk.save({"x": 1}, "ckpt")
        if dist.get_rank() == 0:
            # The timer is a Python thread, so it fires only because the GIL is released.
            threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
            with pytest.raises(KeyboardInterrupt):
                sk.save({"x": 2}, "ckpt")
        dist.barrier()
        if dist.get_rank() == 1:
            with pytest.raises(sk.CommunicationError, match="rank 0 was interrupted"):
                sk.save({"x": 2}, "ckpt")
        assert sk.read("ckpt") == {"x": 1}
        sk.save({"x": 3}, "ckpt")

    run(2, save)
    assert sk.read("ckpt") == {"x": 3}


def test_ctrl_c_in_a_first_call_fails_the_others_and_leaves_the_store_free():
    def save():
        if dist.get_rank() == 1:
            threading.Timer(1, os.kill, [os.getpid(), signal.SIGINT]).start()
            with pytest.raises(KeyboardInterrupt):
                sk.save({"x": 1}, "ckpt")
            Path("interrupted").touch()
        else:
            while dist.get_rank() == 2 and not os.path.exists("interrupted"):
                time.sleep(0.01)
            with pytest.raises(sk.CommunicationError, match="rank 1 was interrupted"):
                sk.save({"x": 1}, "ckpt")
        dist.barrier(dist.new_group())
        sk.save({"x": 2}, "ckpt")

    run(3, save)


@pytest.mark.parametrize("wait", ["pending", "step", "save"])
def test_ctrl_c_leaves_a_background_save_running(wait):
    def save():
        with sk.Checkpointer("run", {"x": 1}) as ckpt:
            ckpt.save(0).wait()
            ckpt.step(1)
            if dist.get_rank() == 1:
                dist.barrier()
            ckpt.step(2)
            pending = ckpt.save(2)
            if dist.get_rank() == 0:
                threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
                waits = {
                    "pending": pending.wait,
                    "step": lambda: ckpt.step(3),
                    "save": lambda: ckpt.save(3),
                }
                with pytest.raises(KeyboardInterrupt):
                    waits[wait]()
                dist.barrier()
        return pending.wait().step

    assert run(2, save) == [2, 2]


@pytest.mark.parametrize(
    ("ending", "status"), [("pass", 0), ("raise KeyboardInterrupt", -2), ("sys.exit(3)", 3)]
)
def test_a_save_in_flight_finishes_at_exit(ending, status):
    code = f"""
    import sys
    import numpy as np
    import shardkeep as sk
    ckpt = sk.Checkpointer("run", {{"x": np.ones(2**24)}}, every_steps=1)
    ckpt.step(1)
    {ending}
    """
    execute(sys.executable, script(code), status=status)
    assert sk.read("run")["x"].sum() == 2**24


def test_a_save_in_flight_finishes_in_a_forked_child():
    def save():
        time.sleep(0.3 * dist.get_rank())
        sk.async_save({"x": np.ones(2**22)}, "ckpt")

    run(2, save)
    assert sk.read("ckpt")["x"].sum() == 2**22


def test_a_failure_that_nobody_saw_fails_the_process():
    code = "import shardkeep as sk; sk.async_save({'x': 1}, '/dev/null/ckpt')"
    assert "failed in the background" in execute(sys.executable, "-c", code, status=1).stderr


def test_a_call_from_inside_another_is_an_error_and_no_deadlock():
    class Nested:
        def state_dict(self):
            return sk.gather({})

        def load_state_dict(self, _):
            pass

    with pytest.raises(sk.InvalidError, match="another call is in progress"):
        sk.save({"nested": Nested()}, "ckpt")


def test_a_new_process_group_gets_a_new_connection():
    def save():
        rank = dist.get_rank()
        sk.save({"rank": sk.PerRank(rank)}, "before")
        dist.destroy_process_group()
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=1 - rank, world_size=2)
        sk.save({"rank": sk.PerRank(torch.tensor(rank))}, "after")

    run(2, save)
    assert sk.read("after")["rank"] == {0: 1, 1: 0}


@pytest.mark.parametrize("is_declared", [False, True])
def test_a_host_reads_replicas_from_storage_once(is_declared):
    def from_storage():
        return int(Path("/proc/self/io").read_text().split("read_bytes: ")[1].split()[0])

    def job(folder):
        weight = torch.zeros(3000, 4000)
        layout = sk.Layout.on({"dp": 3})
        before = from_storage()
        sk.load(
            {"w": sk.Sharded(weight, weight.shape, layout=layout) if is_declared else weight},
            folder,
        )
        assert weight.eq(1).all()
        return from_storage() - before

    # The system's temporary folder may be in memory.
    with tempfile.TemporaryDirectory(dir=ROOT / "target") as folder:
        size = sk.save({"w": torch.ones(3000, 4000)}, folder, compression="none").stored_bytes
        for path in Path(folder).iterdir():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        assert 0.9 * size < sum(run(3, job, folder)) < 1.5 * size


def test_the_garbage_collector_runs_after_a_call_and_in_a_worker_that_it_forked():
    class Forking:
        def state_dict(self):
            if (child := os.fork()) == 0:
                os._exit(gc.isenabled())
            return {"collects": os.waitpid(child, 0)[1] != 0}

        load_state_dict = print

    def job():
        sk.save({"worker": Forking()}, "ckpt")
        assert gc.isenabled() and sk.read("ckpt") == {"worker": {"collects": True}}
        gc.disable()
        sk.save({"worker": Forking()}, "ckpt")
        assert not gc.isenabled() and sk.read("ckpt") == {"worker": {"collects": False}}

    run(1, job)


def test_too_old_a_torch_is_named_and_states_without_it_still_work():
    code = """
        import importlib, numpy, pytest, torch
        torch.__version__ = "2.4.1+cu121"
        import shardkeep as sk

        words = "needs torch 2.5.1 or later, and this is torch 2.4.1"
        sk.save({"x": numpy.ones(2)}, "ckpt")
        for call in sk.save, sk.load:
            with pytest.raises(sk.InvalidError, match=words):
                call({"x": torch.nn.Linear(1, 1)}, "ckpt")
        for module in "shardkeep.torch", "shardkeep.dcp":
            with pytest.raises(ImportError, match=words):
                importlib.import_module(module)
    """
    execute(sys.executable, script(code))

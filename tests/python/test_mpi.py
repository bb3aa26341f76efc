"""Python ranks over the job's own MPI, whichever library and launcher that is."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
from jobs import BIN, ROOT, execute, script

import shardkeep as sk

MPICH = ROOT / "target/mpich"
START = """
    import os, sys, time
    import numpy as np
    import shardkeep as sk
    from mpi4py import MPI

    comm, whole = MPI.COMM_WORLD, np.arange(3e6).reshape(3, -1)
    rows = {"w": sk.Sharded(whole[comm.rank : comm.rank + 1].copy(), whole.shape, (comm.rank, 0))}

    def sockets():
        links = [os.readlink(it) for it in os.scandir("/proc/self/fd") if os.path.exists(it)]
        return {it for it in links if it.startswith("socket")}
"""
# As under HPE's PALS, which tells a process its rank and not the size of the job.
WITHOUT_SIZE = ["env", "-u", "OMPI_COMM_WORLD_SIZE", "-u", "PMI_SIZE"]


@pytest.fixture(params=["Open MPI", "MPICH"])
def mpirun(request, monkeypatch):
    """Runs a command on three ranks."""
    launcher = ROOT / "scripts/mpirun"
    if request.param == "MPICH":
        launcher = MPICH / "bin/mpiexec"
        monkeypatch.setenv("MPI4PY_LIBMPI", str(MPICH / "lib/libmpi.so.12"))
        monkeypatch.setenv("LD_LIBRARY_PATH", str(MPICH / "lib"))
        monkeypatch.setenv("FI_PROVIDER", "tcp")
        monkeypatch.setenv("FI_TCP_IFACE", "lo")
        monkeypatch.setenv("UCX_TLS", "self,sm")
    monkeypatch.setenv("VENDOR", request.param)
    return lambda *words, **options: execute(launcher, "-n", 3, *words, timeout=120, **options)


def python(code):
    return sys.executable, script(code)


def test_ranks_open_no_socket_and_leave_the_jobs_messages_alone(mpirun):
    code = """
    assert MPI.get_vendor()[0] == os.environ["VENDOR"]
    comm.alltoall([whole] * 3)
    before, awaited = sockets(), comm.irecv()
    pending = sk.async_save(rows, "ckpt")
    assert comm.allreduce(1) == 3 and not pending.wait().notes
    gathered = sk.gather(rows, root=2)
    assert comm.rank != 2 or (gathered["w"] == whole).all()
    rows["w"].local[:] = 0
    sk.scatter(gathered, rows, root=2)
    assert (rows["w"].local == whole[comm.rank]).all()
    assert sockets() <= before and not awaited.test()[0]
    comm.Barrier()
    comm.send("the job's own", (comm.rank + 1) % 3)
    assert awaited.wait() == "the job's own"
    """
    assert mpirun(*python(START + code)).stderr == ""
    assert sk.read("ckpt")["w"].sum() == 3e6 * (3e6 - 1) / 2


@pytest.mark.parametrize("ending", ["pass", "MPI.Finalize()"])
def test_mpi_does_not_end_before_a_background_save(mpirun, ending):
    code = f"""
    sk.save(rows, "first")
    time.sleep(0.3 * comm.rank)
    sk.async_save(rows, "ckpt")
    {ending}
    """
    mpirun(*python(START + code))
    assert sk.read("ckpt")["w"].sum() == 3e6 * (3e6 - 1) / 2


def test_a_low_thread_level_falls_back_to_tcp_and_says_so(mpirun):
    code = """
    sk.save(rows, "first")
    # This would deadlock if rank 0's save were not in the background.
    pending = comm.rank == 0 and sk.async_save(rows, "ckpt")
    comm.Barrier()
    (pending or sk.async_save(rows, "ckpt")).wait()
    """
    said = mpirun("env", "MPI4PY_RC_THREAD_LEVEL=funneled", *python(START + code)).stderr
    assert said.count("MPI_THREAD_MULTIPLE") == 1 and "fall back to TCP" in said
    assert sk.read("ckpt")["w"].shape == (3, 10**6)


def test_a_rank_that_is_late_for_the_first_call_or_a_later_one_costs_only_that_call(mpirun):
    code = """
    for name in "ab":
        try:
            if comm.rank != 2:
                sk.save(rows, "never", timeout=0.5)
        except sk.CommunicationError as error:
            print(error, flush=True)
        comm.Barrier()
        try:
            if comm.rank == 2 and name == "b":
                sk.save(rows, "never", timeout=0.5)
        except sk.CommunicationError:
            pass
        sk.save(rows, name)
    """
    said = mpirun(*python(START + code)).stdout
    assert (said.count("some rank was silent"), said.count("rank 2 was silent")) == (2, 2)
    assert sorted(os.listdir()) == ["a", "b", "job.py"]


def test_a_reconnection_that_a_rank_misses_leaves_the_jobs_collectives_alone(mpirun):
    code = """
    sk.save(rows, "first")
    for _ in range(2 if comm.rank != 2 else 0):
        with pytest.raises(sk.CommunicationError):
            sk.save(rows, "never", timeout=0.5)
    comm.Iallreduce(MPI.IN_PLACE, total := np.array([comm.rank + 10])).Wait()
    assert total == 33 and comm.Dup().size == 3
    """
    mpirun(*python(f"{START}    import pytest{code}"))


@pytest.mark.parametrize(
    "ending",
    [
        "sk.save(rows, 'second', timeout=1)",
        "sk.async_save(rows, 'second', timeout=1)",
        "try: sk.save(rows, 'second', timeout=1)\n    finally: MPI.Finalize()",
    ],
    ids=["uncaught", "unseen", "finalized"],
)
def test_a_stuck_rank_does_not_keep_the_job_from_ending(mpirun, ending):
    code = f"""
    sk.save(rows, "first")
    if comm.rank == 1:
        time.sleep(600)
    {ending}
    """
    assert "rank 1 was silent" in mpirun(*python(START + code), status=1).stderr


def test_a_checkpointer_may_close_after_mpi_has_ended(mpirun):
    code = """
    with sk.Checkpointer("run", rows, every_steps=1) as ckpt:
        ckpt.step(1), ckpt.step(2)
        MPI.Finalize()
    """
    mpirun(*python(START + code))
    assert [it.step for it in sk.ls("run")] == [1, 2]


def test_the_command_in_a_ranks_child_asks_for_alone(mpirun):
    code = """
    sk.save(rows, "ckpt")
    if comm.rank == 0:
        line = f"{sys.executable} -m shardkeep verify ckpt"
        assert (os.system(line) >> 8, os.system(f"{line} --alone")) == (2, 0)
    sk.save(rows, "ckpt")
    """
    assert "so pass --alone" in mpirun(*python(START + code)).stderr


@pytest.mark.parametrize("first_line", ["pass", "from mpi4py import MPI"])
def test_ranks_are_one_job_under_a_launcher_that_gives_no_size(first_line):
    code = f"""
    {first_line}
    import os, shardkeep as sk
    sk.save({{"rank": sk.PerRank(int(os.environ["PMIX_RANK"]))}}, "ckpt")
    """
    launcher = [ROOT / "scripts/mpirun", "-n", 3, *WITHOUT_SIZE]
    execute(*launcher, *python(code))
    assert sk.read("ckpt")["rank"] == {0: 0, 1: 1, 2: 2}
    assert execute(*launcher, BIN / "shardkeep", "verify", "ckpt").stdout.count("ckpt") == 1


@pytest.mark.parametrize("rank", "01")
def test_without_mpi4py_such_ranks_do_not_work_alone(rank):
    Path("mpi4py.py").write_text("raise ImportError")
    options = {"env": os.environ | {"PALS_RANKID": rank, "PYTHONPATH": "."}}
    code = "import shardkeep as sk; sk.save({'x': 1}, 'ckpt')"
    assert "install mpi4py" in execute(sys.executable, "-c", code, status=1, **options).stderr
    assert "--alone" in execute(BIN / "shardkeep", "ls", "ckpt", status=2, **options).stderr
    assert not os.path.exists("ckpt")


def test_the_command_shares_its_work_and_reports_an_error_once(mpirun):
    sk.save({"w": np.arange(3e6)}, "one")
    assert mpirun(BIN / "shardkeep", "reshard", "one", "five", "--world-size=5").stdout
    execute(BIN / "shardkeep", "diff", "one", "five")
    assert mpirun(BIN / "shardkeep", "verify", "none", status=2).stderr.count("no checkpoint") == 1


def test_a_child_of_a_process_that_started_mpi_by_itself_runs_alone():
    code = f"""
    import subprocess, shardkeep as sk
    from mpi4py import MPI
    sk.save({{"x": 1}}, "ckpt")
    subprocess.run([{str(BIN / "shardkeep")!r}, "verify", "ckpt"], check=True)
    """
    execute(*python(code), env=os.environ | {"OMPI_MCA_btl": "self"}, timeout=60)


def test_the_command_does_not_wait_for_ever_for_ranks_that_never_run_it():
    line = f'[ "$PMIX_RANK" = 0 ] && exec {BIN}/shardkeep verify ckpt --timeout 1; exec sleep 99'
    said = execute(ROOT / "scripts/mpirun", "-n", 2, "sh", "-c", line, status=2).stderr
    assert "the other ranks did not come" in said and "--alone" in said

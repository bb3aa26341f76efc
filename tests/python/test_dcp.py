"""shardkeep as DCP's storage, against DCP's own."""

import copy
import gc
import os
import subprocess
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from jobs import BIN, assert_same, execute, run
from setups import SETUPS, build, fully_shard
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_loader import _load_state_dict_from_keys
from torch.distributed.device_mesh import init_device_mesh

import shardkeep as sk
from shardkeep.dcp import StorageReader, StorageWriter

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


class App:
    """As in DCP's tutorial."""

    def __init__(self, job):
        self.job = job

    def state_dict(self):
        model, optim = get_state_dict(self.job.model, self.job.optimizer)
        return {"model": model, "optim": optim}

    def load_state_dict(self, state):
        set_state_dict(
            self.job.model,
            self.job.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optim"],
        )


def refuse(*_, **__):
    raise AssertionError("a pickle was loaded")


@pytest.mark.parametrize(
    ("source", "target"), [("fsdp2-tp", "fsdp2"), ("ddp", "hsdp"), ("fsdp1", "tp")]
)
def test_one_argument_changes_the_storage_and_nothing_else(source, target):
    def save():
        job = build(source, steps=2)
        state = {"app": App(job), "step": 2, "tags": {"best": (1, "a")}}
        dcp.save(state, checkpoint_id="theirs")
        dcp.save(state, storage_writer=StorageWriter("ours"))
        expected = job.whole()
        # DCP's own staging cannot copy FSDP1's sharded tensors.
        later = dcp.save if source == "fsdp1" else lambda *a, **k: dcp.async_save(*a, **k).result()
        later(state, checkpoint_id="async", storage_writer=StorageWriter())
        return expected

    def load(**storage):
        job = build(target, seed=1)
        dcp.load(state := {"app": App(job), "step": 0, "tags": {"best": None}}, **storage)
        return job.whole(), state["step"], state["tags"], job.optimizer.state_dict()["param_groups"]

    def load_all():
        theirs, torch.load = load(checkpoint_id="theirs"), refuse
        assert_same(load(storage_reader=StorageReader("ours")), theirs)
        assert_same(load(storage_reader=StorageReader(), checkpoint_id="async"), theirs)
        # The same checkpoint fills a plain model and optimizer, and DCP's kind of object.
        sk.load((job := build(target, seed=1)).state, "ours", subtree="app")
        assert_same(job.whole(), theirs[0])
        sk.load({"app": App(job := build(target, seed=1))}, "ours", only="app")
        assert_same(job.whole(), theirs[0])
        return theirs[0]

    assert_same(run(SETUPS[source][0], save)[0], run(SETUPS[target][0], load_all)[0])
    execute(BIN / "shardkeep", "verify", "ours")
    execute(BIN / "shardkeep", "diff", "ours", "async")


def test_the_reader_takes_part_of_any_checkpoint_of_ours():
    saved = build("plain", steps=1)
    sk.save({**saved.state, "pair": (torch.ones(2), 3)}, "ckpt")
    state = {"model": build("plain", seed=1).model, "pair": (torch.zeros(2), 0)}
    dcp.load(state, storage_reader=StorageReader("ckpt"))
    assert_same(
        (state["model"].state_dict(), state["pair"]), (saved.model.state_dict(), (torch.ones(2), 3))
    )
    found = _load_state_dict_from_keys({"model"}, storage_reader=StorageReader("ckpt"))
    assert_same(found, {"model": dict(saved.model.state_dict())})


def test_damage_dtypes_and_unstorable_values_are_errors(tmp_path):
    with pytest.raises(dcp.CheckpointException, match="x: its object cannot be stored"):
        dcp.save({"x": object()}, storage_writer=StorageWriter("ckpt"))
    dcp.save({"x": torch.ones(9)}, storage_writer=StorageWriter("ckpt"))
    with pytest.raises(dcp.CheckpointException, match="turn `cast` on"):
        dcp.load(state := {"x": torch.zeros(9).half()}, storage_reader=StorageReader("ckpt"))
    dcp.load(state, storage_reader=StorageReader("ckpt", cast=True))
    assert state["x"].sum() == 9
    data = next(tmp_path.glob("ckpt/*.data"))
    data.write_bytes(b"\1" + data.read_bytes()[1:])
    with pytest.raises(dcp.CheckpointException, match="checksum"):
        dcp.load({"x": torch.zeros(9)}, storage_reader=StorageReader("ckpt"))


def test_the_writer_finds_dcps_group_by_itself():
    def save():
        pair, rank = dist.new_group([1, 2]), dist.get_rank()
        dcp.save({"x": rank}, storage_writer=StorageWriter(f"alone-{rank}"), no_dist=True)
        dcp.save({"x": 7}, storage_writer=StorageWriter("all"), use_collectives=False)
        if rank:
            dcp.save(
                {"x": torch.tensor(rank)}, storage_writer=StorageWriter("pair"), process_group=pair
            )

    run(3, save)
    assert [sk.read(it)["x"] for it in ("alone-2", "all", "pair")] == [2, 7, {0: 1, 1: 2}]


def test_planners_that_transform_tensors_are_obeyed():
    class Doubling(dcp.DefaultSavePlanner):
        def transform_object(self, item, value):
            return value * 2

    class Halving(dcp.DefaultLoadPlanner):
        def resolve_tensor(self, item):
            return torch.empty_like(super().resolve_tensor(item))

        def commit_tensor(self, item, tensor):
            super().resolve_tensor(item).copy_(tensor / 2)

    def there_and_back():
        job, fresh = build("fsdp2", steps=1), build("fsdp2", seed=1, steps=1)
        dcp.save({"model": job.model}, storage_writer=StorageWriter("ckpt"), planner=Doubling())
        dcp.load({"model": fresh.model}, storage_reader=StorageReader("ckpt"), planner=Halving())
        assert_same(fresh.whole()[0], expected := copy.deepcopy(job.whole()[0]))
        return expected

    expected = run(3, there_and_back)[0]
    assert_same(sk.read("ckpt")["model"], {name: it * 2 for name, it in expected.items()})


@pytest.mark.parametrize("use_collectives", [True, False])
def test_without_overwrite_a_checkpoint_is_refused_as_in_dcp(use_collectives):
    def save(writer, path, value, **settings):
        tuned = writer(path, thread_count=2, sync_files=True, **settings)
        dcp.save({"x": value}, storage_writer=tuned, use_collectives=use_collectives)

    def job():
        refusal = dcp.CheckpointException if use_collectives else RuntimeError
        for writer, path in (dcp.FileSystemWriter, "theirs"), (StorageWriter, "ours"):
            save(writer, path, 1, overwrite=False)
            for second in writer, StorageWriter:
                with pytest.raises(refusal, match="Checkpoint already exists"):
                    save(second, path, 2, overwrite=False)
        assert sk.read("ours") == {"x": 1}
        save(StorageWriter, "ours", 3)

    run(2, job)
    assert sk.read("ours") == {"x": 3}


@pytest.mark.parametrize(
    "storage", [(dcp.FileSystemWriter, dcp.FileSystemReader), (StorageWriter, StorageReader)]
)
def test_storage_meta_is_as_in_dcp(storage):
    class Planner(dcp.DefaultSavePlanner):
        def set_up_planner(self, state_dict, storage_meta=None, is_coordinator=False):
            self.given = storage_meta
            super().set_up_planner(state_dict, storage_meta, is_coordinator)

    writer, planner = storage[0]("first"), Planner()
    dcp.save({"x": torch.ones(1)}, storage_writer=writer, planner=planner)
    reader = storage[1](Path("first").rename("moved"))
    meta = reader.read_metadata().storage_meta
    assert (meta.checkpoint_id, meta.save_id) == (Path("first"), writer.save_id)
    assert (meta.load_id, meta.modules) == (reader.load_id, [])
    assert planner.given == writer.storage_meta() and planner.given.save_id == meta.save_id
    writer.reset("second"), reader.reset("second")
    assert writer.path == reader.path == Path("second")
    assert writer.save_id != meta.save_id and reader.load_id != meta.load_id


def test_any_other_save_has_a_save_id_of_its_own():
    ids = set()
    for _ in range(2):
        sk.save({"x": 1}, "ckpt")
        ids |= {StorageReader("ckpt").read_metadata().storage_meta.save_id for _ in range(2)}
    assert len(ids) == 2 and all(ids)


def test_the_marker_is_ours_and_only_beside_a_committed_checkpoint():
    def command(line, status=0):
        return execute(BIN / "shardkeep", *line.split(), status=status)

    with pytest.raises(dcp.CheckpointException):
        dcp.save({"x": object()}, storage_writer=StorageWriter("run/step-1"))
    assert not Path("run/step-1/.metadata").exists()
    for step in 1, 1, 2:
        dcp.save({"x": torch.ones(2) * step}, storage_writer=StorageWriter(f"run/step-{step}"))
    with pytest.raises(ImportError, match="pass shardkeep's StorageReader"):
        dcp.FileSystemReader("run/step-2").read_metadata()
    command("reshard run/step-2/.metadata other/step-2 --world-size 2")
    assert Path("other/step-2/.metadata").exists()
    assert "has a checkpoint" in command("export run other/step-2 --overwrite", 2).stderr
    command("export run out")
    assert b"save_id" not in Path("out/model.safetensors").read_bytes()
    command("prune run --keep-last 1")
    assert os.listdir("run") == ["step-2"]
    for file in Path("run/step-2").glob("[!.]*"):
        file.unlink()
    assert "it has no manifest.pb" in command("import run/step-2 back", 2).stderr
    command("import other run/step-2")
    assert_same(sk.read("run"), {"x": torch.ones(2) * 2})


def test_dcps_own_files_are_left_and_noted(caplog):
    dcp.save({"x": 1}, checkpoint_id="run/step-1")
    theirs = {it: it.read_bytes() for it in Path("run/step-1").iterdir()}
    for step in 1, 2:
        dcp.save({"x": 2}, storage_writer=StorageWriter(f"run/step-{step}"))
    assert caplog.text.count("also holds an older checkpoint of DCP's") == 1
    assert sk.read("run/step-1") == {"x": 2}
    execute(BIN / "shardkeep", "prune", "run", "--keep-last", 1)
    assert {it: it.read_bytes() for it in Path("run/step-1").iterdir()} == theirs


def test_the_marker_and_overwrite_work_in_a_bucket(bucket, caplog):
    def has_marker(step):
        # Only the marker makes that name stand for its checkpoint.
        words = [BIN / "shardkeep", "inspect", f"{bucket}/step-{step}/.metadata"]
        return subprocess.run(words, capture_output=True).returncode == 0

    for step in 1, 2, 2:
        dcp.save({"x": step}, storage_writer=StorageWriter(f"{bucket}/step-{step}"))
    assert has_marker(1) and has_marker(2) and "DCP's" not in caplog.text
    with pytest.raises(dcp.CheckpointException, match="Checkpoint already exists"):
        dcp.save({"x": 0}, storage_writer=StorageWriter(f"{bucket}/step-2", overwrite=False))
    assert StorageReader(bucket).read_metadata().storage_meta.checkpoint_id == f"{bucket}/step-2"
    execute(BIN / "shardkeep", "prune", bucket, "--keep-last", 1)
    sk.save({"x": 1}, f"{bucket}/step-1")
    assert not has_marker(1)


@pytest.mark.parametrize("mode", ["disabled", "async"])
def test_torchtitan_keeps_its_newest_checkpoints_and_resumes_exactly(mode, monkeypatch):
    from torchtitan.components.checkpointer import CheckpointManager
    from torchtitan.components.optim import LRSchedulersContainer, OptimizersContainer
    from torchtitan.components.optim.optimizer import AdamW

    def pass_ours(call, keyword, storage):
        real = getattr(dcp, call)
        monkeypatch.setattr(dcp, call, lambda state, **k: real(state, **k | {keyword: storage()}))

    # Its manager takes no storage, so a job passes ours where it calls DCP.
    pass_ours("save", "storage_writer", StorageWriter)
    pass_ours("async_save", "storage_writer", StorageWriter)
    pass_ours("load", "storage_reader", StorageReader)

    def train(folder, last, seed):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Linear(6, 2))
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
        config = OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*")])
        optimizers = config.build(model_parts=[model])
        schedule = LRSchedulersContainer.Config(warmup_steps=4)
        schedulers = schedule.build(optimizers=optimizers, training_steps=9)
        config = CheckpointManager.Config(
            folder=folder, interval=1, keep_latest_k=3, async_mode=mode
        )
        manager = config.build(
            model_parts=[model],
            optimizers=optimizers,
            lr_schedulers=schedulers,
            ema=None,
            extra_states={},
            sd_adapter=None,
        )
        manager.load()
        start = schedulers.state_dict()["last_epoch"]
        for step in range(start + 1, last + 1):
            model(torch.full((1, 4), float(step))).square().sum().backward()
            optimizers.step(), schedulers.step(), optimizers.zero_grad()
            manager.save(step)
        manager.close()
        return start, [it.full_tensor().detach() for it in model.parameters()]

    def job():
        # It collects garbage after every save, which is slow over all that torch has imported.
        gc.freeze()
        train("stopped", 4, 0)
        assert sorted(os.listdir("stopped")) == ["step-2", "step-3", "step-4"] or dist.get_rank()
        assert_same(train("stopped", 6, 1), (4, train("straight", 6, 0)[1]))

    run(2, job)
    assert [it.step for it in sk.ls("stopped")] == [4, 5, 6]

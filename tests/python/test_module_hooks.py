"""A load honours a module's own loading: its hooks, its versions, and what it does not take."""

import copy

import pytest
import torch
import torch.distributed as dist
from jobs import BIN, assert_same, execute, run
from oracle import Job, compare
from setups import fully_shard
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.utils import parametrizations

import shardkeep as sk


def command(*words):
    execute(BIN / "shardkeep", *words)


class First(nn.Module):
    def __init__(self):
        super().__init__()
        self.level = nn.Parameter(torch.full((2,), 1.5))


class Second(First):
    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 0) < 2:
            state[prefix + "level"] -= 1
        super()._load_from_state_dict(state, prefix, metadata, *rest)


class Holder:
    def __init__(self, model):
        self.model = model

    def state_dict(self):
        return {"model": self.model.state_dict()}

    def load_state_dict(self, state):
        self.model.load_state_dict(state["model"])


def through_a_state_dict(model):
    sk.load({"model": (state := model.state_dict())}, "ckpt")
    model.load_state_dict(state)


LOADS = {
    "module": lambda it: sk.load({"model": it}, "ckpt"),
    "wrapped": lambda it: sk.load({"model": nn.Sequential(checkpoint_wrapper(it[0]))}, "ckpt"),
    "subtree": lambda it: sk.load(it[0], "ckpt", subtree="model.0"),
    "renamed": lambda it: sk.load({"new": it[0]}, "ckpt", rename={"model.0": "new"}),
    "in an object": lambda it: sk.load(Holder(it), "ckpt"),
    "state dict": through_a_state_dict,
    "read": lambda it: it.load_state_dict(sk.read("ckpt")["model"]),
}


@pytest.mark.parametrize("load", LOADS)
@pytest.mark.parametrize("how", ["module", "state dict", "import"])
@pytest.mark.parametrize(("saved", "expected"), [(First, 0.5), (Second, 1.5)])
def test_a_hook_gets_the_saved_version(saved, expected, how, load):
    model = nn.Sequential(saved())
    if how == "import":
        torch.save({"model": model.state_dict()}, "old.pt")
        command("import", "old.pt", "ckpt")
    else:
        sk.save({"model": model if how == "module" else model.state_dict()}, "ckpt")
    (loaded := nn.Sequential(Second()))[0].level.data.zero_()
    LOADS[load](loaded)
    assert loaded[0].level.tolist() == [expected] * 2


def test_a_module_that_is_not_loaded_is_not_converted():
    sk.save({"model": nn.Sequential(First(), First())}, "ckpt")
    sk.load({"model": (model := nn.Sequential(Second(), Second()))}, "ckpt", only="model.1")
    assert [it.level[0].item() for it in model] == [1.5, 0.5]


def test_versions_reach_the_hooks_of_a_sharded_model():
    def load():
        mesh = init_device_mesh("cpu", (2,))
        sk.load({"model": (model := fully_shard(nn.Sequential(Second()), mesh=mesh))}, "ckpt")
        return model[0].level.full_tensor().tolist()

    sk.save({"model": nn.Sequential(First())}, "ckpt")
    assert run(2, load) == [[0.5, 0.5]] * 2


def test_an_old_batch_norm_gets_its_count_from_torch():
    state = nn.BatchNorm1d(2).state_dict()
    del state["num_batches_tracked"]
    state._metadata[""]["version"], state["weight"] = 1, torch.rand(2)
    sk.save({"norm": state}, "ckpt")
    assert sk.load({"norm": (norm := nn.BatchNorm1d(2))}, "ckpt").missing == []
    assert torch.equal(norm.weight, state["weight"])


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_old_weight_norm_loads_into_the_parametrization_on_each_pipeline_stage():
    def stage(norm, names):
        return nn.ModuleDict({it: norm(nn.Linear(3, 2)) for it in names})

    def load(path):
        model = stage(parametrizations.weight_norm, "ab"[dist.get_rank()])
        # With a hook at its root, a stage must still not be given the other's entries.
        sk.load({"model": hooked(model) if path == "new" else model}, path)
        return next(iter(model.values()))(x).detach()

    old, x = stage(nn.utils.weight_norm, "ab"), torch.rand(3)
    sk.save({"model": old}, "old")
    sk.load({"model": (new := stage(parametrizations.weight_norm, "ab"))}, "old")
    sk.save({"model": new}, "new")
    for path in ("old", "new"):
        assert_same(run(2, load, path), [it(x).detach() for it in old.values()])


def test_a_hook_sees_the_modules_own_tensors_unchanged():
    def swap_and_keep(module, state, *_):
        state["a"], state["b"], state["kept"] = state["b"], state["a"], module.kept.clone()

    def make(start):
        model = nn.Module()
        for at, key in enumerate(["a", "b", "kept"]):
            model.register_buffer(key, torch.tensor(start + at))
        model._register_load_state_dict_pre_hook(swap_and_keep, with_module=True)
        return model

    sk.save(make(0), "ckpt")
    sk.load(ours := make(10), "ckpt")
    (theirs := make(10)).load_state_dict(make(0).state_dict())
    assert_same(ours.state_dict(), theirs.state_dict())


def hooked(model):
    model._register_load_state_dict_pre_hook(lambda *_: None)
    return model


@pytest.mark.parametrize(
    ("saved", "loaded", "words", "names"),
    [
        (nn.Linear(2, 2), nn.Linear(2, 2, False), "only in the checkpoint", ([], ["m.bias"])),
        (nn.Linear(2, 2, False), nn.Linear(2, 2), "only in the state", (["m.bias"], [])),
    ],
)
def test_a_name_that_no_hook_takes_is_a_mismatch(saved, loaded, words, names):
    sk.save({"m": saved}, "ckpt")
    with pytest.raises(sk.MismatchError, match=f"{words}: m.bias"):
        sk.load({"m": hooked(loaded)}, "ckpt")
    report = sk.load({"m": loaded}, "ckpt", strict=False)
    assert (report.missing, report.unexpected) == names and torch.equal(loaded.weight, saved.weight)


@pytest.mark.parametrize("make", [lambda: nn.Linear(3, 2), lambda: nn.Linear(2, 2).double()])
def test_a_form_that_no_hook_converts_is_a_mismatch(make):
    sk.save({"m": nn.Linear(2, 2)}, "ckpt")
    with pytest.raises(sk.MismatchError, match="m.weight: saved as"):
        sk.load({"m": hooked(make())}, "ckpt")


def test_a_later_hook_may_forgive_a_missing_name():
    sk.save(nn.Linear(2, 2, bias=False), "ckpt")
    (model := nn.Linear(2, 2)).register_load_state_dict_post_hook(
        lambda _, keys: keys.missing_keys.clear()
    )
    assert sk.load(model, "ckpt").missing == []


def test_a_tie_under_a_hook_needs_one_name_and_equal_contents():
    def tied():
        model = nn.Sequential(nn.Linear(2, 2, bias=False), hooked(nn.Linear(2, 2, bias=False)))
        model[1].weight = model[0].weight
        return model

    sk.save({"0.weight": torch.eye(2)}, "one")
    sk.load(model := tied(), "one")
    assert torch.equal(model[1].weight, torch.eye(2))
    sk.save({"0.weight": torch.eye(2), "1.weight": torch.ones(2, 2)}, "apart")
    with pytest.raises(sk.MismatchError, match="different contents"):
        sk.load(tied(), "apart")


class Scaled(nn.Linear):
    """It saves an entry that torch's loading does not take."""

    def __init__(self, is_kept):
        super().__init__(2, 2)
        self.scale, self.is_kept = torch.rand(()), is_kept

    def _save_to_state_dict(self, state, prefix, keep_vars):
        super()._save_to_state_dict(state, prefix, keep_vars)
        state[prefix + "scale"] = self.scale if self.is_kept else self.scale.clone()


@pytest.mark.parametrize("wrap", [lambda it: it, hooked])
def test_an_entry_that_is_the_modules_own_tensor_is_restored(wrap):
    sk.save({"model": wrap(nn.Sequential(saved := Scaled(True)))}, "ckpt")
    sk.load({"model": wrap(nn.Sequential(loaded := Scaled(True)))}, "ckpt")
    assert_same(loaded.state_dict(), saved.state_dict())


def test_an_entry_that_nothing_loads_back_is_refused_at_the_save():
    with pytest.raises(sk.InvalidError, match="model.scale: .* nothing loads it back"):
        sk.save({"model": Scaled(False)}, "ckpt")
    sk.save({"model": (saved := Scaled(False)).state_dict()}, "ckpt")
    sk.load({"model": copy.deepcopy(saved)}, "ckpt")
    with pytest.raises(sk.MismatchError, match="scale was saved with another value"):
        sk.load({"model": Scaled(False)}, "ckpt")


@pytest.mark.parametrize("has_setter", [False, True])
def test_extra_state_may_be_none(has_setter):
    class Plain(nn.Linear):
        def get_extra_state(self):
            return None

    if has_setter:
        Plain.set_extra_state = lambda self, state: setattr(self, "got", state)
    sk.save(saved := Plain(2, 2, bias=False), "ckpt")
    sk.load(loaded := Plain(2, 2, bias=False), "ckpt")
    assert torch.equal(loaded.weight, saved.weight) and hasattr(loaded, "got") == has_setter


class Fused(nn.Linear):
    def __init__(self):
        super().__init__(4, 4, bias=False)
        self._register_state_dict_hook(Fused.split)
        self._register_load_state_dict_pre_hook(Fused.join, with_module=True)

    def split(self, state, prefix, _):
        state[prefix + "q"], state[prefix + "k"] = state.pop(prefix + "weight").chunk(2)

    def join(self, state, prefix, *_):
        if prefix + "k" in state:
            state[prefix + "weight"] = torch.cat([state.pop(prefix + it) for it in "qk"])


def training(model, parameters):
    optimizer = torch.optim.Adam(parameters, lr=0.1)

    def step(_):
        optimizer.zero_grad()
        model(torch.randn(3, 4)).square().sum().backward()
        optimizer.step()
        return list(model.parameters())

    return Job({"model": model, "optim": optimizer}, step)


def test_parameters_that_hooks_split_keep_their_own_moments_in_any_order():
    orders = iter([1, 1, -1])

    def make():
        model = nn.Sequential(Fused(), Fused())
        return training(model, list(model.parameters())[:: next(orders)])

    assert compare(make) == "exact"


def test_a_part_of_a_split_weight_that_was_not_saved_is_a_mismatch():
    sk.save({"q": torch.ones(2, 4)}, "ckpt")
    with pytest.raises(sk.MismatchError, match="only in the state: weight"):
        sk.load(Fused(), "ckpt")


def test_a_scripted_or_exported_module_resumes():
    def make():
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        if hasattr(torch.jit, "script"):
            model = torch.jit.script(model)
        else:
            model = torch.export.export(model, (torch.randn(3, 4),)).module()
        return training(model, model.parameters())

    assert compare(make) == "exact"


def test_a_module_is_asked_for_its_state_as_torch_save_would():
    class Halved(nn.Linear):
        def _save_to_state_dict(self, state, prefix, keep_vars):
            super()._save_to_state_dict(state, prefix, keep_vars)
            if not keep_vars:
                state[prefix + "weight"] = state[prefix + "weight"] / 2

        def _load_from_state_dict(self, state, prefix, *rest):
            state[prefix + "weight"] = state[prefix + "weight"] * 2
            super()._load_from_state_dict(state, prefix, *rest)

    def make():
        return training(model := nn.Sequential(Halved(4, 4)), model.parameters())

    assert compare(make) == "exact"


@pytest.mark.parametrize("later", [torch.ones(3), torch.ones(2).long()])
def test_a_buffer_that_changed_its_form_is_a_mismatch_whose_advice_works(later):
    def holding(buffer):
        (model := nn.Linear(1, 1)).register_buffer("seen", buffer)
        return model

    def take(module, state, *_):
        module.seen = torch.empty_like(state["seen"])

    sk.save(holding(later), "ckpt")
    with pytest.raises(sk.MismatchError, match="seen: saved as .* give it the saved form"):
        sk.load(holding(torch.zeros(2)), "ckpt")
    with pytest.raises(sk.MismatchError, match="seen: saved as"):
        sk.load(hooked(holding(torch.zeros(2))), "ckpt")
    (by_hook := holding(torch.zeros(2)))._register_load_state_dict_pre_hook(take, with_module=True)
    for model in (by_hook, holding(torch.zeros_like(later))):
        sk.load(model, "ckpt")
        assert_same(model.seen, later)

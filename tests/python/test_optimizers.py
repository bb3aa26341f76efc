"""Optimizer state is keyed by name, and returns exactly to an optimizer that never stepped."""

import copy

import pytest
import torch
import torch.distributed as dist
from jobs import assert_same, run
from setups import Net, build, fsdp2, line
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.nn.parallel import DistributedDataParallel

import shardkeep as sk


class Counting(optim.SGD):
    """It keeps more than torch's optimizers do, and moments in a dtype of its own."""

    def __init__(self, parameters):
        super().__init__(parameters)
        self.calls = 0

    def step(self):
        self.calls += 1
        self.state["scale"] = self.state.get("scale", 1.0) * 0.9
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            state["sum"] = state.get("sum", 0) + parameter.grad.double()
            parameter.data -= (self.state["scale"] * state["sum"] / self.calls / 100).float()

    def state_dict(self):
        return {**super().state_dict(), "calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state.pop("calls")
        super().load_state_dict(state)


def in_groups(model):
    matrices = [it for it in model.parameters() if it.ndim == 2]
    return matrices, [it for it in model.parameters() if it.ndim != 2]


def two_groups(model):
    matrices, rest = in_groups(model)
    return [optim.AdamW([{"params": matrices, "lr": 0.02}, {"params": rest, "weight_decay": 0}])]


def frozen_and_unused(model):
    model.blocks["0"].requires_grad_(False)
    model.spare = nn.Linear(2, 2)
    return [optim.Adam(model.parameters())]


OPTIMIZERS = {
    "adam": lambda model: [optim.Adam(model.parameters(), amsgrad=True)],
    "fused adamw": lambda model: [optim.AdamW(model.parameters(), fused=True)],
    "tensor lr": lambda model: [optim.AdamW(model.parameters(), lr=torch.tensor(0.01))],
    "named": lambda model: [optim.AdamW(model.named_parameters())],
    "sgd": lambda model: [optim.SGD(model.parameters(), 0.01, momentum=0.9)],
    "stateless sgd": lambda model: [optim.SGD(model.parameters(), 0.01)],
    "adafactor": lambda model: [optim.Adafactor(model.parameters())],
    "nadam": lambda model: [optim.NAdam(model.parameters())],
    "adagrad": lambda model: [optim.Adagrad(model.parameters())],
    "groups": two_groups,
    "two optimizers": lambda model: [
        optim.Adam(in_groups(model)[0]),
        optim.RMSprop(in_groups(model)[1], 1e-3),
    ],
    "frozen and unused": frozen_and_unused,
    "custom": lambda model: [Counting(model.parameters())],
}


def fresh(kind, seed=0):
    torch.manual_seed(seed)
    model = Net()
    return {"optim": OPTIMIZERS[kind](model), "model": model}


def train(state, steps):
    for number in steps:
        tokens = torch.randint(11, (4, 3), generator=torch.Generator().manual_seed(number))
        state["model"](tokens).square().mean().backward()
        for optimizer in state["optim"]:
            optimizer.step()
            optimizer.zero_grad()
            for group in optimizer.param_groups:
                group["lr"] *= 0.9
    return contents(state)


def contents(state):
    return copy.deepcopy([state["model"].state_dict(), *(it.state_dict() for it in state["optim"])])


@pytest.mark.parametrize("saved_at", [0, 3])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_the_next_steps_are_exact(kind, saved_at):
    expected = train(fresh(kind), range(5))
    first, second, ahead = fresh(kind), fresh(kind, seed=1), fresh(kind, seed=2)
    at_save = train(first, range(saved_at))
    sk.save(first, "ckpt")
    assert_same(train(first, range(saved_at, 5)), expected, "saving changed training")
    train(ahead, range(2))
    for state in (second, ahead):
        sk.load(state, "ckpt")
        assert_same(contents(state), at_save)
        assert_same(train(state, range(saved_at, 5)), expected)


def test_lbfgs_keeps_its_history():
    def start():
        torch.manual_seed(0)
        model = nn.Linear(3, 1)
        return {"model": model, "optim": optim.LBFGS(model.parameters(), lr=0.1, max_iter=3)}

    def step(state):
        def loss():
            state["optim"].zero_grad()
            (value := (state["model"](torch.eye(3)) - 2).pow(4).sum()).backward()
            return value

        state["optim"].step(loss)
        return state["model"].state_dict()

    first, second = start(), start()
    step(first)
    sk.save(first, "ckpt")
    sk.load(second, "ckpt")
    assert_same(step(second), step(first))


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize("by_dcp", [False, True])
def test_lbfgs_refuses_its_parameters_in_another_order(dtype, by_dcp):
    def start(order):
        model = nn.Linear(3, 2, dtype=dtype)
        return {"model": model, "optim": optim.LBFGS(list(model.parameters())[::order], max_iter=3)}

    def loss():
        first["optim"].zero_grad()
        (value := first["model"](torch.ones(3, dtype=dtype)).abs().square().sum()).backward()
        return value

    (first := start(1))["optim"].step(loss)
    sk.save(first | ({"optim": get_state_dict(*first.values())[1]} if by_dcp else {}), "ckpt")
    sk.load(start(1), "ckpt")
    with pytest.raises(sk.MismatchError, match="optim: .* saved in another order"):
        sk.load(start(-1), "ckpt")


def test_the_state_keeps_the_order_in_which_parameters_were_first_stepped():
    def start(order):
        model = nn.ParameterList(torch.ones(size) for size in (1, 2, 3))
        optimizer = optim.Adam(model.parameters())
        for position in order:
            model[position].sum().backward()
            optimizer.step()
        return {"model": model, "optim": optimizer}

    sk.save(start([2, 0, 1]), "ckpt")
    for state in (start([]), start([0, 1, 2])):
        sk.load(state, "ckpt")
        assert [len(it) for it in state["optim"].state] == [3, 1, 2]


def test_the_order_of_parameters_does_not_matter():
    saved = build("plain", steps=2)
    sk.save(saved.state, "ckpt")
    model = Net()
    optimizer = optim.AdamW(list(model.parameters())[::-1], lr=5.0)
    sk.load({"optim": optimizer, "model": model}, "ckpt")
    for old, new in zip(saved.model.parameters(), model.parameters(), strict=True):
        assert_same(optimizer.state[new], saved.optimizer.state[old])
    assert optimizer.param_groups[0]["lr"] == 0.01


def test_moments_keep_their_dtype_beside_bf16_weights():
    def start():
        model = nn.Linear(3, 2).bfloat16()
        return {"model": model, "optim": optim.Adam(model.parameters())}

    first, second = start(), start()
    state = {"step": torch.tensor(3.0), "exp_avg": torch.rand(2, 3), "exp_avg_sq": torch.rand(2, 3)}
    first["optim"].state[first["model"].weight] = state
    sk.save(first, "ckpt")
    sk.load(second, "ckpt")
    assert_same(second["optim"].state[second["model"].weight], state)


def test_a_cast_takes_moments_along_with_their_weights():
    sk.save(build("plain", steps=1).state, "ckpt")
    model = Net().bfloat16()
    state = {"model": model, "optim": [optim.AdamW(model.parameters())]}
    sk.load({**state, "optim": state["optim"][0]}, "ckpt", cast=True)
    assert train(state, [0])[1]["state"][0]["exp_avg"].dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("saved", "loaded", "words"),
    [
        ("groups", "fused adamw", "are in one parameter group, but were saved with different lr"),
        ("adam", "nadam", "only one of the two has amsgrad, momentum_decay"),
        ("adam", "sgd", "another kind of optimizer than SGD"),
        ("adam", "frozen and unused", "only in the state: .*optim.0.param_groups.spare.weight"),
    ],
)
def test_an_optimizer_that_does_not_fit_is_refused_untouched(saved, loaded, words):
    first, second = fresh(saved), fresh(loaded, seed=1)
    train(first, range(2))
    sk.save(first, "ckpt")
    before = train(second, range(1))
    with pytest.raises(sk.MismatchError, match=words):
        sk.load(second, "ckpt")
    assert_same(contents(second), before)


def test_an_optimizer_over_two_modules_names_both():
    def start(seed):
        torch.manual_seed(seed)
        a, b, scale = nn.Linear(2, 2), nn.Linear(2, 2), nn.Parameter(torch.rand(()))
        optimizer = optim.Adam([*a.parameters(), *b.parameters(), scale])
        return {"a": a, "b": b, "scale": scale, "optim": optimizer}

    first, second = start(0), start(1)
    (first["scale"] * first["a"](first["b"](torch.ones(2))).sum()).backward()
    first["optim"].step()
    sk.save(first, "ckpt")
    assert set(sk.read("ckpt")["optim"]["state"]) == {
        "a.weight",
        "a.bias",
        "b.weight",
        "b.bias",
        "scale",
    }
    sk.load(second, "ckpt")
    assert_same(second["optim"].state_dict(), first["optim"].state_dict())


def test_an_optimizer_alone_is_saved_by_position_with_a_note():
    first = build("plain", steps=2)
    assert "saved by position" in sk.save({"optim": first.optimizer}, "ckpt").notes[0]
    for with_model in (False, True):
        second = build("plain", seed=1)
        sk.load(second.state if with_model else {"optim": second.optimizer}, "ckpt", only="optim")
        assert_same(second.optimizer.state_dict(), first.optimizer.state_dict())


@pytest.mark.parametrize("form", ["state_dict", "get_state_dict", "beside a state_dict"])
def test_torchs_own_forms_load_into_an_optimizer(form):
    first, second = build("plain", steps=2), build("plain", seed=1)
    weights, by_name = get_state_dict(first.model, first.optimizer)
    forms = {"state_dict": first.optimizer.state_dict(), "get_state_dict": by_name}
    sk.save({"model": weights, "optim": forms.get(form, first.optimizer)}, "ckpt")
    sk.load(second.state, "ckpt")
    assert_same(second.optimizer.state_dict(), first.optimizer.state_dict())


def test_adafactors_factors_move_between_ddp_and_fsdp2():
    def start(wrap):
        torch.manual_seed(0)
        model = wrap(Net())
        return {"model": model, "optim": [optim.Adafactor(model.parameters())]}

    def save():
        state = start(DistributedDataParallel)
        train(state, range(2))
        sk.save(state, "ddp")

    def convert():
        state = start(lambda model: fsdp2(model, line()))
        sk.load(state, "ddp")
        sk.save(state, "fsdp2")

    run(2, save)
    run(3, convert)
    assert sk.read("ddp")["optim"][0]["state"]["embed.weight"]["row_var"].shape == (11, 1)
    assert_same(sk.read("fsdp2"), sk.read("ddp"))


def test_an_optimizer_without_its_model_is_told_to_add_it():
    model = nn.Sequential(nn.Linear(2, 2, bias=False))
    sk.save({"model": model, "optim": optim.Adam(model.parameters())}, "ckpt")
    with pytest.raises(sk.MismatchError, match="optim: its parameter 0 is not in the state"):
        sk.load({"optim": optim.Adam(model.parameters())}, "ckpt", only="optim")


def test_state_for_no_parameter_is_not_dropped():
    job = build("plain")
    job.optimizer.state[torch.ones(1)]["slow"] = torch.ones(1)
    with pytest.raises(sk.InvalidError, match="optim: it has state for something"):
        sk.save(job.state, "ckpt")


def test_moments_follow_a_layout_made_by_hand():
    def start(steps):
        rows = torch.arange(6.0).chunk(dist.get_world_size())[dist.get_rank()]
        optimizer = optim.SGD([weight := nn.Parameter(rows.clone())], momentum=0.5)
        for _ in range(steps):
            weight.grad = rows
            optimizer.step()
        return {"w": sk.Sharded(weight, [6], [int(rows[0])]), "optim": optimizer}

    def load():
        sk.load(state := start(0), "ckpt")
        assert_same(state["optim"].state_dict(), start(2)["optim"].state_dict())

    run(2, lambda: sk.save(start(2), "ckpt"))
    run(3, load)


def test_a_rank_with_its_own_parameter_gets_no_other_ranks_state():
    def there_and_back():
        torch.manual_seed(dist.get_rank())
        state = {"model": (model := nn.Linear(2, 2)), "optim": optim.Adam(model.parameters())}
        if dist.get_rank():
            model(torch.ones(2)).sum().backward()
            state["optim"].step()
        sk.save(state, "ckpt")
        sk.load(state, "ckpt")
        return len(state["optim"].state)

    assert run(2, there_and_back) == [0, 2]


def test_a_rollback_takes_what_a_scheduler_added_out_of_the_groups():
    state = {"model": (model := nn.Linear(2, 2)), "optim": optim.SGD(model.parameters(), 0.5)}
    sk.save(state, "ckpt")
    expected = state["optim"].state_dict()
    search = optim.lr_scheduler.OneCycleLR(state["optim"], 1.0, 9)
    state["optim"].step(), search.step()
    sk.load(state, "ckpt")
    assert_same(state["optim"].state_dict(), expected)


def test_a_new_job_keeps_new_defaults_and_what_its_new_scheduler_needs():
    first, second = build("plain", steps=1), build("plain")
    del first.optimizer.param_groups[0]["eps"]
    sk.save(first.state, "ckpt")
    scheduler = optim.lr_scheduler.OneCycleLR(second.optimizer, 1.0, 9)
    sk.load(second.state, "ckpt")
    second.step(1), scheduler.step()


def test_methods_that_are_patched_on_the_instance_are_called():
    def start(calls):
        job, box = build("plain", steps=calls), {"calls": calls}
        save, load = job.optimizer.state_dict, job.optimizer.load_state_dict
        job.optimizer.state_dict = lambda: save() | box
        job.optimizer.load_state_dict = lambda it: (box.update(calls=it["calls"]), load(it))
        return job

    sk.save((first := start(2)).state, "ckpt")
    sk.load((second := start(0)).state, "ckpt")
    assert_same(second.optimizer.state_dict(), first.optimizer.state_dict())


@pytest.mark.parametrize("is_saved_patched", [False, True])
def test_an_optimizer_that_is_patched_to_another_form_loads_either_form(is_saved_patched):
    def patch(optimizer):
        save, load = optimizer.state_dict, optimizer.load_state_dict
        optimizer.state_dict = lambda: {"inner": save()}
        optimizer.load_state_dict = lambda it: load(it["inner"])

    first, second = build("plain", steps=2), build("plain", seed=1)
    expected = {"inner": first.optimizer.state_dict()}
    for job in [second, first] if is_saved_patched else [second]:
        patch(job.optimizer)
    sk.save(first.state, "ckpt")
    sk.load(second.state, "ckpt")
    assert_same(second.optimizer.state_dict(), expected)


def test_state_that_one_rank_kept_for_a_replicated_parameter_returns_to_it_alone():
    def start():
        model = nn.ParameterList(torch.ones(size) for size in (1, 2))
        return {"model": model, "optim": optim.Adam(model.parameters(), lr=0)}

    def save():
        (state := start())["model"][dist.get_rank()].sum().backward()
        state["optim"].step()
        sk.save(state, "ckpt")

    def load():
        sk.load(state := start(), "ckpt")
        return sorted(map(len, state["optim"].state))

    run(2, save)
    assert run(2, load) == [[1], [2]]
    assert run(3, load) == [[1, 2]] * 3
    assert load() == [1, 2]

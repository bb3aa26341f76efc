"""Parameter groups and schedulers keep their own settings, and optimizer state its own form."""

import pytest
import torch
import torch.distributed as dist
from jobs import assert_same, run
from oracle import Job, compare, continued, start
from setups import Net, fsdp2, line
from torch import nn, optim
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.optim import lr_scheduler as schedulers

import shardkeep as sk


@pytest.mark.parametrize("rate", [0.5, torch.tensor(0.5)])
def test_an_empty_group_keeps_its_rate_for_a_layer_that_joins_later(rate):
    def make():
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        groups = [{"params": [], "lr": rate * 1}, {"params": model[1].parameters()}]
        optimizer = optim.SGD(groups, lr=0.1)
        scheduler = schedulers.ExponentialLR(optimizer, 0.5)

        def step(number):
            if number == 5:
                optimizer.param_groups[0]["params"] += model[0].parameters()
            model.zero_grad()
            model(torch.randn(2)).sum().backward()
            optimizer.step(), scheduler.step()
            return list(model.parameters())

        return Job({"model": model, "optim": optimizer, "sched": scheduler}, step)

    assert compare(make, saved_at=3) == "exact"


SCHEDULES = {
    "lambda": lambda it: schedulers.LambdaLR(it, lambda step: 0.9**step),
    "cycle": lambda it: schedulers.OneCycleLR(it, [g["lr"] for g in it.param_groups], 20),
    "sequential": lambda it: schedulers.SequentialLR(
        it, [schedulers.LinearLR(it), schedulers.CosineAnnealingWarmRestarts(it, 9)], [4]
    ),
}


def stage(layers, schedule, order=1, scale=lambda layer: 1):
    """Each layer has two groups."""
    model = nn.ModuleDict({it: nn.Linear(2, 2) for it in layers})
    groups = [
        {"params": [parameter], "lr": rate * scale(layer), "name": f"{layer}.{rate}"}
        for layer in layers
        for parameter, rate in [(model[layer].weight, 0.5), (model[layer].bias, 0.25)]
    ]
    optimizer = optim.SGD(groups[::order], momentum=0.5)
    return {"model": model, "optim": optimizer, "sched": schedule(optimizer)}


def rates(state, steps):
    for _ in range(steps):
        state["optim"].step(), state["sched"].step()
    return {it["name"]: it["lr"] for it in state["optim"].param_groups}


@pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
def test_each_group_keeps_its_schedule_when_stages_join_or_groups_move(schedule):
    def save():
        rates(state := stage("ab"[dist.get_rank()], schedule), 3)
        sk.save(state, "ckpt")
        return rates(state, 3)

    def split():
        sk.load(state := stage("ab"[dist.get_rank()], schedule), "joined")
        return rates(state, 3)

    first, second = run(2, save)
    for order in (1, -1):
        sk.load(state := stage("ab", schedule, order), "ckpt")
        sk.save(state, "joined")
        assert rates(state, 3) == first | second
    assert run(2, split) == [first, second]


class Holder:
    """It has no optimizer of its own, and nests its schedulers' states."""

    def __init__(self, *parts):
        self.parts = parts

    def step(self):
        for it in self.parts:
            it.step()

    def state_dict(self):
        return {"inner": {"parts": [it.state_dict() for it in self.parts]}}

    def load_state_dict(self, state):
        for it, saved in zip(self.parts, state["inner"]["parts"], strict=True):
            it.load_state_dict(saved)


@pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
def test_a_wrapped_scheduler_follows_groups_that_have_moved(schedule):
    def wrapped(it):
        return Holder(Holder(schedule(it)))

    rates(first := stage("ab", wrapped, scale=ord), 3)
    sk.save(first, "ckpt")
    sk.load(second := stage("ab", wrapped, -1), "ckpt")
    assert rates(second, 3) == rates(first, 3)


def test_one_object_for_the_schedulers_of_two_optimizers_refuses_groups_that_have_moved():
    def both(order):
        first, second = stage("a", SCHEDULES["lambda"]), stage("b", SCHEDULES["lambda"], order)
        return {"sched": Holder(first.pop("sched"), second.pop("sched")), "a": first, "b": second}

    sk.save(both(1), "ckpt")
    sk.load(both(1), "ckpt")
    with pytest.raises(sk.MismatchError, match="sched: it schedules several optimizers"):
        sk.load(both(-1), "ckpt")


def test_schedules_that_differ_by_stage_do_not_pass_to_other_layers():
    def there_and_back():
        def own(rank):
            return stage("ab"[rank], SCHEDULES["lambda"], scale=ord)

        sk.save(own(dist.get_rank()), "ckpt")
        sk.load(own(dist.get_rank()), "ckpt")
        with pytest.raises(sk.MismatchError, match="sched: .* have changed ranks"):
            sk.load(own(1 - dist.get_rank()), "ckpt")

    run(2, there_and_back)


def test_another_librarys_scheduler_refuses_groups_that_have_moved():
    class Own:
        def __init__(self, optimizer):
            self.optimizer, self.bases = optimizer, [it["lr"] for it in optimizer.param_groups]

        def state_dict(self):
            return {"bases": self.bases}

        def load_state_dict(self, state):
            self.bases = state["bases"]

    sk.save(stage("a", Own), "ckpt")
    with pytest.raises(sk.MismatchError, match="sched: its `bases` may have an item for each"):
        sk.load(stage("a", Own, order=-1), "ckpt")


class Odd(optim.Optimizer):
    """Its state has familiar names with other shapes, other strides, and one shared count."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})
        self.count = None

    @torch.no_grad()
    def step(self):
        count = next((it["count"] for it in self.state.values()), torch.zeros(()))
        count += 1
        for parameter in self.param_groups[0]["params"]:
            grad, state = parameter.grad, self.state[parameter]
            if not state:
                rows = torch.linalg.qr(torch.randn(len(grad), len(grad))).Q
                state |= {"exp_avg_sq": torch.zeros(()), "exp_avg": rows, "count": count}
                state |= {"step": [grad.clone()], (0, "noise"): torch.Generator().manual_seed(3)}
            state["exp_avg_sq"] += grad.square().sum()
            state["step"][0] += torch.rand((), generator=state[0, "noise"])
            turned = state["exp_avg"] @ (grad + state["step"][0]) / state["count"]
            parameter -= turned / state["exp_avg_sq"].sqrt()


def odd_job(kind=Odd):
    model = nn.Sequential(nn.Linear(40, 33), nn.Linear(33, 40))
    optimizer = kind(model.parameters())

    def step(_):
        model.zero_grad()
        model(torch.randn(40)).square().sum().backward()
        optimizer.step()
        return list(model.parameters())

    return Job({"model": model, "optim": optimizer}, step)


def test_state_of_any_form_resumes_whatever_its_names():
    assert compare(odd_job) == "exact"
    sk.load((job := odd_job()).state, "ckpt")
    assert [it["exp_avg"].stride()[0] for it in job.state["optim"].state.values()] == [1] * 4


def test_an_optimizer_that_compresses_its_state_dict_gets_torchs_cast():
    class Compressing(optim.Adam):
        def state_dict(self):
            state = super().state_dict()
            halved = {
                at: it | {"exp_avg": it["exp_avg"].half()} for at, it in state["state"].items()
            }
            return state | {"state": halved}

    assert compare(lambda: odd_job(Compressing)) == "inexact"


def test_an_object_that_a_load_could_not_make_is_refused_at_the_save():
    continued(job := start(odd_job, 0), [0])
    next(iter(job.state["optim"].state.values()))["teacher"] = nn.Linear(1, 1)
    with pytest.raises(
        sk.InvalidError, match="0.weight.teacher: its Linear cannot be stored; over"
    ):
        sk.save(job.state, "ckpt")


def test_state_of_a_sharded_parameter_keeps_its_kind_of_tensor():
    def forms(optimizer):
        def form(it):
            local = getattr(it, "_local_tensor", it)
            return type(it).__name__, it.shape, local.stride(), local.clone()

        return [
            {k: form(v[0] if isinstance(v, list) else v) for k, v in it.items()}
            for it in optimizer.state.values()
        ]

    def there_and_back():
        saved, loaded = (optim.SGD(fsdp2(Net(), line()).parameters()) for _ in "ab")
        parameter = saved.param_groups[0]["params"][1].detach()
        saved.state[saved.param_groups[0]["params"][1]] = {
            "local": torch.rand_like(parameter.to_local()),
            "norm": parameter.square().sum().redistribute(placements=[Replicate()]),
            "list": [parameter * 2],
            "whole": [parameter.full_tensor()],
        }
        sk.save({"optim": saved}, "ckpt")
        sk.load({"optim": loaded}, "ckpt")
        assert_same(forms(loaded), forms(saved))

    run(2, there_and_back)


class Lazy(optim.SGD):
    """Its first step makes DTensors in each place where an optimizer can keep one."""

    made = ()

    def places(self):
        first, group = self.param_groups[0]["params"][0], self.param_groups[0]
        return [self.state[first], self.state["all"], group]

    def step(self):
        weights = [it.detach() for it in self.param_groups[0]["params"]]
        self.made = [it * 2 for it in weights]
        self.made += [weights[0].sum(1), weights[0].redistribute(placements=[Replicate()])]
        for place in self.places():
            place |= {"rows": weights[0].sum(1), "list": [weights[0].sum(1), weights[0] * 3]}

    def state_dict(self):
        return super().state_dict() | {"made": self.made}

    def load_state_dict(self, state):
        self.made = state["made"]
        super().load_state_dict(state)


class LazyInAnotherForm(Lazy):
    def state_dict(self):
        return {"inner": super().state_dict()}

    def load_state_dict(self, state):
        super().load_state_dict(state["inner"])


@pytest.mark.parametrize("kind", [Lazy, LazyInAnotherForm])
def test_dtensors_that_a_step_made_return_to_a_new_optimizer_as_dtensors(kind):
    def make():
        torch.manual_seed(0)
        model = nn.ModuleList([nn.Linear(6, 6), nn.Linear(6, 6)])
        parallelize_module(model, line(), {"0": ColwiseParallel(), "1": RowwiseParallel()})
        return {"model": model, "optim": kind(model.parameters())}

    def forms(optimizer):
        kept = [it for place in optimizer.places() for it in (place["rows"], *place["list"])]
        return [(str(it.placements), it.full_tensor()) for it in (*optimizer.made, *kept)]

    def save():
        (state := make())["optim"].step()
        sk.save(state, "ckpt")
        return forms(state["optim"])

    def load():
        sk.load(state := make(), "ckpt")
        return forms(state["optim"])

    expected = run(2, save)[0]
    for world in (2, 3):
        assert_same(run(world, load)[0], expected)

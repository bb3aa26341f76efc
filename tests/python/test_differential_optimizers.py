"""Whatever optimizer or scheduler torch resumes exactly, we do."""

import inspect

import bitsandbytes
import prodigyopt
import pytest
import pytorch_optimizer
import schedulefree
import timm.optim
import timm.scheduler
import torch
import torchao.optim
import transformers
from oracle import Job, compare
from torch import nn, optim
from torch.optim import lr_scheduler as schedulers
from torch.optim.swa_utils import SWALR


def subclasses(module, base):
    found = vars(module).items()
    return {name: it for name, it in found if inspect.isclass(it) and base in it.__mro__[1:]}


class Net(nn.Module):
    """Parameters of 0, 1, 2 and 4 dimensions, and one large enough for low-bit state."""

    def __init__(self):
        super().__init__()
        self.conv, self.wide, self.head = nn.Conv2d(2, 4, 3), nn.Linear(64, 64), nn.Linear(64, 3)
        self.gain = nn.Parameter(torch.rand(()) + 1)

    def loss(self, x):
        return (self.head(self.wide(self.conv(x).flatten(1)).tanh()) * self.gain).square().mean()


def job(make_optimizer, make_scheduler=None, dtype=torch.float32, graph=False):
    model = Net().to(dtype)
    state = {"model": model, "optim": (optimizer := make_optimizer(model))}
    if make_scheduler:
        state["sched"] = make_scheduler(optimizer)

    def step(number):
        x = torch.randn(5, 2, 6, 6, dtype=dtype)

        @torch.enable_grad()
        def closure():
            model.zero_grad()
            (loss := model.loss(x)).backward(create_graph=graph)
            return loss

        getattr(optimizer, "train", lambda: None)()
        loss = closure()
        optimizer.step(closure)
        if scheduler := state.get("sched"):
            is_timm = isinstance(scheduler, timm.scheduler.scheduler.Scheduler)
            is_plateau = isinstance(scheduler, schedulers.ReduceLROnPlateau)
            scheduler.step(*([number + 1] if is_timm else [loss.item()] if is_plateau else []))
        return list(model.parameters())

    return Job(state, step)


def matrices(model):
    return [it for it in model.parameters() if it.ndim == 2]


def two_groups(model):
    rest = [it for it in model.parameters() if it.ndim != 2]
    return [{"params": matrices(model), "lr": 0.02}, {"params": rest}]


TORCH = subclasses(optim, optim.Optimizer)
VARIANTS = {
    "Adam": [{"amsgrad": True}, {"fused": True}, {"foreach": True}],
    "RMSprop": [{"centered": True, "momentum": 0.9}],
    "SGD": [{"momentum": 0.9, "nesterov": True}],
    "LBFGS": [{"history_size": 3, "line_search_fn": "strong_wolfe"}],
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("saved_at", [0, 3])
@pytest.mark.parametrize("name", sorted(TORCH.keys() - {"SparseAdam"}))
def test_each_optimizer_of_torch(name, saved_at, dtype):
    choose = {"Muon": matrices, "LBFGS": nn.Module.parameters}.get(name, two_groups)
    more = {"max_iter": 3} if name == "LBFGS" else {}
    for settings in [{}, *VARIANTS.get(name, ())]:

        def optimizer(model, settings=settings):
            return TORCH[name](choose(model), lr=0.01, **settings, **more)

        for rolls_back in (False, True):
            assert compare(lambda: job(optimizer, dtype=dtype), saved_at, 4, rolls_back) == "exact"


@pytest.mark.parametrize(
    "make", [optim.SparseAdam, optim.Adagrad, lambda it: optim.SGD(it, 0.1, momentum=0.9)]
)
def test_each_optimizer_of_torch_for_sparse_gradients(make):
    def sparse_job():
        optimizer = make((model := nn.Embedding(20, 3, sparse=True)).parameters())

        def step(_):
            optimizer.zero_grad()
            model(torch.randint(20, (6,))).square().sum().backward()
            optimizer.step()
            return [model.weight]

        return Job({"model": model, "optim": optimizer}, step)

    assert compare(sparse_job) == "exact"


class Warmup:
    """A callable whose attributes `LambdaLR` saves."""

    def __init__(self):
        self.calls = 0

    def __call__(self, _):
        self.calls += 1
        return min(1, self.calls / 9)


def parts(optimizer):
    return [schedulers.LinearLR(optimizer, 0.1), schedulers.CosineAnnealingLR(optimizer, 9)]


ARGUMENTS = {
    "ChainedScheduler": lambda it: [parts(it), it],
    "ConstantLR": lambda it: [it, 0.5, 6],
    "CosineAnnealingLR": lambda it: [it, 9],
    "CosineAnnealingWarmRestarts": lambda it: [it, 2, 2],
    "CyclicLR": lambda it: [it, [0.01, 0.02], [0.1, 0.2], 3, 2, "triangular2"],
    "ExponentialLR": lambda it: [it, 0.9],
    "LambdaLR": lambda it: [it, [Warmup(), lambda step: 0.9**step]],
    "LinearLR": lambda it: [it, 0.1, 1, 7],
    "MultiStepLR": lambda it: [it, [2, 6, 6]],
    "MultiplicativeLR": lambda it: [it, Warmup()],
    "OneCycleLR": lambda it: [it, [0.1, 0.2], 12],
    "PolynomialLR": lambda it: [it, 9, 2],
    "ReduceLROnPlateau": lambda it: [it, "max", 0.5, 1],
    "SequentialLR": lambda it: [it, parts(it), [5]],
    "StepLR": lambda it: [it, 3],
    "SWALR": lambda it: [it, 0.05, 7],
}
SCHEDULERS = subclasses(schedulers, schedulers.LRScheduler) | {"SWALR": SWALR}


def sgd(model):
    return optim.SGD(two_groups(model), lr=0.01, momentum=0.9)


@pytest.mark.parametrize("name", sorted(it for it in SCHEDULERS if not it.startswith("_")))
def test_each_scheduler_of_torch(name):
    def scheduler(optimizer):
        return SCHEDULERS[name](*ARGUMENTS[name](optimizer))

    assert compare(lambda: job(sgd, scheduler)) == "exact"
    for saved_at in (0, 4):
        assert compare(lambda: job(sgd, scheduler), saved_at, rolls_back=True) == "exact"


@pytest.mark.parametrize("name", ["cosine", "tanh", "step", "multistep", "poly"])
def test_the_schedulers_of_timm(name):
    def scheduler(optimizer):
        settings = {"num_epochs": 9, "warmup_epochs": 2, "decay_epochs": 3}
        return timm.scheduler.create_scheduler_v2(optimizer, name, **settings)[0]

    assert compare(lambda: job(sgd, scheduler)) == "exact"


@pytest.mark.parametrize("name", ["linear", "cosine_with_restarts", "polynomial", "inverse_sqrt"])
def test_the_schedulers_of_transformers(name):
    assert (
        compare(lambda: job(sgd, lambda it: transformers.get_scheduler(name, it, 2, 9))) == "exact"
    )


def of(kind, **settings):
    return lambda model: kind(model.parameters(), **settings)


def part_for(name, model):
    """Some take seconds for a step on more than a small layer."""
    return model.head if name.startswith("kron") else model


def of_timm(name):
    return lambda model: timm.optim.create_optimizer_v2(part_for(name, model), name, lr=0.01)


def of_pytorch_optimizer(name):
    if name == "spectralsphere":
        return lambda model: pytorch_optimizer.load_optimizer(name)([model.head.weight])
    settings = {"ranger21": {"num_iterations": 20}}.get(name, {})
    create = pytorch_optimizer.create_optimizer
    return lambda model: create(part_for(name, model), name, lr=0.01, **settings)


def projected(name):
    def make(model):
        low_rank = {"rank": 2, "update_proj_gap": 3, "scale": 0.5, "projection_type": "std"}
        first, rest = two_groups(model)
        return pytorch_optimizer.load_optimizer(name)([first | low_rank, rest], lr=0.01)

    return make


# These need a loop of their own, several ranks, or LoRA's pairs of matrices.
OTHER_LOOPS = {"adalomo", "lomo", "bsam", "demo", "distributedmuon", "lorarite"}
OTHERS = {
    **{
        f"timm.{it}": of_timm(it)
        for it in [
            *timm.optim.list_optimizers(exclude_filters=["fused*", "bnb*"]),
            "lookahead_adam",
        ]
    },
    **{
        f"pytorch_optimizer.{it}": of_pytorch_optimizer(it)
        for it in pytorch_optimizer.get_supported_optimizers()
        if it not in OTHER_LOOPS
    },
    **{f"pytorch_optimizer.{it}.low_rank": projected(it) for it in ("galore", "fira", "apollo")},
    "pytorch_optimizer.Lookahead": lambda it: pytorch_optimizer.Lookahead(sgd(it), k=3),
    "pytorch_optimizer.OrthoGrad": lambda it: pytorch_optimizer.OrthoGrad(sgd(it)),
    "pytorch_optimizer.SAM": of(pytorch_optimizer.SAM, base_optimizer=optim.AdamW, lr=0.01),
    "pytorch_optimizer.ScheduleFreeWrapper": lambda it: pytorch_optimizer.ScheduleFreeWrapper(
        sgd(it)
    ),
    **{
        f"torchao.{it}": of(getattr(torchao.optim, it))
        for it in ("AdamW8bit", "AdamW4bit", "AdamWFp8", "Adam8bit")
    },
    **{
        f"bitsandbytes.{it}": of(getattr(bitsandbytes.optim, it), lr=0.01)
        for it in ("AdamW8bit", "AdamW", "Lion8bit", "AdEMAMix8bit")
    },
    **{
        f"schedulefree.{it}": of(getattr(schedulefree, it), lr=0.01)
        for it in ("AdamWScheduleFree", "SGDScheduleFree", "RAdamScheduleFree")
    },
    "prodigyopt.Prodigy": of(prodigyopt.Prodigy),
    "transformers.Adafactor": of(transformers.Adafactor),
}
# Their `state_dict` lacks something, so that they drift after torch's own resume too.
INEXACT = {"timm.adahessian"}


@pytest.mark.parametrize("name", OTHERS)
def test_optimizers_of_other_libraries(name):
    needs_graph = "hessian" in name or "sophia" in name
    with torch.compiler.set_stance("force_eager"):
        outcome = compare(lambda: job(OTHERS[name], graph=needs_graph))
    assert outcome == ("inexact" if name in INEXACT else "exact")


@pytest.mark.parametrize("saved_at", [0, 2])
@pytest.mark.parametrize("name", OTHERS)
def test_optimizers_of_other_libraries_roll_back(name, saved_at):
    needs_graph = "hessian" in name or "sophia" in name
    with torch.compiler.set_stance("force_eager"):
        outcome = compare(
            lambda: job(OTHERS[name], graph=needs_graph), saved_at, 3, rolls_back=True
        )
    assert outcome == ("inexact" if name in INEXACT else "exact")

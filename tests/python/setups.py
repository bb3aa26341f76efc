"""One model under each kind of parallelism, and its whole state as torch itself gathers it."""

import copy
import os

import torch
import torch.distributed as dist
from torch import nn

# The oldest torch that is tested has it only here.
from torch.distributed._composable.fsdp import FSDPModule, fully_shard
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(5), nn.Linear(5, 10), nn.Linear(10, 5)
        self.gain = nn.Parameter(torch.rand(1))

    def forward(self, x):
        return x + self.gain * self.down(self.up(self.norm(x)).tanh())


class Net(nn.Module):
    """Its sizes divide unevenly, and its head is tied to its embedding."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 5)
        self.blocks = nn.ModuleDict({"0": Block(), "1": Block()})
        self.head = nn.Linear(5, 11)
        self.head.weight = self.embed.weight
        self.register_buffer("shift", torch.rand(5))

    def forward(self, tokens):
        x = self.embed(tokens) + self.shift
        for block in self.blocks.values():
            x = block(x)
        return self.head(x)


class Job:
    def __init__(self, model, optimizer=None):
        self.model, self.optimizer = model, optimizer or torch.optim.AdamW(model.parameters(), 0.01)

    @property
    def state(self):
        return {"model": self.model, "optim": self.optimizer}

    def step(self, number):
        tokens = torch.randint(11, (4, 3), generator=torch.Generator().manual_seed(number))
        self.forward(tokens).square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def forward(self, tokens):
        if torch.__version__ >= "2.6" or not isinstance(self.model, FSDPModule):
            return self.model(tokens)
        # FSDP2's own forward needs CUDA there. This one gives its parameters the same gradients.
        with torch.random.fork_rng([]):
            plain = Net()
        weights = {name: it.full_tensor() for name, it in self.model.named_parameters()}
        return torch.func.functional_call(plain, weights | {"shift": self.model.shift}, tokens)

    def whole(self):
        """The weights, and the state of each parameter under its first name."""
        if any(isinstance(it, DTensor) for it in self.model.parameters()):
            return self._by_name(self.model, self.optimizer.state)
        options = StateDictOptions(full_state_dict=True)
        weights, optimizer = get_state_dict(self.model, self.optimizer, options=options)
        return copy.deepcopy((dict(weights), optimizer["state"]))

    @staticmethod
    def _by_name(model, state):
        def full(tensors):
            return {
                k: (v.full_tensor() if isinstance(v, DTensor) else v).clone()
                for k, v in tensors.items()
            }

        moments = {name: full(state[it]) for name, it in model.named_parameters()}
        return full(model.state_dict()), moments


class Zero(Job):
    def __init__(self, model):
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)
        super().__init__(DistributedDataParallel(model), optimizer)

    def whole(self):
        own = self.optimizer.optim.state
        names = {it: name for name, it in self.model.module.named_parameters()}
        moments = joined({names[it]: state for it, state in own.items()})
        return copy.deepcopy(dict(self.model.module.state_dict())), moments


class Pipeline(Job):
    """Two stages. Each has a copy of the tied weight, and they add its gradients."""

    def __init__(self, model):
        self.is_first = dist.get_rank() == 0
        del model.blocks["1" if self.is_first else "0"]
        for name in ["head"] if self.is_first else ["embed", "shift"]:
            setattr(model, name, None)
        super().__init__(model)

    def step(self, number):
        tokens = torch.randint(11, (4, 3), generator=torch.Generator().manual_seed(number))
        model, message = self.model, torch.empty(4, 3, 5)
        if self.is_first:
            x = model.blocks["0"](model.embed(tokens) + model.shift)
            dist.send(x.detach(), 1)
            dist.recv(message, 1)
            x.backward(message)
        else:
            dist.recv(message, 0)
            model.head(model.blocks["1"](message.requires_grad_())).square().mean().backward()
            dist.send(message.grad, 0)
        dist.all_reduce((model.embed if self.is_first else model.head).weight.grad)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def whole(self):
        weights, moments = map(joined, self._by_name(self.model, self.optimizer.state))
        del moments["head.weight"]
        return weights, moments


def joined(mine):
    parts = [None] * dist.get_world_size()
    dist.all_gather_object(parts, mine)
    return {key: value for part in parts for key, value in part.items()}


def fsdp2(model, mesh):
    for block in model.blocks.values():
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def tensor_parallel(model, mesh):
    for block in model.blocks.values():
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return model


def fsdp1(model, **options):
    policy, cpu = ModuleWrapPolicy([Block]), torch.device("cpu")
    return Job(FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=cpu, **options))


def line():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def square(*names):
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=names)


def fsdp2_over_tp(model):
    mesh = square("dp", "tp")
    return Job(fsdp2(tensor_parallel(model, mesh["tp"]), mesh["dp"]))


# Each setup's world size, and what makes a job of a model.
SETUPS = {
    "plain": (1, Job),
    "ddp": (2, lambda model: Job(DistributedDataParallel(model))),
    "fsdp2": (3, lambda model: Job(fsdp2(model, line()))),
    "hsdp": (4, lambda model: Job(fsdp2(model, square("replica", "shard")))),
    "tp": (2, lambda model: Job(tensor_parallel(model, line()))),
    "fsdp2-tp": (4, fsdp2_over_tp),
    "pipeline": (2, Pipeline),
    "fsdp1": (3, lambda model: fsdp1(model, use_orig_params=True)),
    "fsdp1-flat": (2, lambda model: fsdp1(model, sharding_strategy=ShardingStrategy.SHARD_GRAD_OP)),
    "fsdp1-grad-op": (
        2,
        lambda model: fsdp1(
            model, use_orig_params=True, sharding_strategy=ShardingStrategy.SHARD_GRAD_OP
        ),
    ),
    "fsdp1-hybrid": (
        4,
        lambda model: fsdp1(
            model,
            sharding_strategy=ShardingStrategy.HYBRID_SHARD,
            device_mesh=square("replica", "shard"),
        ),
    ),
    "zero": (3, Zero),
}
# scripts/test-torch names those that an older torch cannot run.
for _name in os.environ.get("SETUPS_LEFT_OUT", "").split():
    del SETUPS[_name]


def build(setup, seed=0, steps=0):
    torch.manual_seed(seed)
    job = SETUPS[setup][1](Net())
    for number in range(steps):
        job.step(number)
    return job


def whole_of(tree):
    """A tree from `read` or `gather`, in the form of `Job.whole`."""
    moments = dict(tree["optim"]["state"])
    del moments["head.weight"]
    return tree["model"], moments

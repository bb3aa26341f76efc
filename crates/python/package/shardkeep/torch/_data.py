"""A data loader whose batches are a pure function of seed, epoch and position."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .. import _native
from .._errors import InvalidError, MismatchError
from .._ranks.groups import group_of
from .._report import log
from ._batches import Batch, mark, opened, unsigned
from ._fetching import Fetcher, Task, WorkerStart, unchanged

_REFUSED = {
    "batch_size": "give `global_batch_size`, the size over all ranks",
    "sampler": "the loader orders and deals the samples itself; choose some with a `Subset`",
    "batch_sampler": "the loader orders and deals the samples itself",
    "generator": "give `seed`",
}


@dataclass(frozen=True, kw_only=True)
class MicroBatch:
    """One forward and backward pass's worth of a step. The fields are as on the loader."""

    data: Any
    samples: list[int]
    weight: float
    share: float


class _Place(NamedTuple):
    epoch: int = 0
    # The samples of this epoch that all ranks together have taken.
    position: int = 0
    step: int = 0


@dataclass(frozen=True)
class _Plan:
    """Which samples this rank has at each place."""

    length: int
    seed: int
    shuffle: bool
    batch_size: int
    micro_size: int | None
    drop_last: bool
    pad: bool
    rank: int
    world_size: int

    def size_at(self, place: _Place) -> int:
        size = min(self.batch_size, self.length - place.position)
        return 0 if self.drop_last and size < self.batch_size else size

    def leaves_a_rank_empty(self) -> bool:
        last = self.size_at(_Place(position=self.length - self.length % self.batch_size))
        sizes = {self.size_at(_Place()), last} - {0}
        if self.micro_size is None:
            return min(sizes) < self.world_size
        return any(-(-it // self.micro_size) % self.world_size for it in sizes)

    def settled(self, place: _Place) -> _Place:
        return place if self.size_at(place) else _Place(place.epoch + 1, 0, place.step)

    def after(self, place: _Place) -> _Place:
        epoch, position, step = place
        return self.settled(_Place(epoch, position + self.size_at(place), step + 1))

    def task(self, place: _Place) -> Task:
        size, rank, ranks = self.size_at(place), self.rank, self.world_size
        if self.micro_size is None:
            each, spare = divmod(size, ranks)
            start = rank * each + min(rank, spare)
            spans = [(start, start + each + (rank < spare))]
        else:
            # The cuts do not depend on the ranks, which take the pieces in turn.
            rounds = range(0, size, self.micro_size * ranks)
            starts = [it + rank * self.micro_size for it in rounds]
            spans = [(start, min(start + self.micro_size, size)) for start in starts]

        def samples(start: int, stop: int) -> list[int]:
            order = (self.length, self.seed, place.epoch, self.shuffle)
            return _native.samples(*order, place.position + start, place.position + stop)

        parts = [samples(*span) for span in spans]
        return Task(self.seed, place.epoch, parts, samples(0, 1)[0], self.pad)


class _Tasks:
    """The sampler: the rest of an epoch."""

    plan: _Plan
    start: _Place

    def __iter__(self) -> Iterator[Task]:
        return self._from(self.plan, self.start)

    @staticmethod
    def _from(plan: _Plan, start: _Place) -> Iterator[Task]:
        place = start
        while place.epoch == start.epoch:
            yield plan.task(place)
            place = plan.after(place)


class DataLoader:
    """Deals each global batch of a map-style dataset to the ranks. Put it in the state.

    Each `for` yields the rest of the current epoch, and all ranks take the same number of steps.
    The last batch of an epoch may be short, unless `drop_last`. A rank that gets no sample of a
    batch yields an empty one, or with `pad` a filler of weight 0.

    With `micro_batch_size`, each step yields an iterable of `MicroBatch`. `group` is the
    data-parallel group, if that is not the whole job; `rank` and `world_size` can stand for it.
    Other arguments go to torch's loader.
    """

    def __init__(
        self,
        dataset: Any,
        global_batch_size: int,
        *,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        micro_batch_size: int | None = None,
        pad: bool | None = None,
        group: Any = None,
        rank: int | None = None,
        world_size: int | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        worker_init_fn: Callable[[int], None] | None = None,
        **options: Any,
    ) -> None:
        if isinstance(dataset, torch.utils.data.IterableDataset):
            raise InvalidError(
                "an iterable dataset cannot seek; use torchdata's StatefulDataLoader"
            )
        for name in options.keys() & _REFUSED:
            raise InvalidError(f"`{name}` is not taken; {_REFUSED[name]}")
        if not options.get("in_order", True):
            raise InvalidError("`in_order` cannot be off, because the order is what is resumed")
        if rank is None and world_size is None:
            found = group_of(group)
            rank, world_size = found.rank, len(found.members)
        elif rank is None or world_size is None or not 0 <= rank < world_size or group is not None:
            raise InvalidError("give `group`, or else both `world_size` and a `rank` below it")
        batch_size, length = _positive(global_batch_size, "global_batch_size"), len(dataset)
        micro = (
            None if micro_batch_size is None else _positive(micro_batch_size, "micro_batch_size")
        )
        order = (length, unsigned(seed, "`seed`"), bool(shuffle))
        self._plan = _Plan(*order, batch_size, micro, drop_last, bool(pad), rank, world_size)
        self._place, self._tasks, self._turn = _Place(), _Tasks(), object()
        if not self._plan.size_at(self._place):
            raise InvalidError(f"a dataset of {length} samples has no batch of {batch_size}")
        if pad is None and rank == 0 and self._plan.leaves_a_rank_empty():
            log.warning(
                "some batches leave a rank without samples, so it gets an empty one; pass "
                "`pad=True` unless the model and the loss can take that, and else `pad=False`"
            )
        self.dataset = dataset
        # Of the batch that was yielded last, on this rank: the dataset's indices, the fraction of
        # the global batch that they are, and that times the number of ranks.
        self.samples: list[int] = []
        self.share, self.weight = 0.0, 0.0
        self._loader = torch.utils.data.DataLoader(
            Fetcher(dataset, collate_fn),
            batch_size=None,
            sampler=self._tasks,
            collate_fn=unchanged,
            worker_init_fn=WorkerStart(worker_init_fn),
            # Without one of its own, each iterator would draw from the global generator.
            generator=torch.Generator().manual_seed(seed),
            **options,
        )

    @property
    def epoch(self) -> int:
        """The epochs that have ended. It advances as an epoch's last batch is yielded."""
        return self._place.epoch

    @property
    def step(self) -> int:
        """The global batches that have been yielded, over all epochs."""
        return self._place.step

    @property
    def epoch_end(self) -> bool:
        """Whether the batch that was yielded last ended an epoch."""
        return self._place.position == 0 and self._place.step > 0

    def __len__(self) -> int:
        """The steps of a whole epoch."""
        full, rest = divmod(self._plan.length, self._plan.batch_size)
        return full + (rest > 0 and not self._plan.drop_last)

    def __iter__(self) -> Iterator[Any]:
        previous = None
        while True:
            if len(self.dataset) != self._plan.length:
                raise InvalidError("the dataset's length has changed; make a new loader for it")
            self._tasks.plan, self._tasks.start = self._plan, self._place
            self._turn = turn = object()
            for loaded in self._loader:
                place, self._place = self._place, self._plan.after(self._place)
                parts = self._parts(place, loaded)
                is_last = self.epoch != place.epoch
                if self._plan.micro_size is None:
                    ((part, batch),) = parts
                    batch.is_early = previous is not None and not previous.was_forwarded
                    with opened(previous := batch):
                        yield part.data
                else:
                    yield _MicroBatches(parts)
                if is_last:
                    return
                # A load, or another loop, has moved the loader. What was prefetched is stale.
                if self._turn is not turn:
                    break

    def state_dict(self) -> dict[str, Any]:
        """The position in the data, which is the same on all ranks."""
        plan = self._plan
        order = {"length": plan.length, "seed": plan.seed, "shuffle": plan.shuffle}
        return self._place._asdict() | order

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from a saved position, on any number of ranks."""
        self._shardkeep_check(state)
        saved = dataclasses.replace(self._plan, seed=state["seed"], shuffle=state["shuffle"])
        if saved != self._plan and saved.rank == 0:
            log.warning("the data loader goes on with its saved `seed` and `shuffle`, not the new")
        self._plan, self._turn = saved, object()
        self._place = saved.settled(_Place(*(state[it] for it in _Place._fields)))

    def _shardkeep_check(self, state: Mapping[str, Any]) -> None:
        """A load calls this before it changes anything."""
        if state["length"] != self._plan.length:
            raise MismatchError(
                f"the dataset has {self._plan.length} samples, but had {state['length']} when it "
                "was saved, so the order cannot go on; restore it, or load without the loader"
            )

    def _parts(self, place: _Place, loaded: list[Any]) -> list[tuple[MicroBatch, Batch]]:
        plan, parts = self._plan, []
        task, size = plan.task(place), plan.size_at(place)
        for data, samples in zip(loaded, task.parts, strict=True):
            batch = Batch(place.step, plan.seed, samples or [task.filler] * plan.pad)
            mark(data, batch)
            share, weight = len(samples) / size, len(samples) * plan.world_size / size
            parts.append(
                (MicroBatch(data=data, samples=samples, weight=weight, share=share), batch)
            )
        self.samples = [it for samples in task.parts for it in samples]
        self.share = len(self.samples) / size
        self.weight = len(self.samples) * plan.world_size / size
        return parts


class _MicroBatches:
    """This rank's micro-batches of one step. All ranks have the same number."""

    def __init__(self, parts: list[tuple[MicroBatch, Batch]]) -> None:
        self._parts = parts

    def __len__(self) -> int:
        return len(self._parts)

    def __iter__(self) -> Iterator[MicroBatch]:
        for part, batch in self._parts:
            with opened(batch):
                yield part


def _positive(number: int, what: str) -> int:
    if unsigned(number, f"`{what}`") == 0:
        raise InvalidError(f"`{what}` must be at least 1")
    return int(number)

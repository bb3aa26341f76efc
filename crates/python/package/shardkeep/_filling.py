"""A pass over a state that gives each place in it a target, from what a source offers."""

import enum
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, NamedTuple

from ._allocation import empty
from ._arrays import is_tensor
from ._containers import rebuild, refill
from ._errors import InvalidError, MismatchError
from ._generators import GLOBAL_KEY, Generator, generator_of, global_generators
from ._leaves import ValueLeaf, about
from ._native import Slot
from ._offers import Offer, Offers
from ._paths import Key, Path, children, key_name, name, nest, starts
from ._ranks import Ranks
from ._renewal import Renewal
from ._values import is_container
from ._walk import Spot, Walk, has_usable_keys, is_stateful, is_stream, plain
from ._wrappers import Flat, GlobalRng, Merged, PerRank, Sharded

# Gives what is to stand at a place in the state, once the engine has loaded it.
Loaded = Callable[[], Any]
NOTHING: Any = object()


class Turn(enum.IntEnum):
    """When an object takes its state. Generators are last, since the others may draw numbers."""

    MODULE = 0
    OPTIMIZER = 1
    OTHER = 2
    GENERATOR = 3


class Request(NamedTuple):
    """What the caller of a load asked for."""

    strict: bool
    cast: bool
    only: set[str]
    adds_rng: bool


def check_changeable(root: Any) -> None:
    """A load returns no state, so each value needs a container that it can be put in."""
    if is_container(root) and not isinstance(root, MutableMapping | list):
        for key, item in children(root):
            check_changeable(item)
            if not is_container(item) and plain(item):
                kind = type(root).__name__
                raise InvalidError(
                    f"item {key_name(key)} of a {kind} cannot be replaced; use a dict"
                )


class Filling(Walk):
    """One pass over a state, for one source."""

    def __init__(self, ranks: Ranks, request: Request, offers: list[Offer]) -> None:
        super().__init__(ranks)
        # A checkpointer saves the global generators unasked, so no state is wrong to lack them.
        added = [it for it in offers if it.path[:-1] == (GLOBAL_KEY,) and it.copy != "shared"]
        self._above_only = {start for prefix in request.only for start in starts(prefix)}
        self.request, self._added = request, Offers(added)
        self.offers = Offers([it for it in offers if it not in added] if added else offers)
        self.ignored: list[Path] = [offer.path for offer in added]
        self.checks: list[tuple[Path, Callable[[], object]]] = []
        self.commits: list[tuple[Turn, Path, Callable[[], object]]] = []
        self._renewal, self._has_rng = Renewal(cast=request.cast), False

    def walk(self, state: Any) -> Loaded:
        root = self.visit(state, Spot())
        self.finish_objects()
        if self.request.adds_rng and not self._has_rng and self._meets((GLOBAL_KEY,)):
            if self._added.all:
                self._global_rng(Spot((GLOBAL_KEY,)))
            else:
                self.notes.append(
                    "the checkpoint has no global generators, so they stay as they are"
                )
        return root

    def visit(self, item: Any, spot: Spot) -> Loaded:
        if not self._meets(spot.path):
            # An optimizer that is loaded alone still needs its parameters' names.
            self._pass_over(item, spot)
        elif is_tensor(item) or isinstance(item, Sharded):
            return self._tensor(item, spot)
        elif is_container(item):
            return self._container(item, spot)
        elif isinstance(item, PerRank):
            return self._per_rank(item, spot)
        elif isinstance(item, Merged):
            for part in item._parts:
                check_changeable(part)
            parts = [self.visit(part, spot) for part in item._parts]
            return lambda: ([part() for part in parts], item)[1]
        elif isinstance(item, Flat):
            with about(spot.path):
                members = list(self.members(item))
            for key, member in members:
                self.tensor(member, spot.at(key))
        elif isinstance(item, GlobalRng):
            self._global_rng(spot)
        elif generator := generator_of(item):
            self._generator(generator, spot)
        elif is_stateful(item):
            self.postpone(item, spot)
        elif self._is_open(item, spot):
            return self._replacement(item, spot)
        else:
            return self.value(spot.path, item)
        return lambda: item

    def value(self, path: Path, default: Any = NOTHING, *, is_generator: bool = False) -> Loaded:
        slot, taken = Slot(), [default]
        self.leaves.value(path, ValueLeaf(slot, is_generator=is_generator))

        def loaded() -> Any:
            taken[0] = slot.take(taken[0])
            return taken[0]

        return loaded

    def grow(self, offered: list[tuple[Path, Offer]]) -> Loaded:
        """New tensors and values for leaves that the state has no place for."""
        parts = [(rest, self._new(offer)) for rest, offer in offered if offer.copy != "absent"]

        def loaded() -> Any:
            found = [(rest, it) for rest, part in parts if (it := part()) is not NOTHING]
            return nest(found) if found else NOTHING

        return loaded

    def module(self, module: Any, spot: Spot) -> None:
        from ._torch._modules import load_module

        load_module(self, module, spot)

    def optimizer(self, optimizer: Any, spot: Spot) -> None:
        from ._torch._optimizer_loading import load_optimizer

        load_optimizer(self, optimizer, spot)

    def stateful(self, stateful: Any, spot: Spot) -> None:
        offered = self.offers.under(spot.path)
        is_foreign = bool(offered) and all(offer.copy == "foreign" for _, offer in offered)
        if (stream := is_stream(stateful)) and is_foreign and self.request.strict:
            raise MismatchError(
                f"{name(spot.path)}: a {type(stateful).__name__} keeps a position for each rank, "
                "so it resumes only on the world size that saved it; `strict=False` restarts it"
            )
        # Asking a stream for its state would start its workers.
        with about(spot.path):
            template = None if stream else stateful.state_dict()
        loaded = self.visit(template, spot.inner())

        def commit() -> None:
            stateful.load_state_dict(loaded())
            if stream:
                # This makes its iterator now. Later, that would draw from the restored generator.
                stateful.state_dict()

        if offered and not is_foreign:
            self.commits.append((Turn.OTHER, spot.path, commit))
            if check := getattr(type(stateful), "_shardkeep_check", None):
                self.checks.append((spot.path, lambda: check(stateful, loaded())))

    def is_chosen(self, path: Path) -> bool:
        """Whether all that is at `path` is to be loaded."""
        only = self.request.only
        return not only or not only.isdisjoint(starts(name(path)))

    def _meets(self, path: Path) -> bool:
        """Whether anything at `path` is to be loaded."""
        return not self.request.only or self.is_chosen(path) or name(path) in self._above_only

    def _pass_over(self, item: Any, spot: Spot) -> None:
        if is_tensor(item) or isinstance(item, Sharded):
            self.tensor(item, spot, is_wanted=False)
        elif isinstance(item, Flat):
            self._pass_over(dict(self.members(item)), spot)
        elif isinstance(item, PerRank):
            self._pass_over(item.value, spot)
        elif isinstance(item, Merged):
            for part in item._parts:
                self._pass_over(part, spot)
        elif is_container(item) and has_usable_keys(item):
            for key, part in children(item):
                self._pass_over(part, spot.at(key))
        elif self.is_module(item):
            self.postpone(item, spot)

    def _is_open(self, value: Any, spot: Spot) -> bool:
        """Whether a value gives way to what was saved in its place, even if that is no value."""
        if value is None or spot.is_inner:
            return bool(self.offers.under(spot.path))
        offer = self.offers.at(spot.path)
        return isinstance(value, int | float) and offer is not None and offer.shape == ()

    def _own(self, path: Path) -> list[tuple[Path, Offer]]:
        """What may be added at `path`. What only other ranks had there is not for this one."""
        return [(rest, it) for rest, it in self.offers.under(path) if it.is_own or not rest]

    def _new(self, offer: Offer) -> Loaded:
        if offer.dtype is None:
            return self.value(offer.path)
        with about(offer.path):
            tensor = empty(offer.dtype, offer.shape, offer.framework)
        self.leaves.tensor(offer.path, tensor)
        return lambda: NOTHING if offer.copy == "foreign" else tensor

    def _replacement(self, old: Any, spot: Spot) -> Loaded:
        own = self._own(spot.path)
        grown = self.grow(own)

        def loaded() -> Any:
            new = (
                grown() if own or not is_container(old) else {} if isinstance(old, Mapping) else []
            )
            return old if new is NOTHING else refill(old, new, in_place=not spot.is_inner)

        return loaded

    def _tensor(self, tensor: Any, spot: Spot) -> Loaded:
        may_change = (
            spot.is_inner or spot.is_per_rank and 0 in getattr(tensor, "shape", ())
        ) and is_tensor(tensor)
        if may_change and (offer := self.offers.at(spot.path)):
            if offer.dtype is None:
                return self._replacement(tensor, spot)
            with about(spot.path):
                new = self._renewal.of(tensor, offer)
            if new is not None and offer.copy != "foreign":
                self.tensor(tensor, spot, is_wanted=False)
                self.add_tensor(new, spot)
                return lambda: new
        self.tensor(tensor, spot)
        return lambda: tensor

    def _container(self, container: Any, spot: Spot) -> Loaded:
        is_map, offer = isinstance(container, Mapping), self.offers.at(spot.path)
        is_value = offer is not None and offer.dtype is None
        if spot.path and (
            is_value or not is_map or not container or not has_usable_keys(container)
        ):
            is_plain = plain(container) is not None
            if (is_plain or is_value and spot.is_inner) and self.offers.under(spot.path):
                return self._replacement(container, spot)
            if is_plain or not has_usable_keys(container):
                return self.value(spot.path, container)

        template = dict(children(container))
        offered = self._own(spot.path) if spot.is_inner else []
        # In an object, a dict takes its saved order and a list its saved length.
        saved = {key_name(rest[0]): None for rest, _ in offered if rest}
        if (
            spot.is_inner
            and not is_map
            and self.is_chosen(spot.path)
            and self.offers.under(spot.path)
        ):
            kept = {it.partition(".")[0] for it in saved}
            template = {key: it for key, it in template.items() if key_name(key) in kept}
        parts = {key: self.visit(item, spot.at(key)) for key, item in template.items()}
        parts |= self._additions(template, is_map, offered) if offered else {}
        places = {key: at for at, key in enumerate(saved)}
        keys = list(parts)
        if places:
            keys.sort(key=lambda key: places.get(key_name(key), len(places)))

        def loaded() -> Any:
            found = ((key, parts[key]()) for key in keys)
            items = {k[0] if isinstance(k, tuple) else k: v for k, v in found if v is not NOTHING}
            return rebuild(container, items, in_place=not spot.is_inner)

        return loaded

    def _additions(
        self, template: dict[Key, Any], is_map: bool, offered: list[tuple[Path, Offer]]
    ) -> dict[Key, Loaded]:
        """What an object saved, and its `state_dict()` lacks now."""
        known = set(map(key_name, template))
        # Other tensors beside a dict's weights belong to another pipeline stage, or another model.
        tensors = (it.local if isinstance(it, Sharded) else it for it in template.values())
        is_closed = is_map and any(is_tensor(it) and len(it.shape) > 1 for it in tensors)
        added: dict[Key, list[tuple[Path, Offer]]] = {}
        for rest, offer in offered:
            if rest and known.isdisjoint(starts(name(rest))) and not (is_closed and offer.dtype):
                added.setdefault(rest[0], []).append((rest[1:], offer))
        return {key: self.grow(leaves) for key, leaves in added.items()}

    def _per_rank(self, wrapper: PerRank, spot: Spot) -> Loaded:
        part = self.visit(wrapper.value, spot._replace(is_per_rank=True))

        def loaded() -> PerRank:
            wrapper.value = part()
            return wrapper

        return loaded

    def _global_rng(self, spot: Spot) -> None:
        """The processes may differ in whether they use torch, and CUDA."""
        offers = self._added if spot.path == (GLOBAL_KEY,) else self.offers
        self._has_rng, offered = True, offers.under(spot.path)
        self.ignored += [offer.path for _, offer in offered]
        for key, generator in global_generators().items():
            if offers.at(spot.at(key).path) or not offered:
                self._generator(generator, spot.at(key))

    def _generator(self, generator: Generator, spot: Spot) -> None:
        state = self.value(spot.path, is_generator=True)

        def check() -> None:
            try:
                if state() is not NOTHING:
                    generator.check(state())
            except Exception as error:
                raise MismatchError(
                    f"it was saved from another kind of generator: {error}"
                ) from error

        def commit() -> None:
            if state() is not NOTHING:
                generator.load(state())

        self.checks.append((spot.path, check))
        self.commits.append((Turn.GENERATOR, spot.path, commit))

"""One handler for each kind of object, which says both how it is saved and how it is loaded.

The walks ask the registry for each object's handler, and import none. This registers those that
need only the standard library and numpy, and tells the registry where the others are.
"""

from .._state.registry import register, register_on_import
from .arrays import Array
from .containers import Container, DefaultDict, Deque, NamedTuple, Ordered
from .derived import Derived
from .generators import GlobalGenerators, RandomGenerator
from .handler import Value
from .objects import Stateful
from .records import EnumMember, Fields, Helper
from .wrappers import FlatBuffer, MergedParts, OwnValue, RanksCopies, Shard

# From the most general to the most particular.
register(Value(), Helper(), Fields())
register(Container(), Ordered(), DefaultDict(), NamedTuple(), Derived(), Deque())
register(EnumMember(), Stateful(), RandomGenerator(), Array())
register(Shard(), FlatBuffer(), OwnValue(), MergedParts(), RanksCopies(), GlobalGenerators())

register_on_import("omegaconf", "shardkeep._handlers.omegaconf")
register_on_import("torch", "shardkeep._torch.registration")

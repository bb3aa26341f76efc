"""OmegaConf's configurations, which Hydra uses. Interpolations are stored unresolved."""

from collections.abc import Mapping
from typing import Any

from omegaconf import OmegaConf, flag_override

from .._state.filling import Filling, Loaded
from .._state.labels import Label
from .._state.registry import register
from .._state.spot import Spot
from .handler import Labelled


class Configuration(Labelled):
    kind = "omegaconf"
    can_be_root = True

    def takes(self, item: Any) -> bool:
        return bool(OmegaConf.is_config(item))

    def unpack(self, item: Any) -> Any:
        return OmegaConf.to_container(item, resolve=False)

    def load(self, filling: Filling, item: Any, spot: Spot) -> Loaded:
        # Its keys are data, so it takes those that were saved.
        if spot.path and filling.is_chosen(spot.path):
            return filling.replace(item, spot)
        return super().load(filling, item, spot)

    def can_hold(self, item: Any, contents: Any) -> bool:
        return isinstance(contents, Mapping if OmegaConf.is_dict(item) else list)

    def pack(self, cls: Any, label: Label, contents: Any, like: Any) -> Any:
        if like is None or not self.can_hold(like, contents):
            return OmegaConf.create(contents)
        # A copy keeps the types of a structured configuration, and its flags.
        return self._assign(like.__deepcopy__({}), contents)

    def update(self, item: Any, new: Any) -> Any:
        return self._assign(item, self.unpack(new)) if type(item) is type(new) else new

    def _assign(self, config: Any, contents: Any) -> Any:
        old = self.unpack(config)
        with flag_override(config, ["readonly", "struct"], [False, False]):
            if isinstance(contents, list):
                config[:] = contents
                return config
            for key in old.keys() - contents.keys():
                del config[key]
            for key, item in contents.items():
                if isinstance(item, dict) and isinstance(old.get(key), dict):
                    self._assign(config[key], item)
                elif key not in old or repr(old[key]) != repr(item):
                    config[key] = item
        return config


register(Configuration())

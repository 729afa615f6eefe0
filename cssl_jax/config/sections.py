"""Sections of a config in which setting one key brings values for others."""

from collections.abc import Callable
from typing import Any

from ml_collections import ConfigDict, FrozenConfigDict

from cssl_jax.data.augment.recipe import PRESETS
from cssl_jax.models.encoders import SIZE_KEYS, EncoderSettings
from cssl_jax.training.loop import IN_STEPS

_SECTIONS = ("encoder", "augment", "train")
_BRINGS: dict[str, Callable[[Any], dict[str, Any]]] = {
    "name": lambda name: {size: getattr(EncoderSettings, size) for size in SIZE_KEYS},
    "preset": lambda name: PRESETS.get(name, {}),
    "steps": lambda steps: {"epochs": IN_STEPS} if steps else {},
}


class _Section(ConfigDict):
    """What a key brings replaces the values that came with the config, and not those set since."""

    def __setitem__(self, key: str, value: Any) -> None:
        chosen = self.__dict__.setdefault("chosen", set())
        if key in self:  # Otherwise a new section, or a copy, is being filled.
            chosen.add(key)
            for other, brought in _BRINGS[key](value).items() if key in _BRINGS else ():
                if other not in chosen:
                    super().__setitem__(other, brought)
        super().__setitem__(key, value)


def hand_over(config: ConfigDict) -> ConfigDict:
    """Marks the present values as the config's own, before a user or a flag changes it."""
    for name in () if isinstance(config, FrozenConfigDict) else {*_SECTIONS} & {*config}:
        present = config[name].to_dict(preserve_field_references=True)
        config[name] = _Section(present, type_safe=False).lock()
    return config

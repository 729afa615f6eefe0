"""The config's `encoder` section, in which a name brings its own sizes."""

from typing import Any

from ml_collections import ConfigDict, FrozenConfigDict

from cssl_jax.models.encoders import SIZE_KEYS, EncoderSettings


class _EncoderConfig(ConfigDict):
    """Setting `name` resets the sizes that came with the config, and keeps those set since."""

    def __setitem__(self, key: str, value: Any) -> None:
        chosen = self.__dict__.setdefault("chosen", set())
        if key in self:  # Otherwise a new section, or a copy, is being filled.
            chosen.add(key)
            if key == "name":
                for size in {*SIZE_KEYS} - chosen:
                    super().__setitem__(size, getattr(EncoderSettings(), size))
        super().__setitem__(key, value)


def hand_over(config: ConfigDict) -> ConfigDict:
    """Marks the encoder's present sizes as the config's own, before a user or a flag changes it."""
    if "encoder" in config and not isinstance(config, FrozenConfigDict):
        config.encoder = _EncoderConfig(config.encoder.to_dict(), type_safe=False).lock()
    return config

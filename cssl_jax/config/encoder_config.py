"""The config's `encoder` section, in which a name brings its own sizes."""

from typing import Any

from ml_collections import ConfigDict

from cssl_jax.models.encoders import SIZE_KEYS, EncoderSettings


class _EncoderConfig(ConfigDict):
    """Setting `name` resets the sizes that came with the config, and keeps those set since."""

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        inherited = self.__dict__.get("inherited", ())
        self.__dict__["inherited"] = tuple(size for size in inherited if size != key)
        if key == "name":
            self.update({size: getattr(EncoderSettings(), size) for size in inherited})

    def __setstate__(self, state: dict[str, Any]) -> None:  # For copies.
        super().__setstate__(state)
        self.__dict__["inherited"] = state.get("inherited", ())


def hand_over(config: ConfigDict) -> ConfigDict:
    """Marks the encoder's present sizes as the config's own, before a user or a flag changes it."""
    section = _EncoderConfig(dict(config.get("encoder", {})), type_safe=False)
    section.__dict__["inherited"] = SIZE_KEYS
    if "encoder" in config:
        config.encoder = section.lock()
    return config

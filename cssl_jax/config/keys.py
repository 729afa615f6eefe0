"""Config keys as dotted paths: setting them, what that brings, and which may change in a run."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from ml_collections import ConfigDict, FrozenConfigDict

from cssl_jax.config import schema
from cssl_jax.config.schema import Config
from cssl_jax.data.augment.recipe import PRESETS
from cssl_jax.errors import UserError, nearest
from cssl_jax.models.registry import SIZE_KEYS, EncoderSettings
from cssl_jax.system import paths
from cssl_jax.training.loop import IN_STEPS

# Keys that do not bear on what is trained, and so may change while a run goes on.
_FREE = (
    "data.path data.download data.cache_dir data.cache_gb data.workers data.unreadable "
    "data.ignore data.min_images data.new_images data.dates data.normalisation data.clip "
    "data.cropping train.log_every_steps "
    "train.rematerialize train.profile_steps train.fused_attention train.micro_batches "
    "checkpoint. evaluation."
)
_HOLDS_IMAGES_OUT = ("evaluation.split", "evaluation.validation_fraction")
# Setting one of these keys, in `data`, `encoder`, `augment` or `train`, brings values for others.
_BRINGS: dict[str, Callable[[Any], dict[str, Any]]] = {
    "mean": lambda values: {"normalisation": "own"} if np.size(values) else {},
    "std": lambda values: {"normalisation": "own"} if np.size(values) else {},
    "test_crop": lambda fraction: {"cropping": "own"},
    "fit": lambda fit: {"cropping": "own"},
    "pixel_range": lambda values: {"clip": True} if np.size(values) else {},
    "name": lambda name: {size: getattr(EncoderSettings, size) for size in SIZE_KEYS},
    "preset": lambda name: PRESETS.get(str(name), {}),
    "steps": lambda steps: {"epochs": IN_STEPS} if steps else {},
    "transform": lambda name: {"whiten": True},
}


class _Section(ConfigDict):
    """What a key brings replaces the values that came with the config, and not those set since."""

    def __setitem__(self, key: str, value: Any) -> None:
        chosen = self.__dict__.setdefault("chosen", set())
        if key in self:  # Otherwise a new section, or a copy, is being filled.
            chosen.add(key)
            brought = _BRINGS[key](value) if key in _BRINGS else {}
            for other in (brought.keys() & {*self}) - chosen:
                super().__setitem__(other, brought[other])
        super().__setitem__(key, value)


def as_defaults(config: ConfigDict) -> ConfigDict:
    """Marks the present values as the config's own, before a user or a flag changes it."""
    if not isinstance(config, FrozenConfigDict):
        for name in {"data", "encoder", "augment", "train"} & {*config}:
            present = config[name].to_dict(preserve_field_references=True)
            config[name] = _Section(present, type_safe=False).lock()
    return config


def override(config: ConfigDict, texts: Mapping[str, str]) -> None:
    """Sets keys from the text of `--config.KEY=TEXT` flags."""
    types = _leaf_types(schema.key_types(config.objective.name, config.strategy.name))
    for key, text in texts.items():
        if key in ("objective", "strategy", "objective.name", "strategy.name"):
            raise UserError(
                f"{key} is not set by a flag, since a method comes with its recipe. "
                "Choose the methods as in --config=configs/demo.py:moco,cassle."
            )
        if key not in types:
            raise UserError(_unknown(key, list(types), config))
        config.update_from_flattened_dict({key: schema.parse(types[key], text, key)})


def is_free(key: str) -> bool:
    return key.startswith(tuple(_FREE.split())) and key not in _HOLDS_IMAGES_OUT


def may_change(key: str, old: Any, new: Any) -> bool:
    """Between two tasks. The state's shapes, and what the tasks are, must stay."""
    section = key.partition(".")[0]
    if section in schema.METHODS:
        return all(isinstance(each, float) for each in (new if isinstance(new, tuple) else [new]))
    if key == "train.epochs":
        return bool(old and new)
    if key in ("train.precision", "train.protect_start", "train.whiten_from"):
        return False
    return is_free(key) or section in ("train", "optimizer", "augment", "guard")


def differences(old: Config, new: Config) -> dict[str, tuple[Any, Any]]:
    """The keys that affect the encoder and differ, each with its old and its new value."""
    before, after = old.flat(), new.flat()
    for section in schema.METHODS:
        before[f"own {section}"] = old.plugin_words.get(section)
        after[f"own {section}"] = words = new.plugin_words.get(section)
        if words and words.rpartition(" with code ")[0] == before[f"own {section}"]:
            del before[f"own {section}"]  # Its code was not recorded.
    if paths.absolute(old.encoder.init_from) == paths.absolute(new.encoder.init_from):
        del before["encoder.init_from"]  # One path, however it is spelt.
    if not old.data.pixel_range:  # No image has needed one so far.
        del before["data.pixel_range"]
    changed = {key: (was, after[key]) for key, was in before.items() if was != after.get(key, was)}
    # Stored preprocessing stands in for the model's, which it is not if the user chose it.
    return {k: pair for k, pair in changed.items() if not is_free(k) or pair == ("own", "model")}


def _leaf_types(types: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    leaves: dict[str, Any] = {}
    for name, hint in types.items():
        if dataclasses.is_dataclass(hint):
            leaves |= _leaf_types(schema.field_types(hint), f"{prefix}{name}.")
        elif not schema.is_constant(hint):
            leaves[prefix + name] = hint
    return leaves


def _unknown(key: str, known: list[str], config: ConfigDict) -> str:
    section, _, leaf = key.rpartition(".")
    if section in ("objective", "strategy"):
        own = [each for each in known if each.startswith(f"{section}.")]
        hint = f"Did you mean {nearest(key, own)}? " if own else ""
        hint += f"It has {', '.join(own) or 'none'}."
        return f"The {section} {config[section].name} has no config key {key}. {hint}"
    # The right name in the wrong section is a likelier slip than one of a similar spelling.
    misplaced = [each for each in known if each.rpartition(".")[2] == leaf]
    return f"There is no config key {key}. Did you mean {nearest(key, misplaced or known)}?"

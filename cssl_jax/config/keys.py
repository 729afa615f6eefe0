"""Config keys as dotted paths: setting them from text, and comparing two configs."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from flax import traverse_util
from ml_collections import ConfigDict

from cssl_jax.config import values
from cssl_jax.config.plan import Plan, key_types, resolve
from cssl_jax.errors import UserError, nearest
from cssl_jax.system import paths

# Keys that do not bear on what is trained, and so may change while a run goes on.
_FREE = (
    *("data.path", "data.download", "data.cache_dir", "data.cache_gb", "data.workers"),
    *("data.unreadable", "train.log_every_steps", "train.rematerialize", "train.profile_steps"),
    *("train.fused_attention", "train.micro_batches", "checkpoint.", "evaluation."),
    *("data.ignore", "data.min_images", "data.new_images", "data.dates"),
)
_HOLDS_IMAGES_OUT = ("evaluation.split", "evaluation.validation_fraction")


def is_free(key: str) -> bool:
    return key.startswith(_FREE) and key not in _HOLDS_IMAGES_OUT


def may_change(key: str, old: Any, new: Any) -> bool:
    """Between two tasks. The state's shapes, and what the tasks are, must stay."""
    section = key.partition(".")[0]
    if section in ("objective", "strategy"):
        return all(isinstance(each, float) for each in (new if isinstance(new, tuple) else [new]))
    if key in ("train.precision", "train.protect_start") or (
        key == "train.epochs" and not old * new
    ):
        return False
    return is_free(key) or section in ("train", "optimizer", "augment", "guard")


def changed(plan: Plan, values: Mapping[str, Any]) -> Plan:
    if not values:
        return plan
    flat = {**flatten(plan.to_dict()), **values}
    return resolve(traverse_util.unflatten_dict(flat, sep="."), plan.own)


def flatten(config: dict[str, Any]) -> dict[str, Any]:
    return traverse_util.flatten_dict(config, sep=".")


def differences(old: Plan, new: Plan) -> dict[str, tuple[Any, Any]]:
    """The keys that affect the weights and differ, each with its old and its new value."""
    before, after = flatten(old.to_dict()), flatten(new.to_dict())
    for flat, plan in (before, old), (after, new):
        for section in "objective", "strategy":
            flat[f"own {section}"] = plan.own_methods.get(section)
    if len({paths.absolute(plan.encoder.init_from) for plan in (old, new)}) == 1:
        del before["encoder.init_from"]  # One path, however it is spelt.
    if not old.data.pixel_range:  # No image has needed one so far.
        del before["data.pixel_range"]
    return {
        key: (value, after[key])
        for key, value in before.items()
        if key in after and value != after[key] and not is_free(key)
    }


def override(config: ConfigDict, texts: Mapping[str, str]) -> None:
    """Sets keys from the text of `--config.KEY=TEXT` flags."""
    types = _leaf_types(key_types(config.objective.name, config.strategy.name))
    for key, text in texts.items():
        if key in ("objective", "strategy", "objective.name", "strategy.name"):
            raise UserError(
                f"{key} is not set by a flag, since a method comes with its recipe. "
                "Choose the methods as in --config=configs/demo.py:moco,cassle."
            )
        if key not in types:
            raise UserError(_unknown(key, list(types), config))
        value = values.check(types[key], values.parse(types[key], text), key)
        config.update_from_flattened_dict({key: value})


def _leaf_types(types: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    leaves: dict[str, Any] = {}
    for name, hint in types.items():
        if dataclasses.is_dataclass(hint):
            leaves |= _leaf_types(values.field_types(hint), f"{prefix}{name}.")
        else:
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

"""From the flags of `train` to a plan, and the default name of its run."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from cssl_jax.config import files, keys, own_methods
from cssl_jax.config.plan import Plan, resolve
from cssl_jax.config.run_names import run_name


def load(config: str, references: Mapping[str, str | None]) -> tuple[ConfigDict, dict[str, Any]]:
    """The config, and by section the user's own methods: its instances, or the flags' classes."""
    loaded, own = own_methods.split(files.load_config(config))
    own |= {
        section: own_methods.load(section, text) for section, text in references.items() if text
    }
    return loaded, own


def plan_of(
    config: str, overrides: Mapping[str, str], references: Mapping[str, str | None]
) -> tuple[Plan, str]:
    """`references` has, by section, the `FILE.py:Class` of any method of the user's own."""
    loaded, own = load(config, references)
    left = dict(overrides)
    for section, method in own.items():
        texts = {key: left.pop(key) for key in overrides if key.startswith(f"{section}.")}
        own[section] = own_methods.build(section, method, texts)
    as_written = keys.flatten(loaded.to_dict())
    keys.override(loaded, left)
    changed = [key for key, value in as_written.items() if loaded[key] != value]
    plan = resolve(loaded, own)
    return plan, run_name(files.locate(config)[0].stem, loaded, changed, plan)

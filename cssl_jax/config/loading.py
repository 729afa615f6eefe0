"""From `--config` and the other flags to a config, and the default name of its run."""

import inspect
import re
import runpy
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from cssl_jax.config import keys, locate, plugins, recipes, schema
from cssl_jax.config.plan import resolve
from cssl_jax.config.schema import Config
from cssl_jax.data.dataset import digest
from cssl_jax.errors import UserError, blaming, printable
from cssl_jax.system import paths

_MAX_NAME = 120


def load_config(config: str) -> ConfigDict:
    """The config that `--config` would load.

    Args:
        config: A shipped config's name or a `.py` file, and optionally `:objective,strategy`.

    Returns:
        Its keys, to change and pass to `run`. Setting a key that does not exist is an error.

    >>> config = load_config("cifar100:byol,cassle")
    >>> config.scenario.num_tasks = 10
    """
    file, methods = locate(config)
    with blaming(file):
        get_config = runpy.run_path(str(file)).get("get_config", lambda *_: None)
        if methods and not inspect.signature(get_config).parameters:
            raise UserError(
                f"{printable(file)} fixes its methods. Remove `:{methods}`, or use another one."
            )
        loaded = get_config(methods) if methods else get_config()
    if not isinstance(loaded, ConfigDict) or not {"objective", "strategy"} <= {*loaded}:
        raise UserError(
            f"{printable(file)} needs a get_config() that returns one from cssl_jax.load_config."
        )
    return keys.as_defaults(loaded)


def load(config: str, references: Mapping[str, str | None]) -> tuple[ConfigDict, dict[str, Any]]:
    """The config, and its plugins by section: its instances, or the `FILE.py:Class` of flags."""
    loaded, own = plugins.split(load_config(config))
    own |= {section: plugins.load(section, text) for section, text in references.items() if text}
    return loaded, own


def from_flags(
    config: str, overrides: Mapping[str, str], references: Mapping[str, str | None]
) -> tuple[Config, str]:
    """The config with the flags' keys and plugins, and its run's default name."""
    loaded, own = load(config, references)
    left = dict(overrides)
    for section, method in own.items():
        texts = {key: left.pop(key) for key in overrides if key.startswith(f"{section}.")}
        own[section] = plugins.build(section, method, texts)
    as_written = schema.flatten(loaded.to_dict())
    keys.override(loaded, left)
    changed = {key: loaded[key] for key, value in as_written.items() if loaded[key] != value}
    resolved = resolve(loaded, own)
    return resolved, _run_name(locate(config)[0].stem, resolved, changed)


def _run_name(stem: str, config: Config, overridden: Mapping[str, Any]) -> str:
    """The config, the methods, the data's folder and the overrides that affect the weights."""
    parts = [stem, *config.method_names]
    if config.data.name == "folder" and config.data.path:
        parts += [paths.absolute(config.data.path).name, *_place(config)]
    for key in sorted(key for key in overridden if not keys.is_free(key)):
        value = overridden[key]
        text = ",".join(map(str, value)) if isinstance(value, tuple) else value
        parts.append(f"{key}={Path(text) if key == 'encoder.init_from' else text}")
    if config.plugins:
        parts.append(digest(config.plugin_words.values())[:8])
    return safe_name("-".join(parts))


def digest_name(config: Config) -> str:
    """For a config made in Python: the methods, and a digest of what affects the weights."""
    # Only what differs from the defaults, so that a later release's new keys change no name.
    usual = recipes.defaults(f"{config.objective_name},{config.strategy_name}")
    changed = {key: value for key, value in config.flat().items() if value != usual.get(key)}
    for key in "data.fit", "scenario.grows":  # `adapt`'s runs from before these keep their names.
        changed.pop(key, None)
    values = [f"{key}={value}" for key, value in sorted(changed.items()) if not keys.is_free(key)]
    parts = [*values, Path(config.data.path).name, *config.plugin_words.values(), *_place(config)]
    return safe_name(f"{'-'.join(config.method_names)}-{digest(parts)[:8]}")


def _place(config: Config) -> Iterable[str]:
    """A stream would take another folder of the same name for its own later tasks."""
    if config.scenario.kind == "stream":
        yield digest([str(paths.absolute(config.data.path))])[:8]


def safe_name(name: str) -> str:
    safe = re.sub(r"[^A-Za-z0-9_.,=+-]", "_", name)[:_MAX_NAME]
    return name if safe == name else f"{safe}-{digest([name])[:8]}"

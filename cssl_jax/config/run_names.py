"""The default name of a run's directory."""

import re
from collections.abc import Iterable
from pathlib import Path

from ml_collections import ConfigDict

from cssl_jax.config import keys
from cssl_jax.config.plan import Plan, defaults
from cssl_jax.data.dataset import digest
from cssl_jax.system import paths

_MAX_LENGTH = 120


def run_name(stem: str, config: ConfigDict, overridden: Iterable[str], plan: Plan) -> str:
    """The config, the methods, the data's folder and the overrides that affect the weights."""
    parts = [stem, *plan.method_names]
    if config.data.name == "folder" and config.data.path:
        parts.append(paths.absolute(config.data.path).name)
        parts += _place(config.scenario.kind, config.data.path)
    for key in sorted(key for key in overridden if not keys.is_free(key)):
        value = config[key]
        text = ",".join(map(str, value)) if isinstance(value, tuple) else value
        parts.append(f"{key}={Path(text) if key == 'encoder.init_from' else text}")
    if plan.own:
        parts.append(digest(plan.own_methods.values())[:8])
    return safe("-".join(parts))


def digest_name(plan: Plan) -> str:
    """For a config made in Python: the methods, and a digest of what affects the weights."""
    # Only what differs from the defaults, so that a later release's new keys change no name.
    usual = keys.flatten(defaults(f"{plan.objective_name},{plan.strategy_name}").to_dict())
    changed = {k: v for k, v in keys.flatten(plan.to_dict()).items() if v != usual[k]}
    values = [f"{k}={v}" for k, v in sorted(changed.items()) if not keys.is_free(k)]
    parts = [*values, Path(plan.data.path).name, *plan.own_methods.values()]
    parts += _place(plan.scenario.kind, plan.data.path)
    return safe(f"{'-'.join(plan.method_names)}-{digest(parts)[:8]}")


def _place(kind: str, path: str) -> list[str]:
    """A stream would take another folder of the same name for its own later tasks."""
    return [digest([str(paths.absolute(path))])[:8]] if kind == "stream" else []


def safe(name: str) -> str:
    safe = re.sub(r"[^A-Za-z0-9_.,=+-]", "_", name)[:_MAX_LENGTH]
    return name if safe == name else f"{safe}-{digest([name])[:8]}"

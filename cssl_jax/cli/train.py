"""`cssl-jax train`."""

from collections.abc import Mapping
from pathlib import Path

from cssl_jax import experiment
from cssl_jax.cli.summary import summarise
from cssl_jax.config import files, keys
from cssl_jax.config.plan import resolve
from cssl_jax.config.run_names import run_name
from cssl_jax.data.images import cache
from cssl_jax.system import paths, process


def train(config: str, workdir: str | None, overrides: Mapping[str, str]) -> str:
    loaded = files.load_config(config)
    as_written = keys.flatten(loaded.to_dict())
    keys.override(loaded, overrides)
    changed = [key for key, value in as_written.items() if loaded[key] != value]
    name, plan = run_name(files.locate(config)[0].stem, loaded, changed), resolve(loaded)
    if plan.data.cache_gb:
        process.keep_compiled_code(cache.directory(plan.data))
    return summarise(experiment.train(plan, paths.locate(workdir or Path("runs", name))))

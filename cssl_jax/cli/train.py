"""`cssl-jax train`."""

from collections.abc import Mapping
from pathlib import Path

from cssl_jax import experiment
from cssl_jax.cli.summary import summarise
from cssl_jax.config import files, keys
from cssl_jax.config.plan import resolve
from cssl_jax.config.run_names import run_name
from cssl_jax.data.images import cache
from cssl_jax.errors import UserError
from cssl_jax.runs import changes
from cssl_jax.runs.judging import verdicts
from cssl_jax.system import paths, process


def train(config: str | None, workdir: str | None, overrides: Mapping[str, str]) -> tuple[str, int]:
    """The text to print, and the exit status."""
    if config:
        loaded = files.load_config(config)
        as_written = keys.flatten(loaded.to_dict())
        keys.override(loaded, overrides)
        changed = [key for key, value in as_written.items() if loaded[key] != value]
        name, plan = run_name(files.locate(config)[0].stem, loaded, changed), resolve(loaded)
        path = paths.locate(workdir or Path("runs", name))
    elif workdir:
        plan = changes.go_on(path := paths.locate(workdir), overrides)
    else:
        raise UserError(
            "Give --config to start a run, such as adapt, or --workdir to go on with one."
        )
    if plan.data.cache_gb:
        process.keep_compiled_code(cache.directory(plan.data))
    outcome = experiment.train(plan, path)
    is_turned_down = any(each["outcome"] == verdicts.TURNED_DOWN for each in outcome.verdicts)
    return summarise(outcome), 3 if is_turned_down else 0

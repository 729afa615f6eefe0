"""`cssl-jax train`."""

from collections.abc import Mapping
from pathlib import Path

from cssl_jax import experiment
from cssl_jax.cli.summary import summarise
from cssl_jax.config import flagged
from cssl_jax.data.images import cache
from cssl_jax.errors import UserError
from cssl_jax.runs import changes
from cssl_jax.runs.judging import verdicts
from cssl_jax.system import paths, process


def train(
    config: str | None, workdir: str | None, overrides: Mapping[str, str], **own: str | None
) -> tuple[str, int]:
    """The text to print, and the exit status. `own` are the flags --objective and --strategy."""
    if config:
        plan, name = flagged.plan_of(config, overrides, own)
        path = paths.locate(workdir or Path("runs", name))
    elif any(own.values()):
        raise UserError("A method of your own needs --config too, for the rest of its recipe.")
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

"""`cssl-jax train`."""

from collections.abc import Mapping
from pathlib import Path

from cssl_jax import experiment
from cssl_jax.config import loading
from cssl_jax.data import cache
from cssl_jax.errors import UserError
from cssl_jax.report.summary import summarise
from cssl_jax.runs import changes, guard
from cssl_jax.system import paths, process


def train(
    config: str | None, workdir: str | None, overrides: Mapping[str, str], **plugins: str | None
) -> tuple[str, int]:
    """The text to print, and the exit status. `plugins` are --objective and --strategy."""
    if config:
        resolved, name = loading.from_flags(config, overrides, plugins)
        path = paths.locate(workdir or Path("runs", name))
    elif any(plugins.values()):
        raise UserError("A method of your own needs --config too, for the rest of its recipe.")
    elif workdir:
        path = paths.locate(workdir)
        resolved = changes.go_on(path, overrides)
    else:
        raise UserError("Give --config to start a run, such as adapt, or --workdir to resume one.")
    if resolved.data.cache_gb:
        process.keep_compiled_code(cache.directory(resolved.data))
    run, results, names, files, verdicts = experiment.train(resolved, path)
    is_rejected = any(each["outcome"] == guard.REJECTED for each in verdicts)
    return summarise(run, results, names, files), 3 if is_rejected else 0

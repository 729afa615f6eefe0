"""`cssl_jax.run`."""

import os
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from cssl_jax import console, experiment, paths
from cssl_jax.config.files import load_config
from cssl_jax.config.plan import resolve
from cssl_jax.config.run_names import digest_name
from cssl_jax.errors import UserError
from cssl_jax.objectives.base import Objective
from cssl_jax.run_directory import RunDirectory
from cssl_jax.strategies.base import Strategy


def run(
    config: ConfigDict | str,
    workdir: str | os.PathLike | None = None,
    *,
    objective: Objective | None = None,
    strategy: Strategy | None = None,
) -> dict[str, Any]:
    """Starts or resumes a run, prints its tables, and returns the content of its `results.json`.

    `objective` and `strategy` are your own instances, in place of the config's. The rest of the
    config's recipe still applies. A fault in the config or the data raises a `ValueError`.

    >>> results = run(load_config("demo:moco,cassle"), "runs/first")
    >>> results["evaluations"]["linear"]["final"]
    """
    own: dict[str, Any] = {}
    for section, method, base in (
        ("objective", objective, Objective),
        ("strategy", strategy, Strategy),
    ):
        if method is not None and not isinstance(method, base):
            raise UserError(
                f"{section} is {method!r}. Give an instance of a subclass of cssl_jax."
                f"{base.__name__}, or choose by name as in load_config('demo:moco,cassle')."
            )
        own |= {section: method} if method is not None else {}
    plan = resolve(load_config(config) if isinstance(config, str) else config, own)
    directory = RunDirectory(paths.locate(workdir or Path("runs", digest_name(plan))))
    console.show_log()
    console.show(experiment.train(plan, directory))
    return directory.results().as_stored()

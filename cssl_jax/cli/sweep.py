"""`cssl-jax sweep`: each pair of methods, with each value of the varied keys and each seed."""

import collections
import contextlib
import itertools
import logging
import math
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from cssl_jax.cli import report
from cssl_jax.config import loading, locate, plugins
from cssl_jax.config.schema import METHODS
from cssl_jax.errors import UserError, printable, some
from cssl_jax.system import accelerators, console, formats, paths, process

log = logging.getLogger(__name__)

MAX_RUNS = 10_000
_WARNINGS = 10  # Those that are shown.
_FINISHED = (0, 3)  # The second has a task that the guard rejected.


class _Methods(NamedTuple):
    config: str  # With the names that bring the recipe.
    references: dict[str, str]  # By section, the `FILE.py:Class` of any plugin.


def sweep(
    config: str,
    workdir: str,
    methods: Sequence[str],
    vary: Sequence[str],
    seeds: str,
    jobs: int | None,
    out: str | None,
    dry_run: bool,
    overrides: Mapping[str, str],
    overwrite: bool = False,
    **own: str | None,
) -> tuple[str, int]:
    """The text to print, and the exit status. `own` are the flags --objective and --strategy."""
    process.leave_accelerator()  # JAX is imported by now, so the runs inherit nothing from this.
    overrides = {"evaluation.report": "False", **overrides}  # The sweep's shows them all.
    if vary and "evaluation.split" not in dict(map(_choices, vary)):
        overrides = {"evaluation.split": "validation", **overrides}  # Test images choose nothing.
    cells = _cells(_compared(config, methods, own), vary, seeds, overrides)
    folder = paths.locate(workdir)
    train = [sys.executable, "-m", "cssl_jax.main", "train"]
    commands = [[*train, f"--workdir={folder / name}", *flags] for name, flags in cells.items()]
    if dry_run:
        return "\n".join(map(shlex.join, commands)), 0
    if paths.is_remote(folder):
        raise UserError("A sweep keeps its logs in a local --workdir. For a bucket, use --dry-run.")
    out = str(folder / formats.REPORT) if out is None else out
    names, shares, failures = list(cells), accelerators.shares(jobs, len(cells)), {}
    if out:
        report.checked(out, overwrite)

    (folder / formats.LOGS).mkdir(parents=True, exist_ok=True)
    logs = [folder / formats.LOGS / f"{name}.txt" for name in names]
    log.info("%d runs, %d at a time. They log to %s.", len(names), len(shares), logs[0].parent)
    with contextlib.closing(accelerators.run_side_by_side(commands, logs, shares)) as ended:
        for count, (i, status) in enumerate(ended, start=1):
            words = f"{names[i]} has finished."
            if status not in _FINISHED:
                words = failures[i] = f"{names[i]} failed. {_cause(logs[i], status)}"
            log.info("%d of %d: %s", count, len(names), words)

    finished = [str(folder / name) for i, name in enumerate(names) if i not in failures]
    text = report.report(finished, out, overwrite=overwrite) if out and finished else ""
    _repeat_warnings(logs)
    if failures:
        again = f"{len(failures)} of {len(names)} runs failed. The same command tries them again."
        text = "\n".join([text, again, *(failures[i] for i in sorted(failures)[:5])])
    return text.strip(), 2 if failures else 0


def _lines(file: Path) -> list[str]:
    return file.read_text(errors="replace").strip().splitlines()


def _repeat_warnings(logs: Sequence[Path]) -> None:
    """Each once, since a warning about the config or the data comes from every run."""
    runs = collections.defaultdict(list)
    for file in logs:
        for line in dict.fromkeys(_lines(file)):
            if line.startswith(console.WARNING):
                runs[line.removeprefix(console.WARNING)].append(file.stem)
    for words, names in sorted(runs.items(), key=lambda each: -len(each[1]))[:_WARNINGS]:
        log.warning("%s (In %s.)", words, some(names, 1))
    if len(runs) > _WARNINGS:
        log.warning("There are %d more warnings in %s.", len(runs) - _WARNINGS, logs[0].parent)


def _cause(file: Path, status: int) -> str:
    lines = _lines(file)
    errors = [line for line in lines if line.startswith("Error: ")]
    if status < 0 or not lines:
        return f"It was stopped by signal {-status}, perhaps for lack of memory: lower --jobs."
    return f"{(errors or lines)[-1][:300]}\n  See {printable(file)}"


def _cells(
    compared: list[_Methods], varied: Sequence[str], seeds: str, overrides: Mapping[str, str]
) -> dict[str, list[str]]:
    """The flags of `train` for each run, by its directory's name. Every run's config is checked."""
    if not re.fullmatch(r"[0-9]{1,9}(,[0-9]{1,9})*", seeds):
        raise UserError(f"--seeds is {seeds!r}, but must be whole numbers, as in --seeds=0,1,2.")
    numbers = dict.fromkeys(map(int, seeds.split(",")))
    choices = dict(map(_choices, varied))
    if "seed" in {*choices, *overrides}:
        raise UserError("A sweep sets the seed itself. Give --seeds=0,1,2.")
    if len(choices) < len(varied):
        raise UserError("A key is given twice. Give all its values in one --vary=KEY=A,B,C.")
    for key in choices.keys() & overrides.keys():  # As when a launcher's table is tried small.
        log.warning(
            "--config.%s overrides --vary, so every run has that value, whatever its name says.",
            printable(key),
        )
    count = math.prod(map(len, [compared, numbers, *choices.values()]))
    if count > MAX_RUNS:
        raise UserError(f"That is {count:,} runs, and a sweep takes {MAX_RUNS:,}. Split it.")

    lacking = [_lacking(each, [*choices, *overrides]) for each in compared]
    nowhere = set.intersection(*lacking)  # Those stay, so that their error names the known keys.
    found: dict[str, list[str]] = {}
    for each, left_out in zip(compared, (keys - nowhere for keys in lacking), strict=True):
        fixed = {key: text for key, text in overrides.items() if key not in left_out}
        options = [[(key, v) for v in own] for key, own in choices.items() if key not in left_out]
        for chosen in map(dict, itertools.product(*options)):
            name, flags = _cell(each, fixed, chosen)
            if found.setdefault(name, flags) != flags:
                raise UserError(f"Two runs would both be {name}. Rename one of the classes.")
    # Seed by seed, so that a sweep that is stopped has some runs of everything.
    runs = itertools.product(numbers, found)
    return {f"{name}-seed={seed}": [*found[name], f"--config.seed={seed}"] for seed, name in runs}


def _cell(
    methods: _Methods, fixed: dict[str, str], chosen: dict[str, str]
) -> tuple[str, list[str]]:
    plan, _ = loading.from_flags(methods.config, chosen | fixed, methods.references)
    words = [f"{key.partition('.')[2]}={text}" for key, text in chosen.items()]
    name = loading.safe_name("-".join([locate(methods.config)[0].stem, *plan.method_names, *words]))
    flags = [f"--{section}={text}" for section, text in methods.references.items()]
    flags += [f"--config.{key}={text}" for key, text in (chosen | fixed).items()]
    return name, [f"--config={methods.config}", *flags]


def _choices(text: str) -> tuple[str, list[str]]:
    """`KEY=A,B`, where a value that is a list stands in brackets."""
    key, _, listed = text.removeprefix("config.").partition("=")
    found = re.findall(r"\s*(\([^)]*\)|\[[^]]*\]|[^,]+)", listed)
    values = [each.strip() for each in found if each.strip()]
    if not values:
        raise UserError(f"--vary is {printable(text)}, but must be KEY=A,B,C.")
    return key, list(dict.fromkeys(values))


def _compared(config: str, methods: Sequence[str], own: Mapping[str, str | None]) -> list[_Methods]:
    """`--objective` and `--strategy` add a row for each of the other kind among the `methods`."""
    if not methods:
        return [_Methods(config, {section: text for section, text in own.items() if text})]
    pairs = [[part.strip() for part in each.split(",")] for each in methods]
    if objective := own.get("objective"):
        pairs += [[objective, *pair[1:]] for pair in pairs]
    if strategy := own.get("strategy"):
        pairs += [[pair[0], strategy] for pair in pairs]
    stem, compared = config.removesuffix(f":{locate(config)[1]}"), []
    for pair in dict.fromkeys(map(tuple, pairs)):
        parts = dict(zip(METHODS, pair, strict=False))
        references = {k: text for k, text in parts.items() if re.search(r"\.py(:|$)", text)}
        # A plugin takes the recipe of the config's objective, or of fine-tuning.
        named = list(pair)
        if "objective" in references:
            named[0] = plugins.split(loading.load_config(config))[0].objective.name
        if "strategy" in references:
            named[1] = "finetune"
        compared.append(_Methods(f"{stem}:{','.join(named)}", references))
    return compared


def _lacking(methods: _Methods, given: Sequence[str]) -> set[str]:
    """The keys of other methods, which these do not have."""
    loaded, own = loading.load(methods.config, methods.references)
    known = {k: plugins.key_types(own[k]) if k in own else loaded[k] for k in METHODS}
    theirs = {f"{section}.{name}" for section in METHODS for name in known[section]}
    return {key for key in given if key.partition(".")[0] in METHODS} - theirs

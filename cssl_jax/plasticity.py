"""Plasticity, which compares a run with a fine-tuning run on the same tasks."""

from collections.abc import Iterable

from cssl_jax import paths
from cssl_jax.errors import UserError
from cssl_jax.evaluation import metrics
from cssl_jax.evaluation.settings import EvaluationSettings
from cssl_jax.results import Results, is_sequence
from cssl_jax.run_directory import RunDirectory


def check(
    run: RunDirectory,
    baseline: RunDirectory,
    evaluation: EvaluationSettings,
    results: Results,
    names: Iterable[str],
) -> None:
    """Refuses a baseline that cannot serve for the evaluations `names`, before any is computed."""
    if (strategy := baseline.plan().strategy_name) != "finetune":
        raise UserError(f"--baseline must be a finetune run, but {baseline.path} is {strategy}.")
    if baseline.tasks() != run.tasks():
        raise UserError(
            f"{baseline.path} has other tasks than {run.path}. "
            "Choose a baseline with the same data, scenario and seed."
        )
    rows = range(len(run.stages()))
    if evaluation.transfer or evaluation.tasks or evaluation.encoders != "all" or len(rows) < 2:
        raise UserError(
            "Plasticity needs all the run's own tasks, scored after each of at least two. "
            "Leave --baseline out."
        )
    theirs = baseline.results()
    for name in names:
        twin = theirs.find(results.evaluations[name]["settings"])
        if not twin or not all(row in theirs.scored(twin, row) for row in rows):
            raise UserError(
                f"{baseline.path} lacks the evaluation {name} after each task. "
                "Finish that run, and evaluate it with the same flags."
            )


def add(results: Results, baseline: RunDirectory, names: Iterable[str]) -> None:
    theirs = baseline.results()
    for entry in (results.evaluations[name] for name in names):
        if is_sequence(entry) and (twin := theirs.find(entry["settings"])):
            value = metrics.plasticity(entry["accuracy"], theirs.evaluations[twin]["accuracy"])
            entry.setdefault("plasticity", {})[str(paths.absolute(baseline.path))] = value

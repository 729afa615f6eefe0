"""Plasticity, which compares a run with a fine-tuning run on the same tasks."""

from cssl_jax.errors import UserError, printable
from cssl_jax.evaluation import metrics
from cssl_jax.runs.directory import Run
from cssl_jax.runs.judging.scoring import Scorer
from cssl_jax.runs.results import is_sequence
from cssl_jax.system import paths
from cssl_jax.system.formats import Evaluation


def check(scorer: Scorer, baseline: Run) -> None:
    """Refuses a baseline that cannot serve for the scorer's evaluations, before any is computed."""
    run, evaluation = scorer.run, scorer.plan.evaluation
    if not baseline.plan.is_finetuning:
        strategy = baseline.plan.method_names[1]
        raise UserError(
            f"--baseline must be a finetune run, but {printable(baseline.path)} is {strategy}."
        )
    if baseline.tasks != run.tasks:
        raise UserError(
            f"{printable(baseline.path)} has other tasks than {printable(run.path)}. "
            "Choose a baseline with the same data, scenario and seed."
        )
    rows = range(len(run.stages))
    if evaluation.transfer or evaluation.tasks or evaluation.encoders != "all" or len(rows) < 2:
        raise UserError(
            "Plasticity needs all the run's own tasks, scored after each of at least two. "
            "Leave --baseline out."
        )
    theirs = baseline.results()
    for name, entry in _entries(scorer).items():
        twin = theirs.find(entry["settings"])
        if not twin or not all(row in theirs.scored(twin, row) for row in rows):
            raise UserError(
                f"{printable(baseline.path)} lacks the evaluation {name} after each task. "
                "Finish that run, and evaluate it with the same flags."
            )


def add(scorer: Scorer, baseline: Run) -> None:
    theirs = baseline.results()
    for entry in _entries(scorer).values():
        if is_sequence(entry) and (twin := theirs.find(entry["settings"])):
            value = metrics.plasticity(entry["accuracy"], theirs.evaluations[twin]["accuracy"])
            entry.setdefault("plasticity", {})[str(paths.absolute(baseline.path))] = value
    scorer.write()


def _entries(scorer: Scorer) -> dict[str, Evaluation]:
    """Plasticity is about accuracy on tasks still to come, which have no head yet."""
    ahead = (name for method, name in scorer.names.items() if method not in ("head", "attention"))
    return {name: scorer.results.evaluations[name] for name in ahead}

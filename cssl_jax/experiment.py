"""A whole run.

For each task: train the weights if there is an objective, fit the transform if there is one,
judge the result, commit it, and score it.
"""

import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cssl_jax.config.plan import Plan, check_devices, to_plan
from cssl_jax.config.schema import Config
from cssl_jax.data.loader import Loader
from cssl_jax.data.scenarios import Data, Task
from cssl_jax.errors import DivergedError, UserError, explaining_memory
from cssl_jax.evaluation.results import Results
from cssl_jax.features.encoder import Encoder, LinearMap
from cssl_jax.features.store import FeatureStore
from cssl_jax.models.pretrained import Pretrained
from cssl_jax.runs import guard, preflight, resume
from cssl_jax.runs.guard import Candidate, Guard
from cssl_jax.runs.run import Run
from cssl_jax.runs.scoring import Scorer
from cssl_jax.runs.training import Training
from cssl_jax.system import formats, paths
from cssl_jax.training.monitor import Callback, Monitor
from cssl_jax.training.step import random_encoder

log = logging.getLogger(__name__)


class Outcome(NamedTuple):
    run: Run
    results: Results
    evaluations: list[str]  # The names of those that were asked for.
    files: list[Path]
    verdicts: Sequence[formats.Verdict] = ()  # Those that this call has come to.


@dataclasses.dataclass(frozen=True)
class _Learner:
    run: Run
    plans: Sequence[Plan]  # Of each stage.
    images: Sequence[np.ndarray]  # Likewise.
    store: FeatureStore
    monitor: Monitor
    training: Training | None  # None where the weights are frozen.
    guard: Guard | None

    def learn(self, stage: int) -> None:
        run, kept = self.run, None
        try:
            if stage in run.history.skipped:
                guard.record_skip(run, stage)
            else:
                if self.training:
                    self.training.train(stage, self.monitor, is_judged=bool(self.guard))
                kept = self._judge(stage)
            self._commit(stage, kept)
        except DivergedError as error:
            guard.record_divergence(run, stage, error)
            if not self.guard:
                raise
            self._commit(stage, None)

    def _judge(self, stage: int) -> Candidate | None:
        if self.guard and not (self.training and self.training.has_ended(stage)):
            return self.guard.judge(stage, functools.partial(self._candidate, stage))
        fraction = self.run.history.fraction(stage)
        return self._candidate(stage, fraction) if fraction else None

    def _candidate(self, stage: int, fraction: float) -> Candidate:
        """What the stage leaves, if `fraction` of its change is kept."""
        if self.training:
            unfitted = Candidate(*self.training.end(stage, self.monitor, fraction))
        else:
            backbone = self.run.encoder(self.run.encoder_tasks[stage]).backbone
            unfitted = Candidate(backbone)
        return self._fit(unfitted, stage, fraction)

    def _fit(self, candidate: Candidate, stage: int, fraction: float) -> Candidate:
        """Frozen weights go on from the transform's state. Others take all the available images."""
        run, plan = self.run, self.plans[stage]
        state, stages = None, run.history.kept(stage)
        if not self.training:
            sizes = (sum(run.tasks[i]["train_images"] for i in own) for own in run.stages)
            is_whole = [len(own) == size for own, size in zip(self.images, sizes, strict=True)]
            state, stages = run.transform_state(stage, is_whole)
        deliveries = [self.images[i] for i in [*stages, stage] if len(self.images[i])]
        if not plan.transform or not (state or deliveries):
            return candidate
        transform = dataclasses.replace(plan.transform, strength=fraction * plan.transform.strength)
        views = transform.views_for(plan.augment, plan.seed)
        encoder, state = transform.fit(state, candidate.encoder, self.store, deliveries, views)
        # Once the weights have moved, no earlier task's state holds.
        return candidate._replace(encoder=encoder, transform_state=None if self.training else state)

    def _commit(self, stage: int, kept: Candidate | None) -> None:
        """The encoder is written last, since it marks the stage as done."""
        run, task = self.run, self.run.stages[stage][-1]
        kept = kept or Candidate(run.encoder(run.encoder_tasks[stage]))
        if self.training:
            own = self.training.commit(stage, self.monitor, kept.train_state)
            if own:
                run.write_tensors(formats.HEADS, task, own)
        if kept.transform_state:
            run.write_transform_state(stage, kept.transform_state)
        run.write_encoder(formats.ENCODERS, task, kept.encoder)
        self.monitor.skip_to(sum(run.steps[: stage + 1]))


@explaining_memory()
def train(config: Config, path: Path, callbacks: Sequence[Callback] = ()) -> Outcome:
    """Starts, resumes or continues the run at `path`."""
    began = time.monotonic()
    preflight.announce_devices()
    paths.refresh(path)
    resume.check_hosts(config)
    config, earlier = resume.check(path, config)
    check_devices(config, training=True)
    dataset, tasks = data = resume.load_data(config, earlier)
    log.info("Data: %s. %s", dataset.about, config.scenario.describe(dataset))
    config = config.with_data(pixel_range=dataset.pixel_range or config.data.pixel_range)
    if earlier:
        preflight.check_labels(config, data)
        plan, model = to_plan(config), None
    else:
        plan, model = preflight.check_new_run(config, data, Run.find(path))

    trained_on = np.concatenate([task.train for task in tasks if not task.held_out])
    with Run.lock(path), Loader(dataset, plan.data, trained_on) as loader:
        run = resume.prepare(path, plan, data)
        if not (run.has_encoder(None) or run.has_training()):
            _store_first_encoder(run, model)
        trained = run.trained_stages()
        store = FeatureStore(dataset, plan.data, plan.evaluation.batch_size, loader)
        with store, Scorer(run, plan, store, tasks) as scorer:
            if earlier and run.is_finished():
                log.info("The run in %s has finished its training.", path)
                with Monitor(sum(run.steps), sum(run.steps), path) as monitor:
                    _score(scorer, monitor)
            else:
                log.info("Run directory: %s", path)
                _learn_tasks(run, plan, tasks, store, scorer, callbacks, began)
            new = [verdict for stage, verdict in run.history.verdicts.items() if stage >= trained]
            return _close(scorer, data)._replace(verdicts=new)


def _learn_tasks(
    run: Run,
    plan: Plan,
    tasks: list[Task],
    store: FeatureStore,
    scorer: Scorer,
    callbacks: Sequence[Callback],
    began: float,
) -> None:
    images = [np.concatenate([tasks[i].train for i in stage]) for stage in run.stages]
    plans, first = run.plans(plan), run.trained_stages()
    with contextlib.ExitStack() as closing:
        judge, training, run_step = None, None, sum(run.steps[:first])
        if run.is_guarded:
            judge = closing.enter_context(Guard(run, plans[-1], tasks, store))
        if plan.trains_weights and run.stages:
            training = closing.enter_context(Training(run, plans, store, images))
            at = training.position
            first, run_step = at.task + at.ended, at.run_step
        run.forget_from(first, scorer.results)
        preflight.record_environment(run, run_step)
        preflight.announce(run, plans[first], store, tasks, first, run_step, began)
        monitor = closing.enter_context(Monitor(run_step, sum(run.steps), run.path, callbacks))
        if run_step == sum(run.steps[:first]):  # No stage is under way.
            if first and not run.has_encoder(run.encoder_tasks[first]):
                first -= 1  # The last was stopped between its checkpoint and its encoder.
            else:
                _score(scorer, monitor)
        learner = _Learner(run, plans, images, store, monitor, training, judge)
        for stage in range(first, len(images)):
            is_merged = len(run.stages[stage]) > 1
            label = "All tasks" if is_merged else f"Task {stage} ({stage + 1} of {len(images)})"
            monitor.describe(label)
            learner.learn(stage)
            monitor.describe(f"{label}, scoring")
            _score(scorer, monitor)


@explaining_memory()
def evaluate(run: Run, plan: Plan, baseline: Run | None) -> Outcome:
    """Scores a run's stored encoders by the evaluation settings of `plan`."""
    resume.check_hosts(plan)
    check_devices(plan, training=False)
    run.stored_task(None)  # It refuses a run that has no encoder.
    run = run.settled()
    with contextlib.ExitStack() as closing:
        closing.enter_context(Run.lock(run.path))
        if run.is_open_ended and not plan.evaluation.transfer:
            run = resume.with_current_labels(run, plan)
        scorer = closing.enter_context(Scorer(run, plan))
        if baseline:
            scorer.check_baseline(baseline)
        scorer.catch_up()
        if baseline:
            scorer.add_plasticity(baseline)
        return _close(scorer, None)


def _store_first_encoder(run: Run, model: Pretrained | None) -> None:
    plan = run.plan
    if model:
        run.write_pretrained_record(model.record)
        if model.linear_map and run.stages:
            log.info("This run starts from that encoder's weights, without its whitening map.")
        encoder = Encoder(model.model, plan.data, LinearMap.from_tensors(model.linear_map))
    else:
        encoder = Encoder(random_encoder(plan.backbone, plan.seed), plan.data)
    run.write_encoder(formats.ENCODERS, None, encoder)


def _score(scorer: Scorer, monitor: Monitor) -> None:
    scorer.catch_up()
    if monitor.run_step:
        monitor.record_task(scorer.run.trained_stages() - 1, scorer.latest_means())


def _close(scorer: Scorer, data: Data | None) -> Outcome:
    """Writes the report, if the run has none that is current."""
    run, files = scorer.run, [formats.RESULTS]
    if scorer.plan.evaluation.report and run.is_finished():
        if not run.files.has(formats.REPORT):
            from cssl_jax.report import page  # Matplotlib is slow to import.

            with contextlib.suppress(UserError):  # The report says that the images are missing.
                data = data or resume.own_data(run, scorer.plan)
            run.files.write(formats.REPORT, page.of_run(run, data))
        files.append(formats.REPORT)
    return Outcome(run, scorer.results, list(scorer.names.values()), [run.path / f for f in files])

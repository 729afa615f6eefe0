"""What is checked, recorded and announced before a run's long work."""

import functools
import itertools
import logging
import math
import time
from collections.abc import Sequence

import jax
import numpy as np

from cssl_jax.config.plan import Plan, check_devices, to_plan
from cssl_jax.config.schema import Config
from cssl_jax.data import readers
from cssl_jax.data.dataset import UNLABELLED, digest
from cssl_jax.data.loader import steps_per_epoch
from cssl_jax.data.scenarios import Data, Task
from cssl_jax.errors import UserError, explaining_memory, number_of, printable
from cssl_jax.features.store import CROP, FeatureStore
from cssl_jax.models.pretrained import Pretrained
from cssl_jax.ops import parallel
from cssl_jax.runs import pretrained, scoring, stream
from cssl_jax.runs.run import Run
from cssl_jax.system import accelerators, hosts, process
from cssl_jax.training import memory
from cssl_jax.training.optimizers import Optimizer

log = logging.getLogger(__name__)

_COMPILING_SECONDS, _COMPILING_A_STEP = 10, 30
_SOLVING_SECONDS = 3  # For a map on 1,536 features. It grows with their cube.
_READING = 1.1  # A pass with its images' decoding, over one without.
_PROBING_SECONDS = 3  # For one encoder on one task.
_LONG = 10**6  # Images in all steps. From here on, a trial of the step costs next to nothing.


def check_new_run(
    config: Config, data: Data, stopped: Run | None, counts_devices: bool = True
) -> tuple[Plan, Pretrained | None]:
    """The plan, and any pretrained model. A `stopped` run may have downloaded that."""
    check_labels(config, data)
    model = pretrained.load(config, stopped) if config.encoder.init_from else None
    plan = to_plan(config, encoder=model.encoder, data=model.data) if model else to_plan(config)
    check_devices(plan, training=True, counts_devices=counts_devices)
    scoring.check_numbers(plan, [task.held_out for task in data.tasks])
    for path in plan.guard.path if plan.guard.mode != "off" else ():
        readers.load(plan.data.for_other_images("folder", path), key="guard.path", quietly=True)
    if plan.evaluation.transfer and plan.evaluation.methods:
        stages = plan.stages([task.held_out for task in data.tasks])
        own = [data.tasks[i].train for i in itertools.chain(*stages) if plan.data.name == "folder"]
        trained = [each for images in own for each in stream.members(data.dataset, images)]
        scoring.transfer_data(plan, plan.data, trained, quietly=True)
    return plan, model


def check_labels(config: Config, data: Data) -> None:
    dataset, tasks = data
    if not (config.applied_objective and config.applied_objective.uses_labels):
        return
    for i in itertools.chain(*config.stages([task.held_out for task in tasks])):
        if UNLABELLED in dataset.labels[tasks[i].train]:
            raise UserError(
                f"{config.method_names[0]} learns from labels, but task {i} "
                f"({printable(tasks[i].name)}) has images without one. Label them, or choose an "
                "objective such as moco."
            )


def announce_devices() -> None:
    devices = parallel.devices()
    log.info("Devices: %d × %s.", len(devices), devices[0].device_kind)
    if warning := accelerators.unused_gpu():
        log.warning("%s", warning)


def record_environment(run: Run, run_step: int) -> None:
    devices = parallel.devices()
    hardware = {"kind": devices[0].device_kind, "count": len(devices), "hosts": jax.process_count()}
    data = digest(task["fingerprint"] for task in run.tasks)
    run.write_environment({**process.software(), "devices": hardware, "data": data}, run_step)


def announce(
    run: Run,
    plan: Plan,
    store: FeatureStore,
    tasks: Sequence[Task],
    first: int,
    run_step: int,
    began: float,
) -> None:
    """What the stages from `first` on will do, and how long all should take since `began`."""
    stages = [i for i in range(first, len(run.stages)) if i not in run.history.skipped]
    if not stages:
        return
    sizes = [sum(len(tasks[i].train) for i in run.stages[stage]) for stage in stages]
    steps = sum(run.steps[i] for i in stages) - (run_step - sum(run.steps[:first]))
    if plan.trains_weights:
        _announce_training(plan, steps)
        _warn_of_recipe(plan, min(sizes))
    else:
        _announce_fit(plan, sum(sizes))
    if plan.evaluation.view == CROP:  # Other features are not stored, so their time is not known.
        coming = [tasks[i] for stage in stages for i in run.stages[stage]]
        seconds = _seconds(run, plan, store, coming, len(stages), steps)
        log.info("It should take about %s in all.", _in_words(seconds + time.monotonic() - began))
    elif plan.trains_weights and steps * plan.train.batch_size >= _LONG:
        _announce_cost(plan, [*map(run.stage_classes, range(len(run.stages))[:2])], steps)


def _announce_cost(plan: Plan, classes: Sequence[Sequence[int]], steps: int) -> None:
    """From a trial of the second task's step, which has any teacher, on a state that is dropped."""
    step, size, devices = plan.train_step, plan.train.batch_size, parallel.devices()
    state = step.state_like(classes, ended=False)
    with explaining_memory(functools.partial(memory.advice, step, state, size)):
        if not hosts.are_several():
            needed = memory.total(memory.analyse(step, state, size // len(devices), devices))
            sizes = needed / 2**30, memory.available() / 2**30
            log.info("A step should take %.2g of each device's %.3g GiB of memory.", *sizes)
        seconds = steps * step.seconds(state, size)
    log.info("The training should take about %s, without the scoring.", _in_words(seconds))


def _in_words(seconds: float) -> str:
    if seconds < 300:
        return f"{5 * math.ceil(seconds / 5)} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} hours"


def _announce_fit(plan: Plan, images: int) -> None:
    name, strategy = plan.method_names
    log.info("Fitting the linear map (%s) in one pass over %s.", name, number_of(images, "image"))
    unused = [] if plan.is_finetuning or plan.strategy.merges_tasks else [strategy]
    if plan.evaluation.compare and (plan.train.steps or plan.optimizer != Optimizer()):
        unused += ["train.steps", "optimizer.*"]
    if unused:
        log.warning(
            "%s trains no weights, so these have no effect: %s. To train them, choose an "
            "objective, as in --config=adapt:simclr.",
            name,
            ", ".join(unused),
        )


def _announce_training(plan: Plan, steps: int) -> None:
    size, optimizer = plan.train.batch_size, plan.optimizer
    work = f"{number_of(steps, 'step')} of {size} images"
    if plan.train_step.objective.takes_gradient:
        given, rate = optimizer.learning_rate, optimizer.peak_rate(size)
        work += f", at a peak learning rate of {rate:.3g}"
        if rate != given:
            work += f" (optimizer.learning_rate is {given:g} per {optimizer.base_batch_size})"
    log.info("Training %s: %s.", " with ".join(plan.method_names), work)


def _warn_of_recipe(plan: Plan, fewest_images: int) -> None:
    """What trains, but perhaps not as it was meant to."""
    objective, size = plan.train_step.objective, plan.train.batch_size
    if fewest_images < size and not objective.single_pass:
        log.warning(
            f"A task has only {number_of(fewest_images, 'image')}, so a batch of {size} repeats "
            "some. Consider a lower train.batch_size."
        )
    epochs = plan.steps(fewest_images) / steps_per_epoch(fewest_images, size)
    if objective.takes_gradient and plan.optimizer.warmup_epochs >= epochs:
        log.warning("Each task ends within the warm-up. Consider a lower optimizer.warmup_epochs.")
    if (count := plan.train.micro_batches) > 1 and memory.takes_statistics(plan.train_step):
        log.warning(
            f"With train.micro_batches, batch norm sees about {max(2, size // count)} images at a "
            f"time, and not {size}."
        )
    for key in "blur_probability", "solarize_probability":
        given = getattr(plan.augment, key)
        if len(set(given)) > 1 and len(given) < objective.views:
            log.warning(
                f"The {objective.views} views take the {len(given)} values of augment.{key} in "
                "turn. Give one for each view."
            )


def _seconds(
    run: Run, plan: Plan, store: FeatureStore, tasks: Sequence[Task], stages: int, steps: int
) -> float:
    """From the time of one batch's features, and the forward passes that the work amounts to."""
    encoder, evaluation = run.encoder(None), plan.evaluation
    trained = np.concatenate([task.train for task in tasks])
    per_image = store.seconds_per_image(encoder, trained)

    scored = [task.images for task in tasks if len(task.test) and evaluation.methods]
    fitted = trained if plan.transform else trained[:0]
    seen = np.unique(np.concatenate([fitted, *scored]))
    passes: float = len(store.missing(encoder, seen))
    for view in plan.transform.views_for(plan.augment, plan.seed)[1:] if plan.transform else ():
        passes += len(fitted if plan.trains_weights else store.missing(encoder, fitted, view))
    if plan.trains_weights:
        step, guard = plan.train_step, plan.guard
        passes += len(seen) * min(stages, evaluation.recent_tasks or stages)
        passes += stages * len(guard.path) * guard.images * run.is_guarded
        trained_part = plan.optimizer.last_blocks(step.encoder) / len(step.encoder.blocks) or 1
        per_view = 1 + 3 * trained_part + (not plan.is_finetuning)
        passes += steps * plan.train.batch_size * step.objective.views * per_view
    probes = len(scored) + stages * min(len(scored), evaluation.recent_tasks or len(scored))
    seconds = _COMPILING_SECONDS + _COMPILING_A_STEP * plan.trains_weights
    if plan.transform:
        widths = encoder.model.joined_widths[0 if plan.transform.joins_blocks else -1 :]
        seconds += stages * round(1 + _SOLVING_SECONDS * (sum(widths) / 1536) ** 3)
        passes += stages * store.batch_size / 4  # Repeats fill each task's last batches.
    return seconds + _READING * passes * per_image + _PROBING_SECONDS * probes

"""Whether a plan's keys go together, and suit the data and the devices."""

import itertools
import logging
import os
from typing import TYPE_CHECKING

import jax

from cssl_jax.config import names
from cssl_jax.data import UNLABELLED, Data
from cssl_jax.data.loader import steps_per_epoch
from cssl_jax.errors import UserError, number_of, printable
from cssl_jax.models import Transformer
from cssl_jax.objectives.base import Objective
from cssl_jax.ops import parallel
from cssl_jax.strategies.base import Strategy
from cssl_jax.training import memory
from cssl_jax.training.optimizers import Optimizer

if TYPE_CHECKING:
    from cssl_jax.config.plan import Plan

log = logging.getLogger(__name__)

MAX_BATCH = 2**20  # However small the images, each takes time and memory to read.


def check_start(plan: "Plan") -> None:
    if not plan.encoder.init_from:
        raise UserError(
            "Keys are left to the starting weights (encoder.name or .pooling is auto, data."
            "image_size is 0, or data.mean or .std is empty), but there are none. Set "
            "encoder.init_from, or train from scratch with --config=folder."
        )


def check_training(plan: "Plan") -> None:
    encoder, optimizer = plan.train_step.encoder, plan.optimizer
    objective, strategy = plan.train_step.objective, plan.train_step.strategy
    objective_name, strategy_name = plan.method_names
    if reason := objective.refusal(encoder):
        raise UserError(f"{objective_name} cannot be used with {plan.encoder.name}: {reason}.")
    wraps = {cls: kind for kinds in names.STRATEGIES.values() for kind, cls in kinds.items()}
    if not isinstance(objective, wraps.get(type(strategy), Objective)):
        raise UserError(
            f"The config's {strategy_name} cannot wrap {objective_name}. Derive it from "
            f"cssl_jax.TwoView, or choose another strategy, as in "
            f"load_config('demo:{plan.objective_name},finetune')."
        )
    reason = strategy.refusal(objective, encoder)
    if not objective.takes_gradient and type(strategy).loss is not Strategy.loss:
        reason = "it adds to the loss, and that objective takes no gradient"
    if objective.single_pass and type(strategy).prepare is not Strategy.prepare:
        reason = "it changes the batch, and that objective takes each image once, as it is"
    if reason:
        raise UserError(
            f"{strategy_name} cannot be used with {objective_name} on "
            f"{plan.encoder.name}: {reason}. Change one of them."
        )
    if (frozen := optimizer.freeze_lowest + optimizer.freeze_deepest) > len(encoder.blocks):
        raise UserError(
            f"optimizer.freeze_lowest and .freeze_deepest add up to {frozen}, but the encoder has "
            f"{len(encoder.blocks)} blocks. Lower them."
        )
    if optimizer.train_last_blocks > len(encoder.blocks):
        raise UserError(
            f"optimizer.train_last_blocks is {optimizer.train_last_blocks}, but the encoder has "
            f"{len(encoder.blocks)} blocks. Lower it, or set it to 0 for all."
        )
    if plan.train.protect_start and not plan.encoder.init_from:
        raise UserError("train.protect_start needs weights to protect. Set encoder.init_from too.")


def check_evaluation(plan: "Plan") -> None:
    evaluation, encoder = plan.evaluation, plan.encoder.build(plan.evaluation_size)
    has_adapters, resized = plan.has_adapters, plan.evaluation_size != plan.data.image_size
    attaches = evaluation.adapters_from >= 0
    if "attention" in evaluation.methods and not isinstance(encoder, Transformer):
        raise UserError(f"{plan.encoder.name} has no attention. Remove it from evaluation.methods.")
    classifies = plan.objective.classifies and plan.train_step.objective.classifies
    if "head" in evaluation.methods and (evaluation.transfer or not classifies):
        raise UserError(
            "Only a supervised run has heads, and only for its own tasks. "
            "Remove head from evaluation.methods."
        )
    if attaches and not has_adapters:
        raise UserError("Only a glad run has adapters. Leave evaluation.adapters_from at -1.")
    if has_adapters and plan.train.whiten:
        raise UserError("A whitening map would not fit the adapters. Set train.whiten=False.")
    if resized and has_adapters and (attaches or "head" in evaluation.methods):
        raise UserError(
            "Adapters fit only the size they were trained at. Set evaluation.image_size=0."
        )


def check_data(plan: "Plan", data: Data) -> None:
    dataset, tasks = data
    if not plan.applied_objective.uses_labels:
        return
    for i in itertools.chain(*plan.stages([task.held_out for task in tasks])):
        if UNLABELLED in dataset.labels[tasks[i].train]:
            raise UserError(
                f"{plan.method_names[0]} learns from labels, but task {i} "
                f"({printable(tasks[i].name)}) has images without one. Label them, or choose an "
                "objective such as moco."
            )


def warn_of_recipe(plan: "Plan", fewest_images: int) -> None:
    """What trains, but perhaps not as it was meant to."""
    objective, augment = plan.train_step.objective, plan.augment
    if fewest_images < plan.train.batch_size and not objective.single_pass:
        log.warning(
            "A task has only %s, so a batch of %d repeats some. Consider a lower train.batch_size.",
            *(number_of(fewest_images, "image"), plan.train.batch_size),
        )
    epochs = plan.steps(fewest_images) / steps_per_epoch(fewest_images, plan.train.batch_size)
    if objective.takes_gradient and plan.optimizer.warmup_epochs >= epochs:
        log.warning("Each task ends within the warm-up. Consider a lower optimizer.warmup_epochs.")
    if (count := plan.train.micro_batches) > 1 and memory.takes_statistics(plan.train_step):
        log.warning(
            "With train.micro_batches, batch norm sees about %d images at a time, and not %d.",
            *(max(2, plan.train.batch_size // count), plan.train.batch_size),
        )
    is_tuned = plan.train.steps or plan.optimizer != Optimizer()
    if is_tuned and plan.evaluation.compare and not objective.takes_gradient:
        log.warning(
            "%s trains no weights, so train.steps and optimizer.* have no effect. To train them, "
            "choose an objective, as in --config=adapt:simclr.",
            plan.method_names[0],
        )
    for key in "blur_probability", "solarize_probability":
        if 1 < len(set(given := getattr(augment, key))) <= len(given) < objective.views:
            log.warning(
                "The %d views take the %d values of augment.%s in turn. Give one for each view.",
                *(objective.views, len(given), key),
            )


def check_devices(plan: "Plan", *, training: bool, counts_devices: bool = True) -> None:
    """Without `counts_devices`, only what holds for any."""
    sizes = {"train.batch_size": plan.train.batch_size} if training else {}
    if plan.evaluation.protocol == "paper":
        sizes["evaluation.paper.batch_size"] = plan.evaluation.paper.batch_size
    if "finetune" in plan.evaluation.methods:
        sizes["evaluation.finetune.batch_size"] = plan.evaluation.finetune.batch_size
    if training and counts_devices and plan.train.fused_attention:
        _check_fused_attention(plan)
    for key, size in (sizes | {"evaluation.batch_size": plan.evaluation.batch_size}).items():
        _check_batch_fits(plan, key, size)
    count = len(parallel.devices())
    for key, size in sizes.items():
        if counts_devices and size % count:
            raise UserError(
                f"{key} is {size}, which {count} devices cannot share evenly. "
                f"Use a multiple of {count}, such as {size + -size % count}."
            )


def _check_batch_fits(plan: "Plan", key: str, size: int) -> None:
    """Too few images are repeated to fill a batch, so a small data set is no bound on it."""
    pixels = plan.data.image_size if key == "train.batch_size" else plan.evaluation_size
    canvas = 3 * round(pixels * plan.data.canvas_scale) ** 2 or 1  # 0 px is left to the model.
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    # A host holds its share twice: as single canvases, and stacked.
    limit = min(MAX_BATCH, jax.process_count() * memory // (2 * canvas))
    if size > limit:
        why = f", since no more images of {pixels} px fit in memory" if limit < MAX_BATCH else ""
        raise UserError(f"{key} is {size:,}, but must be at most {limit:,}{why}. Lower it.")


def _check_fused_attention(plan: "Plan") -> None:
    capability = str(getattr(parallel.devices()[0], "compute_capability", ""))
    needs = {
        "a ViT": plan.encoder.name.startswith(("vit", "auto")),
        "train.precision in bfloat16": plan.train.applied_precision == "bfloat16",
        "an NVIDIA GPU from Ampere on": capability[:1].isdigit() and float(capability) >= 8,
    }
    if lacking := [need for need, is_met in needs.items() if not is_met]:
        raise UserError(f"train.fused_attention needs {' and '.join(lacking)}. Set it to False.")

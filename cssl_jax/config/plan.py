"""A config that leaves nothing open and whose keys go together, and what it builds."""

import dataclasses
import functools
import os
from collections.abc import Mapping
from typing import Any, TypeVar, cast

import jax
from flax import traverse_util
from ml_collections import ConfigDict

from cssl_jax.config import names, schema
from cssl_jax.config.schema import Config
from cssl_jax.data.batch import Views
from cssl_jax.errors import UserError
from cssl_jax.models import Backbone
from cssl_jax.objectives.base import Objective
from cssl_jax.ops import parallel
from cssl_jax.strategies.base import Strategy
from cssl_jax.training.step import TrainStep

C = TypeVar("C", bound=Config)
MAX_BATCH = 2**20  # However small the images, each takes time and memory to read.


@dataclasses.dataclass(frozen=True)
class Plan(Config):
    def __post_init__(self) -> None:
        assert self.is_complete
        if self.applied_objective and not isinstance(self.plugins.get("strategy"), str):
            self._check_methods()
        self._check_training()
        self._check_evaluation()

    @functools.cached_property
    def backbone(self) -> Backbone:
        return self.encoder.build(self.data.image_size)

    @functools.cached_property
    def train_step(self) -> TrainStep:
        objective, train = self.applied_objective, self.train
        assert objective
        backbone = self.backbone.clone(
            rematerialize=train.rematerialize,
            fused_attention=train.fused_attention,
            frozen_statistics=train.batch_norm == "frozen",
        )
        return TrainStep(
            backbone,
            objective,
            self.plugins.get("strategy") or self._strategy_for(objective),
            self.optimizer,
            Views(self.data, self.augment, objective.views),
            in_bfloat16=train.applied_precision == "bfloat16",
            protects_start=train.protect_start,
            micro_batches=train.micro_batches,
        )

    def _strategy_for(self, objective: Objective) -> Strategy:
        """A plugin may need another form of the config's strategy. Their shared keys hold."""
        forms = names.wrappers(type(objective), self.strategy_name)
        if not forms or type(self.strategy) in forms:
            return self.strategy
        keys = schema.field_types(forms[0])
        return forms[0](**{key: v for key, v in vars(self.strategy).items() if key in keys})

    def _check_methods(self) -> None:
        step, (objective_name, strategy_name) = self.train_step, self.method_names
        objective, strategy = step.objective, step.strategy
        if reason := objective.refusal(step.encoder):
            raise UserError(f"{objective_name} cannot be used with {self.encoder.name}: {reason}.")
        wraps = {cls: kind for kinds in names.STRATEGIES.values() for kind, cls in kinds.items()}
        if not isinstance(objective, wraps.get(type(strategy), Objective)):
            raise UserError(
                f"The config's {strategy_name} cannot wrap {objective_name}. Derive it from "
                f"cssl_jax.TwoView, or choose another strategy, as in "
                f"load_config('demo:{self.objective_name},finetune')."
            )
        reason = strategy.refusal(objective, step.encoder)
        if not objective.takes_gradient and type(strategy).loss is not Strategy.loss:
            reason = "it adds to the loss, and that objective takes no gradient"
        if objective.single_pass and type(strategy).prepare is not Strategy.prepare:
            reason = "it changes the batch, and that objective takes each image once, as it is"
        if reason:
            raise UserError(
                f"{strategy_name} cannot be used with {objective_name} on "
                f"{self.encoder.name}: {reason}. Change one of them."
            )

    def _check_training(self) -> None:
        optimizer, blocks = self.optimizer, len(self.backbone.blocks)
        frozen = optimizer.freeze_lowest + optimizer.freeze_deepest
        if max(frozen, optimizer.train_last_blocks) > blocks:
            raise UserError(
                "Lower optimizer.train_last_blocks, or the sum of .freeze_lowest and "
                f".freeze_deepest: the encoder has {blocks} blocks."
            )
        if self.train.protect_start and not self.encoder.init_from:
            raise UserError("train.protect_start needs weights to protect. Set encoder.init_from.")
        chosen, usual = self.train.transform, schema.TaskSettings.transform
        if not self.trains_weights and chosen not in (self.objective_name, usual):
            raise UserError(
                "train.transform is fitted after an objective has trained, and this config has "
                f"no objective. To fit {chosen} alone, write --config=adapt:{chosen}."
            )

    def _check_evaluation(self) -> None:
        evaluation, backbone = self.evaluation, self.encoder.build(self.evaluation_size)
        attaches, scores_head = evaluation.adapters_from >= 0, "head" in evaluation.methods
        if "attention" in evaluation.methods and not backbone.has_attention:
            raise UserError(f"{self.encoder.name} has no attention. Change evaluation.methods.")
        objectives = self.objective, self.applied_objective or self.objective
        has_heads = all(getattr(each, "classifies", False) for each in objectives)
        if scores_head and (evaluation.transfer or not has_heads):
            raise UserError(
                "Only a supervised run has heads, and only for its own tasks. "
                "Remove head from evaluation.methods."
            )
        if attaches and not self.has_adapters:
            raise UserError("Only a glad run has adapters. Leave evaluation.adapters_from at -1.")
        is_resized = self.evaluation_size != self.data.image_size
        if is_resized and self.has_adapters and (attaches or scores_head):
            raise UserError(
                "Adapters fit only the size they were trained at. Set evaluation.image_size=0."
            )


def resolve(
    config: ConfigDict | Mapping[str, Any], plugins: Mapping[str, Any] | None = None
) -> Config:
    """A `Plan`, unless keys are left to the pretrained model."""
    typed = schema.read(config.to_dict() if isinstance(config, ConfigDict) else config, plugins)
    if typed.is_complete:
        return Plan(**vars(typed))
    if not typed.encoder.init_from:
        raise UserError(
            "This config takes some keys from a pretrained model (encoder.name or .pooling is "
            "auto, data.image_size is 0, or data.mean or .std is empty), but it names none. Set "
            "encoder.init_from, or train from scratch with --config=folder."
        )
    return typed


def to_plan(config: Config, **sections: Any) -> Plan:
    """With these sections, which must leave no key open."""
    given = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    return Plan(**given | sections)


def changed(config: C, values: Mapping[str, Any]) -> C:
    """With other values for some keys."""
    if not values:
        return config
    nested = traverse_util.unflatten_dict({**config.flat(), **values}, sep=".")
    return cast(C, resolve(nested, config.plugins))


def check_devices(config: Config, *, training: bool, counts_devices: bool = True) -> None:
    """Whether the batches suit this machine. Without `counts_devices`, only what holds for any."""
    evaluation, training = config.evaluation, training and config.trains_weights
    sizes = {"train.batch_size": config.train.batch_size} if training else {}
    if evaluation.protocol == "paper":
        sizes["evaluation.paper.batch_size"] = evaluation.paper.batch_size
    if "finetune" in evaluation.methods:
        sizes["evaluation.finetune.batch_size"] = evaluation.finetune.batch_size
    if training and counts_devices and config.train.fused_attention:
        _check_fused_attention(config)
    for key, size in (sizes | {"evaluation.batch_size": evaluation.batch_size}).items():
        _check_batch_fits(config, key, size)
    count = len(parallel.devices())
    for key, size in sizes.items():
        if counts_devices and size % count:
            raise UserError(
                f"{key} is {size}, which {count} devices cannot share evenly. "
                f"Use a multiple of {count}, such as {size + -size % count}."
            )


def _check_batch_fits(config: Config, key: str, size: int) -> None:
    """Too few images are repeated to fill a batch, so a small data set is no bound on it."""
    pixels = config.data.image_size if key == "train.batch_size" else config.evaluation_size
    side = max(1, round(pixels * config.data.canvas_scale))  # 0 px is left to the model.
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    # A host holds its share twice: as single images, and stacked.
    limit = min(MAX_BATCH, jax.process_count() * memory // (2 * 3 * side**2))
    if size > limit:
        why = f", since no more images of {pixels} px fit in memory" if limit < MAX_BATCH else ""
        raise UserError(f"{key} is {size:,}, but must be at most {limit:,}{why}. Lower it.")


def _check_fused_attention(config: Config) -> None:
    capability = str(getattr(parallel.devices()[0], "compute_capability", ""))
    needs = {
        "a ViT": config.encoder.name == "auto" or config.encoder.family.can_fuse_attention,
        "train.precision in bfloat16": config.train.applied_precision == "bfloat16",
        "an NVIDIA GPU from Ampere on": capability[:1].isdigit() and float(capability) >= 8,
    }
    if lacking := [need for need, is_met in needs.items() if not is_met]:
        raise UserError(f"train.fused_attention needs {' and '.join(lacking)}. Set it to False.")

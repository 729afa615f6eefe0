"""A config as checked, typed objects. The fields of these classes are the config's keys.

A stored config that lacks a key takes the field's default, so the default of a new field must
be the behaviour from before it existed.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from ml_collections import ConfigDict

from cssl_jax import parallel, settings
from cssl_jax.checkpoints import CheckpointSettings
from cssl_jax.config import names
from cssl_jax.data.augment import Augment
from cssl_jax.data.dataset import DataSettings
from cssl_jax.data.scenarios import Scenario
from cssl_jax.data.views import Views
from cssl_jax.errors import UserError
from cssl_jax.evaluation.settings import EvaluationSettings
from cssl_jax.learner import Learner
from cssl_jax.models.encoders import EncoderSettings
from cssl_jax.models.transformer import Transformer
from cssl_jax.objectives.base import Objective
from cssl_jax.objectives.supervised import Supervised
from cssl_jax.optimizers import Optimizer
from cssl_jax.strategies.base import Strategy
from cssl_jax.strategies.glad import GLAD
from cssl_jax.training import TrainSettings

_METHODS = ("objective", "strategy")


@dataclasses.dataclass(frozen=True)
class Plan:
    seed: settings.Natural
    data: DataSettings
    scenario: Scenario
    augment: Augment
    encoder: EncoderSettings
    objective: Objective
    strategy: Strategy
    optimizer: Optimizer
    train: TrainSettings
    evaluation: EvaluationSettings
    checkpoint: CheckpointSettings
    objective_name: str
    strategy_name: str

    @property
    def evaluation_size(self) -> int:
        return self.evaluation.image_size or self.data.image_size

    @functools.cached_property
    def learner(self) -> Learner:
        encoder = self.encoder.build(self.data.image_size)
        views = Views(self.data, self.augment, self.objective.views)
        return Learner(encoder, self.objective, self.strategy, self.optimizer, views)

    def stages(self, held_out: Sequence[bool]) -> list[list[int]]:
        """The tasks that are trained together, in turn: one at a time, or all at once."""
        if not self.train.epochs:
            return []
        trained = [i for i, is_held_out in enumerate(held_out) if not is_held_out]
        return [trained] if self.strategy_name == "joint" else [[i] for i in trained]

    def to_dict(self) -> dict[str, Any]:
        """The config with all its keys."""
        values = dataclasses.asdict(self)
        for section in _METHODS:
            values[section] = {"name": values.pop(f"{section}_name"), **values[section]}
        return values


def defaults(methods: str) -> ConfigDict:
    """Every key at its default, for `objective,strategy`. Setting an unknown key is an error."""
    objective, strategy = names.split(methods)
    plan = _typed({"objective": {"name": objective}, "strategy": {"name": strategy}})
    return ConfigDict(plan.to_dict(), type_safe=False).lock()


def key_types(objective: str, strategy: str) -> dict[str, Any]:
    """The type of each top-level key."""
    types = settings.field_types(Plan)
    types["objective"], types["strategy"] = names.classes(objective, strategy)
    return {key: hint for key, hint in types.items() if not key.endswith("_name")}


def resolve(config: ConfigDict | dict[str, Any]) -> Plan:
    plan = _typed(config)
    _check_training(plan)
    _check_evaluation(plan)
    return plan


def _typed(config: ConfigDict | dict[str, Any]) -> Plan:
    values = config.to_dict() if isinstance(config, ConfigDict) else dict(config)
    chosen = {}
    for section in _METHODS:
        values[section] = dict(values[section])
        chosen[f"{section}_name"] = values[section].pop("name")
    types = key_types(*chosen.values())
    settings.refuse_unknown(values, types)
    values = {key: {} for key in types} | {"seed": 0} | values
    return Plan(**{key: settings.check(types[key], values[key], key) for key in types}, **chosen)


def _check_training(plan: Plan) -> None:
    encoder, optimizer = plan.learner.encoder, plan.optimizer
    if reason := plan.objective.refusal(encoder):
        raise UserError(f"{plan.objective_name} cannot be used with {plan.encoder.name}: {reason}.")
    if reason := plan.strategy.refusal(plan.objective, encoder):
        raise UserError(
            f"{plan.strategy_name} cannot be used with {plan.objective_name} on "
            f"{plan.encoder.name}: {reason}. Change one of them."
        )
    if (frozen := optimizer.freeze_lowest + optimizer.freeze_deepest) > len(encoder.blocks):
        raise UserError(
            f"optimizer.freeze_lowest and .freeze_deepest add up to {frozen}, but the encoder has "
            f"{len(encoder.blocks)} blocks. Lower them."
        )


def _check_evaluation(plan: Plan) -> None:
    evaluation, encoder = plan.evaluation, plan.encoder.build(plan.evaluation_size)
    has_adapters, resized = (
        isinstance(plan.strategy, GLAD),
        plan.evaluation_size != plan.data.image_size,
    )
    attaches = evaluation.adapters_from >= 0
    if "attention" in evaluation.methods and not isinstance(encoder, Transformer):
        raise UserError(f"{plan.encoder.name} has no attention. Remove it from evaluation.methods.")
    if "head" in evaluation.methods and (
        evaluation.transfer or not isinstance(plan.objective, Supervised)
    ):
        raise UserError(
            "Only a supervised run has heads, and only for its own tasks. "
            "Remove head from evaluation.methods."
        )
    if attaches and not has_adapters:
        raise UserError("Only a glad run has adapters. Leave evaluation.adapters_from at -1.")
    if resized and has_adapters and (attaches or "head" in evaluation.methods):
        raise UserError(
            "Adapters fit only the size they were trained at. Set evaluation.image_size=0."
        )


def check_devices(plan: Plan, *, training: bool) -> None:
    sizes = {"train.batch_size": plan.train.batch_size} if training else {}
    if plan.evaluation.protocol == "paper":
        sizes["evaluation.paper.batch_size"] = plan.evaluation.paper.batch_size
    if "finetune" in plan.evaluation.methods:
        sizes["evaluation.finetune.batch_size"] = plan.evaluation.finetune.batch_size
    count = len(parallel.devices())
    for key, size in sizes.items():
        if size % count:
            raise UserError(
                f"{key} is {size}, which {count} devices cannot share evenly. "
                f"Use a multiple of {count}, such as {size + -size % count}."
            )

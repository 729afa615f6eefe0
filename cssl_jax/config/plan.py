"""A config as checked, typed objects. The fields of these classes are the config's keys.

A stored config that lacks a key takes the field's default, so the default of a new field must
be the behaviour from before it existed.
"""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from cssl_jax import parallel, settings
from cssl_jax.checkpoints import CheckpointSettings
from cssl_jax.config import names, own_methods
from cssl_jax.data.augment import Augment
from cssl_jax.data.dataset import UNLABELLED, Dataset, DataSettings
from cssl_jax.data.scenarios import Scenario, Task
from cssl_jax.data.views import Views
from cssl_jax.errors import UserError
from cssl_jax.evaluation.settings import EvaluationSettings
from cssl_jax.learner import Learner
from cssl_jax.models.encoders import EncoderSettings
from cssl_jax.models.transformer import Transformer
from cssl_jax.models.vit import ViT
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
    # By section, a user's instances that replace the config's. A stored run has only their words.
    own: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def own_methods(self) -> dict[str, str]:
        return {section: own_methods.describe(method) for section, method in self.own.items()}

    @property
    def method_names(self) -> tuple[str, ...]:
        """The objective's and the strategy's. A user's own goes by its class."""
        named = {"objective": self.objective_name, "strategy": self.strategy_name}
        own = {section: words.partition("(")[0] for section, words in self.own_methods.items()}
        return tuple((named | own).values())

    @property
    def centre_views(self) -> Views:
        return Views(self.data, self.augment)

    @property
    def evaluation_size(self) -> int:
        return self.evaluation.image_size or self.data.image_size

    @functools.cached_property
    def learner(self) -> Learner:
        encoder = self.encoder.build(self.data.image_size)
        encoder = encoder.clone(rematerialize=self.train.rematerialize)
        if isinstance(encoder, ViT):
            encoder = encoder.clone(fused_attention=self.train.fused_attention)
        own = {section: each for section, each in self.own.items() if not isinstance(each, str)}
        objective, strategy = (own.get(section, getattr(self, section)) for section in _METHODS)
        views = Views(self.data, self.augment, objective.views)
        return Learner(encoder, objective, strategy, self.optimizer, views, self.train.in_bfloat16)

    def stages(self, held_out: Sequence[bool]) -> list[list[int]]:
        """The tasks that are trained together, in turn: one at a time, or all at once."""
        if not self.train.epochs:
            return []
        trained = [i for i, is_held_out in enumerate(held_out) if not is_held_out]
        return [trained] if self.strategy_name == "joint" else [[i] for i in trained]

    def to_dict(self) -> dict[str, Any]:
        """The config with all its keys."""
        values = dataclasses.asdict(dataclasses.replace(self, own={}))
        del values["own"]
        for section in _METHODS:
            values[section] = {"name": values.pop(f"{section}_name"), **values[section]}
        return values


def defaults(methods: str) -> ConfigDict:
    """Every key at its default, for `objective,strategy`. Setting an unknown key is an error."""
    objective, strategy = names.split(methods)
    plan = _typed({"objective": {"name": objective}, "strategy": {"name": strategy}})
    config = ConfigDict(plan.to_dict(), type_safe=False).lock()
    config.train.precision = "auto"  # The field's own default is for runs stored without the key.
    return config


def key_types(objective: str, strategy: str) -> dict[str, Any]:
    """The type of each top-level key."""
    types = settings.field_types(Plan)
    types["objective"], types["strategy"] = names.classes(objective, strategy)
    return {key: hint for key, hint in types.items() if not key.endswith(("_name", "own"))}


def resolve(config: ConfigDict | dict[str, Any], own: Mapping[str, Any] | None = None) -> Plan:
    plan = dataclasses.replace(_typed(config), own=own or {})
    if not any(isinstance(method, str) for method in plan.own.values()):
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
    objective, strategy = plan.learner.objective, plan.learner.strategy
    objective_name, strategy_name = plan.method_names
    if reason := objective.refusal(encoder):
        raise UserError(f"{objective_name} cannot be used with {plan.encoder.name}: {reason}.")
    wraps = {cls: kind for kinds in names.STRATEGIES.values() for kind, cls in kinds.items()}
    if not isinstance(objective, wraps.get(type(strategy), Objective)):
        raise UserError(
            f"The config's {strategy_name} cannot wrap {objective_name}. Choose another strategy, "
            f"as in load_config('demo:{plan.objective_name},finetune')."
        )
    if reason := strategy.refusal(objective, encoder):
        raise UserError(
            f"{strategy_name} cannot be used with {objective_name} on "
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
        isinstance(plan.learner.strategy, GLAD),
        plan.evaluation_size != plan.data.image_size,
    )
    attaches = evaluation.adapters_from >= 0
    if "attention" in evaluation.methods and not isinstance(encoder, Transformer):
        raise UserError(f"{plan.encoder.name} has no attention. Remove it from evaluation.methods.")
    if "head" in evaluation.methods and (
        evaluation.transfer or not isinstance(plan.learner.objective, Supervised)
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


def check_data(plan: Plan, dataset: Dataset, tasks: Sequence[Task]) -> None:
    if not plan.learner.objective.uses_labels:
        return
    for i in itertools.chain(*plan.stages([task.held_out for task in tasks])):
        if UNLABELLED in dataset.labels[tasks[i].train]:
            raise UserError(
                f"{plan.method_names[0]} learns from labels, but task {i} ({tasks[i].name}) "
                "has images without one. Label them, or choose an objective such as moco."
            )


def check_devices(plan: Plan, *, training: bool) -> None:
    sizes = {"train.batch_size": plan.train.batch_size} if training else {}
    if plan.evaluation.protocol == "paper":
        sizes["evaluation.paper.batch_size"] = plan.evaluation.paper.batch_size
    if "finetune" in plan.evaluation.methods:
        sizes["evaluation.finetune.batch_size"] = plan.evaluation.finetune.batch_size
    if training and plan.train.fused_attention:
        _check_fused_attention(plan)
    count = len(parallel.devices())
    for key, size in sizes.items():
        if size % count:
            raise UserError(
                f"{key} is {size}, which {count} devices cannot share evenly. "
                f"Use a multiple of {count}, such as {size + -size % count}."
            )


def _check_fused_attention(plan: Plan) -> None:
    capability = str(getattr(parallel.devices()[0], "compute_capability", ""))
    needs = {
        "a ViT": isinstance(plan.learner.encoder, ViT),
        "train.precision in bfloat16": plan.train.in_bfloat16,
        "an NVIDIA GPU from Ampere on": capability[:1].isdigit() and float(capability) >= 8,
    }
    if lacking := [need for need, is_met in needs.items() if not is_met]:
        raise UserError(f"train.fused_attention needs {' and '.join(lacking)}. Set it to False.")

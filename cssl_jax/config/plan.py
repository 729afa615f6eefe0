"""A config as checked, typed objects. The fields of these classes are the config's keys.

A stored config that lacks a key takes the field's default, so the default of a new field must
be the behaviour from before it existed.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Self

from ml_collections import ConfigDict

from cssl_jax import fields
from cssl_jax.config import checks, names, own_methods, values
from cssl_jax.data import Augment, Data, DataSettings, Scenario, Views
from cssl_jax.data.sources import readers
from cssl_jax.data.sources.deliveries import Past
from cssl_jax.evaluation.harm import GuardSettings
from cssl_jax.evaluation.settings import EvaluationSettings
from cssl_jax.models import ADAPTERS, ResNet, ViT
from cssl_jax.models.encoders import EncoderSettings
from cssl_jax.objectives.base import Objective
from cssl_jax.strategies.base import Strategy
from cssl_jax.training.checkpoints import CheckpointSettings
from cssl_jax.training.loop import TrainSettings
from cssl_jax.training.optimizers import Optimizer
from cssl_jax.training.step import TrainStep

_METHODS = ("objective", "strategy")
_LEFT_TO_WEIGHTS = ("image_size", "mean", "std")


@dataclasses.dataclass(frozen=True)
class Plan:
    seed: fields.Natural
    data: DataSettings
    scenario: Scenario
    augment: Augment
    encoder: EncoderSettings
    objective: Objective
    strategy: Strategy
    optimizer: Optimizer
    train: TrainSettings
    evaluation: EvaluationSettings
    guard: GuardSettings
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
    def method_titles(self) -> tuple[str, ...]:
        """Those names as a paper has them."""
        return tuple(
            name if section in self.own else names.title(name, getattr(self, section))
            for section, name in zip(_METHODS, self.method_names, strict=True)
        )

    @property
    def is_finetuning(self) -> bool:
        return self.strategy_name == "finetune" and "strategy" not in self.own

    @property
    def has_adapters(self) -> bool:
        return ADAPTERS in self.strategy.task_parts and "strategy" not in self.own

    @property
    def is_complete(self) -> bool:
        """Whether no key is left for the starting weights to decide."""
        data, is_open = self.data, "auto" in (self.encoder.name, self.encoder.pooling)
        return bool(data.image_size and data.mean and data.std) and not is_open

    @property
    def applied_objective(self) -> Objective:
        own = self.own.get("objective")
        return own if isinstance(own, Objective) else self.objective

    @property
    def centre_views(self) -> Views:
        return Views(self.data, self.augment)

    @property
    def evaluation_size(self) -> int:
        return self.evaluation.image_size or self.data.image_size

    @functools.cached_property
    def train_step(self) -> TrainStep:
        encoder = self.encoder.build(self.data.image_size)
        encoder = encoder.clone(rematerialize=self.train.rematerialize)
        if isinstance(encoder, ViT):
            encoder = encoder.clone(fused_attention=self.train.fused_attention)
        if isinstance(encoder, ResNet):
            encoder = encoder.clone(frozen_statistics=self.train.batch_norm == "frozen")
        objective, own = self.applied_objective, self.own.get("strategy")
        strategy = own if isinstance(own, Strategy) else self._strategy_for(objective)
        views = Views(self.data, self.augment, objective.views)
        train = self.train
        options = train.applied_precision == "bfloat16", train.protect_start, train.micro_batches
        return TrainStep(encoder, objective, strategy, self.optimizer, views, *options)

    @functools.cached_property
    def whitening_step(self) -> TrainStep | None:
        """For `train.whiten`. Once the weights have moved, no earlier task's sums hold."""
        if not (self.train.whiten and self.applied_objective.takes_gradient):
            return None
        whiten = names.OBJECTIVES["whiten"]().weakened(self.train.whiten_strength)
        views = Views(self.data, self.augment, whiten.views)
        return TrainStep(self.train_step.encoder, whiten, Strategy(), self.optimizer, views)

    def _strategy_for(self, objective: Objective) -> Strategy:
        """A user's objective may need another form of the config's strategy. Shared keys hold."""
        forms = names.wrappers(type(objective), self.strategy_name)
        if not forms or type(self.strategy) in forms:
            return self.strategy
        keys = values.field_types(forms[0])
        return forms[0](**{key: v for key, v in vars(self.strategy).items() if key in keys})

    def stages(self, held_out: Sequence[bool]) -> list[list[int]]:
        """The tasks that are trained together, in turn: one at a time, or all at once."""
        if not self.train.epochs:
            return []
        trained = [i for i, is_held_out in enumerate(held_out) if not is_held_out]
        return [trained] if self.strategy.merges_tasks else [[i] for i in trained]

    def steps(self, images: int, tasks: int = 1) -> int:
        """Of a stage with so many images and tasks."""
        return self.train.length(images, self.applied_objective.single_pass, tasks)

    def completed(self, encoder: Mapping[str, Any], data: Mapping[str, Any]) -> "Plan":
        """With the keys that were left open taken from these sections, and then checked."""
        if self.is_complete:
            return self
        left = {key: data[key] for key in _LEFT_TO_WEIGHTS if not getattr(self.data, key)}
        plan = dataclasses.replace(
            self,
            encoder=self.encoder.completed(values.check(EncoderSettings, encoder, "encoder")),
            data=values.check(DataSettings, vars(self.data) | left, "data"),
        )
        return _checked(plan)

    def completed_like(self, other: "Plan") -> "Plan":
        return self.completed(vars(other.encoder), vars(other.data))

    def load_data(self, past: Past, quietly: bool = False) -> Data:
        """The data in their tasks. An open-ended scenario's follow those of the `past`."""
        known = past if self.scenario.is_open_ended else None
        dataset = readers.load(self.data, self.scenario.domains, known, quietly=quietly)
        return Data(dataset, self.scenario.tasks(dataset, self.seed, self.evaluation.validation))

    def with_precision(self, precision: Any) -> Self:
        return dataclasses.replace(self, train=dataclasses.replace(self.train, precision=precision))

    def with_data(self, **values: Any) -> Self:
        return dataclasses.replace(self, data=dataclasses.replace(self.data, **values))

    def with_evaluation(self, evaluation: EvaluationSettings) -> Self:
        return dataclasses.replace(self, evaluation=evaluation)

    def to_dict(self) -> dict[str, Any]:
        """The config with all its keys."""
        config = dataclasses.asdict(dataclasses.replace(self, own={}))
        del config["own"]
        for section in _METHODS:
            config[section] = {"name": config.pop(f"{section}_name"), **config[section]}
        return config


def defaults(methods: str) -> ConfigDict:
    """Every key at its default, for `objective,strategy`. Setting an unknown key is an error."""
    objective, strategy = names.split(methods)
    plan = _typed({"objective": {"name": objective}, "strategy": {"name": strategy}})
    config = ConfigDict(plan.to_dict(), type_safe=False).lock()
    config.train.precision = "auto"  # The field's own default is for runs stored without the key.
    if (objective, strategy) == ("simclr", "osiris"):
        config.objective.temperature = 0.1  # Its paper's.
    return config


def key_types(objective: str, strategy: str) -> dict[str, Any]:
    """The type of each top-level key."""
    types = values.field_types(Plan)
    types["objective"], types["strategy"] = names.classes(objective, strategy)
    return {key: hint for key, hint in types.items() if not key.endswith(("_name", "own"))}


def resolve(config: ConfigDict | dict[str, Any], own: Mapping[str, Any] | None = None) -> Plan:
    return _checked(dataclasses.replace(_typed(config), own=own or {}))


def _checked(plan: Plan) -> Plan:
    if not plan.is_complete:  # It is checked once the weights are known.
        checks.check_start(plan)
        return plan
    if not any(isinstance(method, str) for method in plan.own.values()):
        checks.check_training(plan)
    checks.check_evaluation(plan)
    return plan


def _typed(config: ConfigDict | dict[str, Any]) -> Plan:
    given = config.to_dict() if isinstance(config, ConfigDict) else dict(config)
    chosen = {}
    for section in _METHODS:
        given[section] = dict(given[section])
        chosen[f"{section}_name"] = given[section].pop("name")
    types = key_types(*chosen.values())
    values.refuse_unknown(given, types)
    given = {key: {} for key in types} | {"seed": 0} | given
    return Plan(**{key: values.check(types[key], given[key], key) for key in types}, **chosen)

"""A config as checked, typed objects. The fields of these classes are the config's keys.

A stored config that lacks a key takes the field's default, so the default of a new field must
be the behaviour from before it existed.
"""

import dataclasses
import functools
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
from cssl_jax.evaluation.evaluator import EvaluationSettings
from cssl_jax.learner import Learner
from cssl_jax.models.encoders import EncoderSettings
from cssl_jax.objectives.base import Objective
from cssl_jax.optimizers import Optimizer
from cssl_jax.strategies.base import Strategy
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
    def joint(self) -> bool:
        return self.strategy_name == "joint"

    @functools.cached_property
    def learner(self) -> Learner:
        views = Views(self.data, self.augment)
        return Learner(self.encoder.build(), self.objective, self.strategy, self.optimizer, views)

    def to_dict(self) -> dict[str, Any]:
        """The config with all its keys."""
        values = dataclasses.asdict(self)
        for section in _METHODS:
            values[section] = {"name": values.pop(f"{section}_name"), **values[section]}
        return values


def defaults(methods: str) -> ConfigDict:
    """Every key at its default, for `objective,strategy`. Setting an unknown key is an error."""
    objective, strategy = names.split(methods)
    plan = resolve({"objective": {"name": objective}, "strategy": {"name": strategy}})
    return ConfigDict(plan.to_dict(), type_safe=False).lock()


def key_types(objective: str, strategy: str) -> dict[str, Any]:
    """The type of each top-level key."""
    types = settings.field_types(Plan)
    types["objective"], types["strategy"] = names.classes(objective, strategy)
    return {key: hint for key, hint in types.items() if not key.endswith("_name")}


def resolve(config: ConfigDict | dict[str, Any]) -> Plan:
    values = config.to_dict() if isinstance(config, ConfigDict) else dict(config)
    chosen = {}
    for section in _METHODS:
        values[section] = dict(values[section])
        chosen[f"{section}_name"] = values[section].pop("name")
    types = key_types(*chosen.values())
    settings.refuse_unknown(values, types)
    values = {key: {} for key in types} | {"seed": 0} | values
    return Plan(**{key: settings.check(types[key], values[key], key) for key in types}, **chosen)


def check_devices(plan: Plan, *, training: bool) -> None:
    sizes = {"train.batch_size": plan.train.batch_size} if training else {}
    if plan.evaluation.protocol == "paper":
        sizes["evaluation.paper.batch_size"] = plan.evaluation.paper.batch_size
    count = len(parallel.devices())
    for key, size in sizes.items():
        if size % count:
            raise UserError(
                f"{key} is {size}, which {count} devices cannot share evenly. "
                f"Use a multiple of {count}, such as {size + -size % count}."
            )

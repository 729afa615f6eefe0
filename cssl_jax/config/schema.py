"""A config as typed values. The fields of its sections are the config's keys.

A stored config that lacks a key takes the field's default. So the default of a new field must
be the behaviour from before it existed, unless runs/migrations.py sets that.
"""

import csv
import dataclasses
import functools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Self, get_args, get_origin, get_type_hints

import pydantic
from flax import traverse_util

from cssl_jax import fields
from cssl_jax.config import identity, names
from cssl_jax.data.augment.recipe import Augment
from cssl_jax.data.scenarios import Scenario
from cssl_jax.data.settings import DataSettings
from cssl_jax.errors import UserError, nearest
from cssl_jax.evaluation.harm import GuardSettings
from cssl_jax.evaluation.settings import EvaluationSettings
from cssl_jax.features.transform import Transform
from cssl_jax.models import ADAPTERS
from cssl_jax.models.registry import EncoderSettings
from cssl_jax.objectives.base import Objective
from cssl_jax.strategies.base import Strategy
from cssl_jax.training.loop import TrainSettings
from cssl_jax.training.optimizers import Optimizer
from cssl_jax.training.positions import CheckpointSettings

METHODS = ("objective", "strategy")
_type_hints: Callable[..., dict[str, Any]] = functools.cache(get_type_hints)


@dataclasses.dataclass(frozen=True)
class TaskSettings(TrainSettings):
    """The section `train`: how a task's weights are trained, and what is then fitted on them."""

    whiten: bool = False  # Whether `transform` is fitted after training.
    whiten_strength: fields.Fraction = 1.0  # That transform's strength.
    whiten_from: Literal["blocks", "last_block"] = "blocks"  # The features that `whiten` reads.
    # The linear map that is fitted after training.
    transform: Literal[*names.TRANSFORMS] = "whiten"  # type: ignore[valid-type]


@dataclasses.dataclass(frozen=True)
class Config:
    """Each value is valid. Some may be left to a pretrained model, which makes it a `Plan`."""

    seed: fields.Natural
    data: DataSettings
    scenario: Scenario
    augment: Augment
    encoder: EncoderSettings
    objective: Objective | Transform  # With a transform in this place, no weight is trained.
    strategy: Strategy
    optimizer: Optimizer
    train: TaskSettings
    evaluation: EvaluationSettings
    guard: GuardSettings
    checkpoint: CheckpointSettings
    objective_name: str
    strategy_name: str
    # By section, a user's instances that replace the config's. A stored run has only their words.
    plugins: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def is_complete(self) -> bool:
        is_open = "auto" in (self.encoder.name, self.encoder.pooling)
        return bool(self.data.image_size and self.data.mean and self.data.std) and not is_open

    @property
    def plugin_words(self) -> dict[str, str]:
        return {section: identity.describe(method) for section, method in self.plugins.items()}

    @property
    def method_names(self) -> tuple[str, ...]:
        """The objective's and the strategy's. A plugin goes by its class."""
        named = {"objective": self.objective_name, "strategy": self.strategy_name}
        own = {section: words.partition("(")[0] for section, words in self.plugin_words.items()}
        return tuple((named | own).values())

    @property
    def method_titles(self) -> tuple[str, ...]:
        """Those names as a paper has them."""
        return tuple(
            name if section in self.plugins else names.title(name, getattr(self, section))
            for section, name in zip(METHODS, self.method_names, strict=True)
        )

    @property
    def is_finetuning(self) -> bool:
        return self.strategy_name == "finetune" and "strategy" not in self.plugins

    @property
    def trains_weights(self) -> bool:
        return "objective" in self.plugins or isinstance(self.objective, Objective)

    @property
    def applied_objective(self) -> Objective | None:
        """None where no weight is trained, and for a stored plugin, whose code is not known."""
        objective = self.plugins.get("objective", self.objective)
        return objective if isinstance(objective, Objective) else None

    @property
    def transform(self) -> Transform | None:
        """What is fitted after each task."""
        if isinstance(self.objective, Transform) and not self.trains_weights:
            chosen = self.objective
        elif self.train.whiten:
            chosen = names.TRANSFORMS[self.train.transform](strength=self.train.whiten_strength)
        else:
            return None
        return chosen if self.train.whiten_from == "blocks" else chosen.on_last_block()

    @property
    def has_adapters(self) -> bool:
        is_built_in = self.trains_weights and "strategy" not in self.plugins
        return is_built_in and ADAPTERS in self.strategy.task_parts

    @property
    def evaluation_size(self) -> int:
        return self.evaluation.image_size or self.data.image_size

    def stages(self, held_out: Sequence[bool]) -> list[list[int]]:
        """The tasks that are learned together, in turn: one at a time, or all at once."""
        if not self.train.epochs:
            return []
        trained = [i for i, is_held_out in enumerate(held_out) if not is_held_out]
        return [trained] if self.strategy.merges_tasks else [[i] for i in trained]

    def steps(self, images: int, tasks: int = 1) -> int:
        """Of a stage with so many images and tasks. In a run's curves a fit counts as one pass."""
        is_one_pass = getattr(self.applied_objective, "single_pass", not self.trains_weights)
        return self.train.length(images, is_one_pass, tasks)

    def with_data(self, **values: Any) -> Self:
        return dataclasses.replace(self, data=dataclasses.replace(self.data, **values))

    def to_dict(self) -> dict[str, Any]:
        """The config with all its keys, and any constant that has an unusual value."""
        config: dict[str, Any] = {key: _as_stored(getattr(self, key)) for key in _SECTIONS}
        for section in METHODS:
            config[section] = {"name": getattr(self, f"{section}_name"), **config[section]}
        return config

    def flat(self) -> dict[str, Any]:
        return flatten(self.to_dict())


_SECTIONS = [field.name for field in dataclasses.fields(Config)][:-3]


def read(config: Mapping[str, Any], plugins: Mapping[str, Any] | None = None) -> Config:
    given: dict[str, Any] = {**{key: {} for key in _SECTIONS}, "seed": 0, **config}
    chosen = {}
    for section in METHODS:
        given[section] = dict(given[section])
        chosen[f"{section}_name"] = check(str, given[section].pop("name", None), f"{section}.name")
    values = _checked_fields(key_types(*chosen.values()), given, prefix="")
    return Config(**values, **chosen, plugins=plugins or {})


def flatten(config: Mapping[str, Any]) -> dict[str, Any]:
    return traverse_util.flatten_dict(config, sep=".")


def key_types(objective: str, strategy: str) -> dict[str, Any]:
    """The type of each top-level key."""
    types = {key: hint for key, hint in field_types(Config).items() if key in _SECTIONS}
    types["objective"], types["strategy"] = names.classes(objective, strategy)
    return types


def field_types(cls: Any) -> Mapping[str, Any]:
    hints = _type_hints(cls, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}


def is_constant(hint: Any) -> bool:
    return fields.CONSTANT in getattr(hint, "__metadata__", ())


def check(hint: Any, value: Any, key: str) -> Any:
    """`value` as the type `hint`, or an error that names `key` and what it may be."""
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        if not isinstance(value, Mapping):
            raise UserError(f"{key} is {value!r}, but should be a section of keys.")
        return hint(**_checked_fields(field_types(hint), value, f"{key}."))
    if key.endswith(".path") and _is_list(hint) and isinstance(value, str | os.PathLike):
        value = [value] if value else []
    return _validated(hint, _as_builtin(value), key, strict=True)


def parse(hint: Any, text: str, key: str) -> Any:
    """A flag's text as the type `hint`. A list is `a,b`, `(a, b)` or `['a', 'b']`."""
    if not _is_list(hint):
        return _validated(hint, text, key, strict=False)
    text = text.strip().replace("\n", " ")
    if text[:1] + text[-1:] in ("()", "[]"):
        text = text[1:-1]
    quote = '"' if '"' in text else "'"  # Quotes keep a comma inside an item.
    items = next(csv.reader([text], quotechar=quote, skipinitialspace=True), [])
    return _validated(hint, [item.strip() for item in items if item.strip()], key, strict=False)


def _validated(hint: Any, value: Any, key: str, strict: bool) -> Any:
    try:
        return _validator(hint).validate_python(value, strict=strict)
    except pydantic.PydanticUserError:  # A plugin's field may have any type.
        raise UserError(f"{key} has a type that no flag can give. Set it in Python.") from None
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
    if fault["type"] in ("missing", "too_long"):
        raise UserError(f"{key} is {value!r}, but should have {len(get_args(hint))} values.")
    subject = f"A value of {key}" if fault["loc"] else key
    should = re.sub(r"^.*?should |, unable .*", "", fault["msg"]).replace("valid tuple", "list")
    raise UserError(f"{subject} is {fault['input']!r}, but should {should}.")


def _checked_fields(types: Mapping[str, Any], given: Mapping[str, Any], prefix: str) -> dict:
    for name in given.keys() - types.keys():
        hint = f" Did you mean {prefix}{nearest(name, types)}?" if types else ""
        raise UserError(f"There is no config key {prefix}{name}.{hint}")
    return {name: check(types[name], value, prefix + name) for name, value in given.items()}


@functools.cache
def _validator(hint: Any) -> pydantic.TypeAdapter:
    return pydantic.TypeAdapter(hint, config={"allow_inf_nan": False})


def _is_list(hint: Any) -> bool:
    """Also where it is annotated, or may be None."""
    return any(get_origin(each) is tuple for each in (hint, *get_args(hint)[:1]))


def _as_builtin(value: Any) -> Any:
    """NumPy's numbers and arrays become Python's, lists become tuples, and paths become text."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return tuple(map(_as_builtin, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _as_stored(value: Any) -> Any:
    if not dataclasses.is_dataclass(value):
        return value
    return {
        name: _as_stored(getattr(value, name))
        for name, hint in field_types(type(value)).items()
        if not (is_constant(hint) and getattr(value, name) == getattr(type(value), name))
    }

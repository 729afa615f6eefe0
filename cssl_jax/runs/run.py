"""A stored run with its methods: each task's plan, and the one way to a stored encoder."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from cssl_jax.config import keys
from cssl_jax.config.plan import Plan, changed, resolve, to_plan
from cssl_jax.errors import UserError, printable, quoted, some
from cssl_jax.features.encoder import Encoder, LinearMap, Tensors
from cssl_jax.features.index import Converted, FeatureFile
from cssl_jax.models import ADAPTERS, MLP, Model, state_dicts
from cssl_jax.models.pretrained import linear_map
from cssl_jax.runs import migrations, sums
from cssl_jax.runs.store import RunStore
from cssl_jax.system import formats, paths
from cssl_jax.system.formats import ENCODERS, HEADS, TRANSFORMS, TURNED_DOWN

log = logging.getLogger(__name__)


def when(task: int | None) -> str:
    return "before any training" if task is None else f"after task {task}"


def record_of(plan: Plan) -> dict[str, Any]:
    """What `config.json` has of a plan."""
    config = plan.to_dict()
    config["data"]["new_images"] = "ask"  # An answer is for the images that were asked about.
    # Absolute, so that `evaluate` finds the data from any directory.
    for section in config["data"], config["evaluation"]["transfer"]:
        section["path"] = section["path"] and str(paths.absolute(section["path"]))
    return {"config": config, "own_methods": plan.plugin_words}


class Selection(NamedTuple):
    """The encoder that a user has asked for."""

    encoder: Encoder
    about: str  # One line, with none of the user's text.
    is_rejected: bool  # It is a candidate that never became current.
    is_provisional: bool  # The latest was asked for, and a later one is still to come.
    can_attach: bool  # Whether its task has adapters.


class Run(RunStore):
    @functools.cached_property
    def plan(self) -> Plan:
        return to_plan(resolve(self.record["config"], self.record["own_methods"]))

    def plans(self, first: Plan) -> list[Plan]:
        """Each stage's, and last the one for a stage to come, from the keys that `first` has.

        Between changes they are one object, and so share their compiled step.
        """
        plans = [first]
        for stage in range(max([len(self.stages), *self.history.changes]) + 1):
            own = self.history.changes.get(stage, {})
            plans.append(changed(plans[-1], {k: v for k, v in own.items() if not keys.is_free(k)}))
        return plans[1:]

    @functools.cached_property
    def steps(self) -> list[int]:
        """Of each stage."""
        counts = (sum(self.tasks[i]["train_images"] for i in stage) for stage in self.stages)
        return [*map(Plan.steps, self.plans(self.plan), counts, map(len, self.stages))]

    def curves(self) -> dict[str, dict[int, float]]:
        """Each logged metric, by the run's step."""
        found: dict[str, dict[int, float]] = {}
        last = sum(self.steps)  # Later ones were rolled back.
        for row in (row for row in self.logged() if row["step"] <= last):
            for name in (name for name in row if name != "step"):
                found.setdefault(name, {})[row["step"]] = row[name]
        return found

    def encoder(
        self, task: int | None, image_size: int | None = None, folder: str = ENCODERS
    ) -> Encoder:
        """The one that was current after a task, or with None before any."""
        data = dataclasses.replace(
            self.plan.data, image_size=image_size or self.plan.data.image_size
        )
        tensors = self.with_weights(self.tensors(folder, task))
        model = state_dicts.load_backbone(self.plan.encoder.build(data.image_size), tensors)
        return Encoder(model, data, LinearMap.from_tensors(tensors), task)

    def attach(self, model: Model, task: int, folder: str = HEADS) -> tuple[Model, np.ndarray]:
        """A backbone with one task's head and adapters, and the head's classes."""
        tensors, parts = self.tensors(folder, task), {*model.params}
        classes = tensors.pop("classes", np.array([]))
        if len(classes):
            model = model.add("head", MLP((model.feature_dim, len(classes))), jax.random.key(0))
        if any(name.startswith(f"{ADAPTERS}.") for name in tensors):
            model = model.with_adapters()
        for part in model.params.keys() - parts:
            own = {n.partition(".")[2]: t for n, t in tensors.items() if n.startswith(f"{part}.")}
            model = state_dicts.from_torch(model, part, own)
        return model, classes

    def with_adapters(self, encoder: Encoder, task: int, folder: str = HEADS) -> Encoder:
        """It has no linear map, since that was fitted on the features without them."""
        model = self.attach(encoder.model, task, folder)[0].only("encoder", ADAPTERS)
        return dataclasses.replace(encoder, model=model, linear_map=None)

    def tensors(self, folder: str, task: int | None) -> Tensors:
        name = f"{folder}/{formats.weights_name(task)}"
        return state_dicts.from_bytes(self.files.read(name), self.path / name)

    def write_tensors(self, folder: str, task: int | None, tensors: Mapping[str, Any]) -> None:
        content = state_dicts.to_bytes({name: np.asarray(x) for name, x in tensors.items()})
        self.files.write(f"{folder}/{formats.weights_name(task)}", content)

    def with_weights(self, own: Tensors) -> Tensors:
        """A file that has only a linear map, or nothing, shares the first encoder's weights."""
        if own.keys() - linear_map(own).keys():
            return own
        first = self.tensors(ENCODERS, None)
        return {name: first[name] for name in first.keys() - linear_map(first).keys()} | own

    def write_encoder(self, folder: str, task: int | None, encoder: Encoder) -> None:
        is_shared = task is not None and not self.plan.trains_weights and self.has_encoder(None)
        tensors = encoder.tensors()
        self.write_tensors(folder, task, linear_map(tensors) if is_shared else tensors)

    def write_transform_state(self, stage: int, state: Tensors) -> None:
        chain, lacking = self._stored_sums(stage)
        packed = sums.pack(state, [] if lacking else chain)
        self.write_tensors(TRANSFORMS, self.stages[stage][-1], packed)

    def _stored_sums(self, stage: int) -> tuple[list[Tensors], list[int]]:
        """The files of the newest sound state before a stage, and the kept stages that it lacks."""
        chain, kept = list[Tensors](), self.history.kept(stage)
        for i, each in reversed([*enumerate(kept)]):
            later, chain = chain, []
            with contextlib.suppress(UserError, FileNotFoundError):
                stored = self.tensors(TRANSFORMS, self.stages[each][-1])
                if stored.pop(formats.CHECKSUM, None) == formats.checksum(stored):
                    chain = [stored, *later]
            if chain and sums.is_whole(chain[0]):
                return chain, kept[i + len(chain) :]
        return [], kept

    def transform_state(
        self, stage: int, has_images: Sequence[bool]
    ) -> tuple[Tensors | None, list[int]]:
        """The newest sound state from before a stage, and the kept stages that it lacks."""
        chain, lacking = self._stored_sums(stage)
        if gone := [each for each in lacking if not has_images[each]]:
            file = self.path / TRANSFORMS / formats.weights_name(self.stages[lacking[0]][-1])
            raise UserError(
                f"{printable(file)} is damaged or missing, and the images of task {some(gone)} "
                "are gone. Continuing would forget what was learned from them.\nRestore the file "
                f"or the images, or give them up: {self.rollback_command(gone[0])}"
            )
        return sums.unpack(chain) or None, lacking

    def stored_task(self, task: int | str | None) -> int | None:
        """Whose file has the encoder after `task`, at the "start", or else the current one."""
        stored = [*filter(self.has_encoder, self.encoder_tasks[: self.trained_stages() + 1])]
        if not stored:
            raise UserError(f"{printable(self.path)} has no encoder yet. Train it first.")
        if task is None:
            return self.current_task()
        for each in stored:
            if task == ("start" if each is None else each):
                return each
        if trained := [each for each in stored if each is not None]:
            remedy = f"It has those after task {some(trained, 100)}. Choose one, or `start`."
        else:
            remedy = "It has only the one from before any training. For that, name the task start."
        if self.plan.strategy.merges_tasks:
            remedy = f"A {self.plan.strategy_name} run has one, under its last task. {remedy}"
        raise UserError(f"{printable(self.path)} has no encoder after task {task!r}. {remedy}")

    def select(self, task: int | str | None, adapters: bool = False) -> Selection:
        """A task that is named gives its candidate, if the guard rejected that."""
        own = self.stored_task(task)
        if task is None and self.stages and not (self.trained_stages() or self.history.rollbacks):
            raise UserError(
                f"{printable(self.path)} has not finished its first task. Wait for it, or run "
                "`cssl-jax train` again. For the encoder from before any training, name the task "
                "start, as in --task=start."
            )
        verdict = self.history.verdicts.get(self.encoder_tasks.index(own) - 1)
        is_rejected = task is not None and bool(verdict and not verdict["fraction"])
        is_rejected = is_rejected and self.has_encoder(own, TURNED_DOWN)
        is_provisional = task is None and self.trained_stages() < len(self.stages)
        can_attach = self.plan.has_adapters and own is not None and not is_rejected
        if adapters and not can_attach:
            raise UserError("Only a trained task of a glad run has adapters. Leave out --adapters.")
        encoder = self.encoder(own, folder=TURNED_DOWN if is_rejected else ENCODERS)
        if adapters and own is not None:
            encoder = self.with_adapters(encoder, own)
        about = f"Using the run's encoder from {when(own)}."
        if is_rejected:
            about += " The guard rejected it."
        elif is_provisional:
            about += " That is the latest so far: the run has not finished."
        return Selection(encoder, about, is_rejected, is_provisional, can_attach)

    def source_of(self, file: FeatureFile) -> tuple[Encoder, FeatureFile]:
        """The encoder that made a file of features, and the file in today's format."""
        file = migrations.with_fingerprint(file, self._candidates(file))
        if file.record.get("is_presumed"):
            log.warning(
                "%s has no fingerprint of its own, and its first images were not found, so it is "
                "assumed, but not checked, that this run made it.",
                file.path,
            )
        for encoder in self._candidates(file):
            if encoder.fingerprint == file.record["fingerprint"]:
                return encoder, file
        raise UserError(
            f"{printable(file.path)} was not made by any encoder that {printable(self.path)} has, "
            "so its features cannot be compared with this run's.\nGive the run that made it, "
            f"restore what was deleted from {ENCODERS}/ or {formats.SET_ASIDE}/, or embed "
            "the images again."
        )

    def converted(self, file: FeatureFile, encoder: Encoder) -> tuple[Converted, Encoder]:
        """A file's rows as `encoder` gives them. Without a pixel range it takes the file's."""
        source, file = self.source_of(file)
        own, theirs = encoder.data.pixel_range, source.data.pixel_range
        encoder = encoder.with_data(pixel_range=own or theirs)
        # Without a range, the file had no image that one would bear on.
        if convert := source.with_data(pixel_range=theirs or own).converter_to(encoder):
            return Converted(file, convert), encoder
        cause = "differs from this one in more than its linear map"
        if source.input_dim < encoder.input_dim:
            cause = "reads only the last block, where this one reads several"
        flags = f"--task={'start' if source.task is None else source.task}"
        if source.model.has_adapters or encoder.model.has_adapters:
            flags += " and --adapters" if source.model.has_adapters else " and without --adapters"
        raise UserError(
            f"{printable(file.path)} is from the encoder {when(source.task)}, which {cause}, so "
            "its features cannot be converted.\n"
            f"`cssl-jax search {quoted(self.path)} {quoted(file.path)} IMAGES` still works, with "
            f"the old encoder, as does embed with {flags}, unless that task was rolled back. Or "
            "embed the images again."
        )

    def _candidates(self, file: FeatureFile) -> Iterator[Encoder]:
        """All that were stored under the file's task, the oldest first, and the current one."""
        reading = {key: tuple(file.record.get(key, ())) for key in formats.READING_KEYS}
        places = [
            (within, folder, file.record.get("task"))
            for within in [*(f"{folder}/" for folder in self.rollback_folders()), ""]
            for folder in (ENCODERS, TURNED_DOWN)
        ]
        for within, folder, task in dict.fromkeys([*places, ("", ENCODERS, self.current_task())]):
            if not self.has_encoder(task, within + folder):
                continue
            encoder = self.encoder(task, folder=within + folder).with_data(**reading)
            is_adapted = (
                file.record.get("adapters") and self.plan.has_adapters and folder == ENCODERS
            )
            if is_adapted and task is not None and self.has_encoder(task, within + HEADS):
                encoder = self.with_adapters(encoder, task, within + HEADS)
            if (encoder.feature_dim,) == file.shape[1:]:
                yield encoder

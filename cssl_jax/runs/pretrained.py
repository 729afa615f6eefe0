"""`encoder.init_from`: the starting weights, and the keys that are left to them."""

import dataclasses
import functools
import logging
import re
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from cssl_jax.config.plan import Plan
from cssl_jax.data import DataSettings
from cssl_jax.data.dataset import digest
from cssl_jax.data.images.preprocessing import Preprocessing
from cssl_jax.errors import UserError, some
from cssl_jax.models import Model
from cssl_jax.models.weights import architectures, networks, published, weight_files
from cssl_jax.models.weights.architectures import Stated
from cssl_jax.runs import provenance
from cssl_jax.runs.directory import Run
from cssl_jax.system import formats, hosts, paths

log = logging.getLogger(__name__)

_CPU_SIZE = 112  # A quarter of the usual work.
_USUAL_SIZE, _LARGEST_SIZE = 224, 384  # DINOv2's positions are for 518 px, but it is used at 224.
_WEIGHTS_SUFFIXES = (".safetensors", ".pth", ".pt", ".ckpt", ".bin", ".tar")


class Start(NamedTuple):
    model: Model
    record: formats.StartRecord | None


def load(plan: Plan) -> tuple[Plan, Start]:
    """The plan completed, and its weights. The first host reads them, so all have the same."""
    if not hosts.are_several():
        return _load(plan)
    once = functools.cache(lambda: _load(plan))
    content = hosts.from_first(
        lambda: weight_files.to_bytes(weight_files.tensors_of(once()[1].model))
    )
    config = hosts.from_first(lambda: once()[0].to_dict())
    record = hosts.from_first(lambda: once()[1].record)
    plan = plan.completed(config["encoder"], config["data"])
    tensors = weight_files.from_bytes(content, Path(plan.encoder.init_from))
    return plan, Start(weight_files.encoder_from(plan.train_step.encoder, tensors), record)


def downloaded(run: Run | None, plan: Plan) -> tuple[Plan, Start] | None:
    """From a run that was stopped before its first checkpoint, so that the hub is not needed."""
    if run and run.plan.encoder.init_from == plan.encoder.init_from and run.has_encoder(None):
        record, completed = provenance.start(run.files), plan.completed_like(run.plan)
        is_same = completed.train_step.encoder == run.plan.train_step.encoder
        is_same &= plan.is_complete or bool(record and record.get("asked") == _asked(plan))
        if record and record["revision"] and is_same:
            return completed, Start(run.encoder(None), record)
    return None


def _asked(plan: Plan) -> str:
    """What was given of the keys that a model can fill in."""
    return digest(map(repr, [plan.encoder, plan.data.image_size, plan.data.mean, plan.data.std]))


def _load(plan: Plan) -> tuple[Plan, Start]:
    name, asked = plan.encoder.init_from, _asked(plan)
    try:
        source = _read(name, plan.data.download)
        network = networks.find(source.tensors, plan.encoder.network)
        is_open = plan.encoder.name == "auto"
        if is_open and source.stated.unsupported:
            raise published.refusal(source.stated)
        if not plan.is_complete:
            plan = _complete(plan, network, source.stated)
        model = _fit(plan, network, source.stated, is_open)
    except FileNotFoundError as error:
        raise UserError(f"encoder.init_from is {name}, which lacks {error}. Restore it.") from error
    except UserError as error:
        raise UserError(f"encoder.init_from is {name}. {error}") from error
    _check_unseen(name, source.stated, plan)
    revision = f" at revision {source.revision[:7]}" if source.revision else ""
    log.info(
        "The encoder starts from %s%s: %s, at %d px.",
        *(name, revision, plan.encoder.describe(), plan.data.image_size),
    )
    if network.others:
        log.info(
            "Of its networks, %s is taken. For %s, set encoder.network to that.",
            *(network.name or "the outermost", some(network.others)),
        )
    if model.is_whitened and plan.train.epochs:
        log.info("Its whitening map is not carried on: the run starts from the weights below it.")
    record: formats.StartRecord = {
        "name": name,
        "revision": source.revision,
        "sha256": source.sha256,
        "network": network.name,
        "asked": asked,
        "license": source.license,
    }
    return plan, Start(model, record)


def _complete(plan: Plan, network: networks.Network, stated: Stated) -> Plan:
    found = dataclasses.replace(architectures.of_tensors(network.tensors), **stated.encoder)
    guesses = []
    if plan.encoder.name == "auto" and found.name.startswith("vit") and not found.heads:
        heads = plan.encoder.heads or architectures.usual_heads(found.width, network.name)
        if not heads:
            raise UserError("Its tensors do not tell its attention heads. Set encoder.heads.")
        found = dataclasses.replace(found, heads=heads)
        guesses += [] if plan.encoder.heads else [f"encoder.heads={heads}"]
    if found.stem == "small" and not stated.is_ours and plan.encoder.small_stem_padding == 1:
        guesses.append("encoder.small_stem_padding=1 (solo-learn's is 2)")
    if not stated.mean and not (plan.data.mean and plan.data.std):
        guesses.append("ImageNet's data.mean and data.std")
    if guesses:
        log.info("The model does not say, so the usual is taken: %s.", "; ".join(guesses))

    size = stated.image_size or architectures.own_size(found, network.tensors)
    if not stated.is_ours:
        size = size if size <= _LARGEST_SIZE else _USUAL_SIZE
        size = min(size, _CPU_SIZE) if jax.default_backend() == "cpu" else size
        size += -size % found.stride
    mean, std = stated.mean or DataSettings.mean, stated.std or DataSettings.std
    return plan.completed(vars(found), {"image_size": size, "mean": mean, "std": std})


def _fit(plan: Plan, network: networks.Network, stated: Stated, is_open: bool) -> Model:
    antialias = not network.is_from_transformers if stated.antialias is None else stated.antialias
    try:
        return weight_files.encoder_from(plan.train_step.encoder, network.tensors, antialias)
    except UserError as error:
        remedy = (
            f"encoder.name is {plan.encoder.name}. To take the model's own architecture, pass "
            "--config.encoder.name=auto --config.data.image_size=0, or use --config=adapt."
        )
        if is_open:
            remedy = "Choose a plain ResNet, ViT or Swin, or DINOv2 up to large."
        raise UserError(f"{error}\n{remedy}") from error


def _check_unseen(name: str, stated: Stated, plan: Plan) -> None:
    """Compares the settings that change the features but no tensor's shape."""
    theirs, ours = stated.encoder, plan.encoder.with_sizes()
    if not ours.name.startswith("resnet") and theirs.get("heads", ours.heads) != ours.heads:
        raise UserError(
            f"{name} has {theirs['heads']} attention heads, and this encoder {ours.heads}. "
            f"Pass --config.encoder.heads={theirs['heads']}."
        )
    keys = ["pooling", "norm_epsilon"] if ours.name.startswith("vit") else []
    for key in keys or (["small_stem_padding"] if ours.stem == "small" else []):
        if (value := theirs.get(key, getattr(ours, key))) != getattr(ours, key):
            log.warning("For the features of %s, pass --config.encoder.%s=%s.", name, key, value)
    normalisation = stated.mean, stated.std
    if stated.mean and not np.allclose(normalisation, (plan.data.mean, plan.data.std), atol=1e-3):
        mean, std = (",".join(f"{value:g}" for value in values) for values in normalisation)
        log.warning(
            "%s was trained with another normalisation. To match it, pass "
            "--config.data.mean=%s --config.data.std=%s.",
            *(name, mean, std),
        )


def _read(name: str, download: bool) -> published.Published:
    if name.startswith(("http://", "https://")):
        raise UserError("For a model on Hugging Face, give only its name: owner/model.")
    path = paths.locate(name)
    if (path / formats.TASKS).exists():
        run = Run.open(path)
        if not run.is_finished():
            raise UserError(
                "That run has not finished. Finish it, or give one of the files in its encoders/."
            )
        path = path / formats.ENCODERS / formats.weights_name(run.encoder_tasks[-1])
    if path.is_file():
        if path.parent.name != formats.ENCODERS or not (path.parents[1] / formats.TASKS).exists():
            return published.from_file(path)
        theirs = Run.open(path.parents[1]).plan
        preprocessing = Preprocessing.of(theirs.data).as_stored()
        stated = architectures.of_export(vars(theirs.encoder.with_sizes()), preprocessing)
        return dataclasses.replace(published.from_file(path), stated=stated)
    if any((path / file).is_file() for file in published.FILES):
        return published.from_folder(path)
    is_local = path.suffix in _WEIGHTS_SUFFIXES or path.exists()
    is_a_name = not is_local and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(@[\w.-]+)?", name)
    if is_a_name and "@" not in name and path.parent.is_dir():  # A mistyped path stays private.
        raise UserError(
            f"At that path there are no weights. If it is a model on Hugging Face, write {name}"
            f"@main, since there is also a folder {path.parent}."
        )
    if not is_a_name:
        raise UserError(
            "At that path there are no weights. Give a run's directory, a file of weights, a "
            "model's folder, or a name on Hugging Face such as timm/resnet18.a1_in1k."
        )
    return published.from_hub(name, download)

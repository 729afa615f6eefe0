"""`encoder.init_from`: a pretrained model's weights, and the keys that it fills in."""

import dataclasses
import logging
import re
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from cssl_jax.data.dataset import digest
from cssl_jax.data.settings import DataSettings
from cssl_jax.errors import UserError, some
from cssl_jax.models import hub, state_dicts
from cssl_jax.models.base import Backbone
from cssl_jax.models.layers import Tensors
from cssl_jax.models.model import Model
from cssl_jax.models.registry import FAMILIES, EncoderSettings
from cssl_jax.system import formats

log = logging.getLogger(__name__)

_CPU_SIZE = 168  # About half the work of 224 px. Below it, photographs lose over a point.
_USUAL_SIZE, _LARGEST_SIZE = 224, 384  # DINOv2's positions are for 518 px, but it is used at 224.
# The authors of DINO score its teacher, and those of MoCo and BYOL the network with the gradients.
_FIRST, _LAST = "teacher", "encoder_k|momentum|target|student|frozen|ema"


class Pretrained(NamedTuple):
    encoder: EncoderSettings  # With nothing left open, as is `data`.
    data: DataSettings
    model: Model
    record: formats.StartRecord
    linear_map: Tensors  # Any tensors `whitening.*` that came with the weights.


class _Network(NamedTuple):
    tensors: Tensors
    name: str  # Where it is in the file, such as `state_dict.module.encoder_q`.
    family: type[Backbone]


def load(
    encoder: EncoderSettings,
    data: DataSettings,
    read: Callable[[str, bool], hub.Checkpoint] = hub.read,
) -> Pretrained:
    """The model that `encoder.init_from` names. `read` takes that name and `data.download`."""
    name, asked, is_auto = encoder.init_from, request_digest(encoder, data), encoder.name == "auto"
    try:
        if name.startswith(("http://", "https://")):
            raise UserError("For a model on Hugging Face, give only its name: owner/model.")
        source = read(name, data.download)
        network = _find_network(source.tensors, encoder.network)
        encoder, data = _complete(encoder, data, network, source.config)
        model = _fit(encoder.build(data.image_size), network.tensors, is_auto)
        _compare(encoder, data, source.config)
    except UserError as error:
        raise UserError(f"encoder.init_from is {name}. {error}") from error
    revision = f" at revision {source.revision[:7]}" if source.revision else ""
    kind = encoder.describe()
    log.info("The encoder starts from %s%s: %s, at %d px.", name, revision, kind, data.image_size)
    record: formats.StartRecord = {
        "name": name,
        "revision": source.revision,
        "sha256": source.sha256,
        "network": network.name,
        "asked": asked,
        "license": source.license,
    }
    return Pretrained(encoder, data, model, record, linear_map(network.tensors))


def request_digest(encoder: EncoderSettings, data: DataSettings) -> str:
    """A digest of the keys that a pretrained model can fill in."""
    return digest(map(repr, [encoder, data.image_size, data.mean, data.std]))


def linear_map(tensors: Tensors) -> Tensors:
    return {name: t for name, t in tensors.items() if name.startswith(f"{formats.WHITENING}.")}


def filled_in(data: DataSettings, theirs: hub.ModelConfig | DataSettings) -> DataSettings:
    """With the size and normalisation of `theirs`, unless the user has chosen others."""
    own = (data.mean, data.std) if data.normalisation == "own" else ((), ())
    mean, std = tuple(own[0] or theirs.mean), tuple(own[1] or theirs.std)
    size = data.image_size or theirs.image_size
    return dataclasses.replace(data, image_size=size, mean=mean, std=std)


def _find_network(tensors: Tensors, wanted: str) -> _Network:
    """The network whose name holds `wanted`, or else the one that its authors would score."""
    found = {
        name.removesuffix(mark): family
        for family in FAMILIES
        for name in tensors
        for mark in family.marks
        if f".{name}".endswith(f".{mark}")
    }
    if not found:
        known = " or ".join(family.__name__ for family in FAMILIES)
        raise UserError(
            f"It holds no {known} in timm's, torchvision's or transformers' names. "
            f"Its tensors are {some(tensors, 3) or 'none: save model.state_dict(), not the model'}."
        )
    matching = [prefix for prefix in found if wanted in prefix]
    if not matching:
        choice = f"Choose from {some((prefix.rstrip('.') for prefix in found), 9)}."
        remedy = choice if len(found) > 1 else "Leave encoder.network out."
        raise UserError(f"It has no network {wanted}. {remedy}")
    prefix = min(matching, key=lambda p: (_FIRST not in p, bool(re.search(_LAST, p))))
    others = [other for other in found if other != prefix]
    if others:
        log.info(
            "Of the model's networks, %s is taken. For %s, set encoder.network to that.",
            prefix.rstrip(".") or "the outermost",
            some(other.rstrip(".") for other in others),
        )
    inner = tuple(other for other in others if other.startswith(prefix))
    names = [name for name in tensors if name.startswith(prefix) and not name.startswith(inner)]
    own = {name.removeprefix(prefix): tensors[name] for name in names}
    return _Network(own, prefix.rstrip("."), found[prefix])


def _complete(
    encoder: EncoderSettings, data: DataSettings, network: _Network, config: hub.ModelConfig
) -> tuple[EncoderSettings, DataSettings]:
    """Fills in open keys from the model's config, else from its tensors, else as is usual."""
    family = network.family
    try:
        shown, usual, size = family.recognise(family.rename(network.tensors), network.name)
    except (IndexError, KeyError, ValueError) as error:
        raise UserError(f"Its tensors do not make a {family.__name__}: {error!r}.") from error
    theirs = EncoderSettings(**(shown | usual | dict(config.encoder)))
    guesses = []
    for key, value in usual.items() if encoder.name == "auto" else ():
        if key not in config.encoder and getattr(encoder, key) == getattr(EncoderSettings, key):
            if not value:
                raise UserError(f"Its tensors do not tell encoder.{key}. Set that key.")
            guesses.append(f"encoder.{key}={value}")
    if not config.mean and not (data.mean and data.std):
        guesses.append("ImageNet's data.mean and data.std")
    if guesses:
        log.info("The model does not say, so the usual is taken: %s.", "; ".join(guesses))

    size = config.image_size or size
    if not config.is_ours:
        size = size if size <= _LARGEST_SIZE else _USUAL_SIZE
        size = min(size, _CPU_SIZE) if jax.default_backend() == "cpu" else size
        stride = theirs.patch_size << (len(theirs.depths) - 1) if theirs.patch_size else 1
        size += -size % stride
    mean = config.mean or data.mean or DataSettings.mean
    std = config.std or data.std or DataSettings.std
    return encoder.completed(theirs), filled_in(data, hub.ModelConfig({}, mean, std, size))


def _fit(backbone: Backbone, tensors: Tensors, is_auto: bool) -> Model:
    try:
        return state_dicts.load_backbone(backbone, tensors)
    except UserError as error:
        remedy = (
            "To take the model's own architecture, pass --config.encoder.name=auto "
            "--config.data.image_size=0, or use --config=adapt."
        )
        raise UserError(f"{error}\n{hub.SUPPORTED if is_auto else remedy}") from error


def _compare(encoder: EncoderSettings, data: DataSettings, config: hub.ModelConfig) -> None:
    """Checks the settings that change the features but no tensor's shape."""
    name, backbone = encoder.init_from, encoder.build(data.image_size)
    for key, value in config.encoder.items():
        if key == "window":  # Its biases are resized.
            continue
        if dataclasses.replace(encoder, **{key: value}).build(data.image_size) != backbone:
            flag = f"--config.encoder.{key}={value}"
            if key == "heads":
                raise UserError(f"encoder.heads must match the pretrained model. Pass {flag}.")
            log.warning("For the features of %s, pass %s.", name, flag)
    theirs = config.mean, config.std
    if config.mean and not np.allclose(theirs, (data.mean, data.std), atol=1e-3):
        mean, std = (",".join(f"{value:g}" for value in values) for values in theirs)
        flags = f"--config.data.mean={mean} --config.data.std={std}"
        log.warning("%s was trained with another normalisation. To match it, pass %s.", name, flags)

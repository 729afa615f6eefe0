"""`encoder.init_from`: a pretrained model's weights, and the keys that it fills in."""

import dataclasses
import itertools
import logging
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from cssl_jax.data.dataset import digest
from cssl_jax.data.settings import DataSettings
from cssl_jax.errors import UserError, some
from cssl_jax.models import configs, hub, state_dicts
from cssl_jax.models.base import Backbone
from cssl_jax.models.layers import Tensors
from cssl_jax.models.model import Model
from cssl_jax.models.preprocessors import Preprocessor
from cssl_jax.models.registry import FAMILIES, SIZE_KEYS, EncoderSettings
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
        model = _fit(encoder.build(data.image_size), network.tensors, source.config, is_auto)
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
        **source.license,  # type: ignore[typeddict-item]
    }
    return Pretrained(encoder, data, model, record, linear_map(network.tensors))


def request_digest(encoder: EncoderSettings, data: DataSettings) -> str:
    """A digest of the keys that a pretrained model can fill in."""
    asked = [getattr(data, key) for key in (*Preprocessor._fields, "normalisation", "cropping")]
    return digest(map(repr, [encoder, *asked]))


def linear_map(tensors: Tensors) -> Tensors:
    return {name: t for name, t in tensors.items() if name.startswith(f"{formats.WHITENING}.")}


def filled_in(data: DataSettings, theirs: Preprocessor | DataSettings) -> DataSettings:
    """With the size and preprocessing of `theirs`, but for what the user has chosen."""
    own = (data.mean, data.std) if data.normalisation == "own" else ((), ())
    keys: dict[str, Any] = {"mean": own[0] or theirs.mean, "std": own[1] or theirs.std}
    if data.cropping == "model" and theirs.fit:
        keys |= {"fit": theirs.fit, "test_crop": theirs.test_crop}
    if data.interpolation == "auto":
        keys["interpolation"] = theirs.interpolation
    return dataclasses.replace(data, image_size=data.image_size or theirs.image_size, **keys)


def _find_network(tensors: Tensors, wanted: str) -> _Network:
    """The network whose name holds `wanted`, or else the one that its authors would score."""
    found = {}
    for family, name in itertools.product(FAMILIES, tensors):
        if marks := [mark for mark in family.marks if f".{name}".endswith(f".{mark}")]:
            found[name.removesuffix(max(marks, key=len))] = family
    if not found:
        known = ", ".join(family.__name__ for family in FAMILIES)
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
            "The file holds several networks, and %s is used. To use %s, set encoder.network to "
            "that name.",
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
        tensors = network.tensors if config.is_ours else family.rename(network.tensors)
        shown, usual, size = family.recognise(tensors, network.name)
    except (IndexError, KeyError, ValueError) as error:
        raise UserError(f"Its tensors do not make a {family.__name__}: {error!r}.") from error
    guesses = []
    for key, value in usual.items():
        is_set = getattr(encoder, key) != getattr(EncoderSettings, key)
        if not (is_set or key in config.encoder or (key in SIZE_KEYS and encoder.name != "auto")):
            if not value:
                raise UserError(
                    f"The value of encoder.{key} cannot be worked out from its tensors. Set that "
                    "key."
                )
            guesses.append(f"encoder.{key}={value}")
    stated = config.data
    if not stated.mean:
        mean, std = family.usual_normalisation
        stated = stated._replace(mean=mean, std=std)
        # A model of no particular kind may have been trained with the config's.
        if data.mean and data.std and family.usual_normalisation == Backbone.usual_normalisation:
            stated = stated._replace(mean=data.mean, std=data.std)
        elif data.normalisation == "model" or not (data.mean and data.std):
            guesses.append(f"data.mean={mean}; data.std={std}")
    if guesses:
        log.info(
            "The model's files do not state these keys, so the usual values are assumed: %s.",
            "; ".join(guesses),
        )

    theirs = EncoderSettings(**(shown | usual | dict(config.encoder)))
    size = own_size = stated.image_size or size
    if not config.is_ours:
        size = size if size <= _LARGEST_SIZE else _USUAL_SIZE
        size = min(size, _CPU_SIZE) if jax.default_backend() == "cpu" else size
        stride = theirs.patch_size << (len(theirs.depths) - 1) or 1
        if not (size == own_size and family.takes_any_size):
            size += -size % stride
        # Swin's window follows the size, unless that would change the model at its own.
        if (data.image_size or size) != own_size or theirs.window == own_size // stride:
            theirs = dataclasses.replace(theirs, window=0)
    return encoder.completed(theirs), filled_in(data, stated._replace(image_size=size))


def _fit(backbone: Backbone, tensors: Tensors, config: hub.ModelConfig, is_auto: bool) -> Model:
    try:
        tensors = tensors if config.is_ours else backbone.convert(tensors)
        return state_dicts.load_backbone(backbone, tensors)
    except UserError as error:
        remedy = (
            "To take the model's own architecture, pass --config.encoder.name=auto "
            "--config.data.image_size=0, or use --config=adapt."
        )
        raise UserError(f"{error}\n{configs.SUPPORTED if is_auto else remedy}") from error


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
    theirs = config.data.mean, config.data.std
    if config.data.mean and not np.allclose(theirs, (data.mean, data.std), atol=1e-3):
        mean, std = (",".join(f"{value:g}" for value in values) for values in theirs)
        flags = f"--config.data.mean={mean} --config.data.std={std}"
        log.warning("%s was trained with another normalisation. To match it, pass %s.", name, flags)

"""`encoder.init_from`: the weights of another run, of a file, or of a model on Hugging Face."""

import contextlib
import json
import logging
import re
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from cssl_jax.config.plan import Plan
from cssl_jax.errors import UserError, first_line
from cssl_jax.models import Model
from cssl_jax.models.encoders import SIZES, EncoderSettings
from cssl_jax.models.weights import weight_files
from cssl_jax.models.weights.torch_names import to_torch
from cssl_jax.runs.directory import Run
from cssl_jax.system import formats, hosts, paths

log = logging.getLogger(__name__)


class Source(NamedTuple):
    """A file of weights, and what is stated beside it but cannot be told from its tensors."""

    file: Path
    encoder: EncoderSettings | None = None
    normalisation: tuple[tuple[float, ...], tuple[float, ...]] | None = None  # Mean, std.


def load(plan: Plan) -> Model:
    """Read by the first host, so that all start from the same weights."""
    if not hosts.are_several():
        return _load(plan)
    content = hosts.from_first(lambda: weight_files.to_bytes(to_torch(_load(plan), "encoder")))
    tensors = weight_files.from_bytes(content, Path(plan.encoder.init_from))
    return weight_files.encoder_from(plan.train_step.encoder, tensors)


def _load(plan: Plan) -> Model:
    name = plan.encoder.init_from
    source = _locate(name, plan.data.download)
    tensors = weight_files.from_bytes(source.file.read_bytes(), source.file)
    try:
        encoder = weight_files.encoder_from(plan.train_step.encoder, tensors)
    except UserError as error:
        raise UserError(
            f"encoder.init_from is {name}. {error}\n"
            "Set the keys encoder.* to that model's architecture; "
            f"encoder.name is {plan.encoder.name}."
        ) from error
    if source.encoder:
        _check_unseen(name, source.encoder, plan.encoder)
    stated = source.normalisation
    if stated and not np.allclose(stated, (plan.data.mean, plan.data.std), atol=1e-3):
        mean, std = (",".join(f"{value:g}" for value in values) for values in stated)
        log.warning(
            "%s was trained with another normalisation. To match it, pass "
            "--config.data.mean=%s --config.data.std=%s.",
            *(name, mean, std),
        )
    log.info("The encoder starts from %s.", source.file)
    return encoder


def _check_unseen(name: str, theirs: EncoderSettings, ours: EncoderSettings) -> None:
    """Compares the settings that change the features but no tensor's shape."""
    theirs, ours = theirs.with_sizes(), ours.with_sizes()
    if not ours.name.startswith("resnet") and theirs.heads != ours.heads:
        raise UserError(
            f"{name} has {theirs.heads} attention heads, and this encoder {ours.heads}. "
            f"Pass --config.encoder.heads={theirs.heads}."
        )
    is_vit = ours.name.startswith("vit")
    key = "pooling" if is_vit else "small_stem_padding"
    if (is_vit or ours.stem == "small") and (value := getattr(theirs, key)) != getattr(ours, key):
        log.warning("For the same features as %s, pass --config.encoder.%s=%s.", name, key, value)


def _locate(source: str, download: bool) -> Source:
    path = paths.locate(source)
    if (path / formats.TASKS).exists():
        run = Run.open(path)
        if not run.is_finished():
            raise UserError(
                f"The run {path} has not finished. Finish it, or give one of the files in its "
                "encoders/ as encoder.init_from."
            )
        path = path / formats.ENCODERS / formats.weights_name(run.encoder_tasks[-1])
    if path.is_file():
        if path.parent.name != formats.ENCODERS or not (path.parents[1] / formats.TASKS).exists():
            return Source(path)
        theirs = Run.open(path.parents[1]).plan
        return Source(path, theirs.encoder, (theirs.data.mean, theirs.data.std))
    if (path / "model.safetensors").is_file():
        return _as_timm_states(path / "model.safetensors")
    is_local = path.suffix == ".safetensors" or path.parent.is_dir()
    if is_local or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source):
        raise UserError(
            f"encoder.init_from is {source}, where there are no weights. Give a run's directory, a "
            "safetensors file, or a name on Hugging Face such as timm/resnet18.a1_in1k."
        )
    return _from_hub(source, download)


def _from_hub(name: str, download: bool) -> Source:
    import huggingface_hub  # Slow to import, and seldom needed.

    def fetch(filename: str) -> Path:
        return Path(huggingface_hub.hf_hub_download(name, filename, local_files_only=not download))

    try:
        weights = fetch("model.safetensors")
    except Exception as error:  # The library's errors have no common base.
        reason = first_line(error) if download else "data.download is False"
        raise UserError(
            f"encoder.init_from is {name}, which is no local path, and its model.safetensors could "
            f"not be had from Hugging Face ({reason}).\nCheck the name, or download that file and "
            "give its path."
        ) from error
    with contextlib.suppress(Exception):  # Without the config the weights still load.
        fetch("config.json")
    return _as_timm_states(weights)


def _as_timm_states(weights: Path) -> Source:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        config = json.loads(weights.with_name("config.json").read_bytes())
        stated, named = config["pretrained_cfg"], config.get("architecture", "").split("_patch")[0]
        pooling: Literal["mean", "class_token"]
        pooling = "mean" if config.get("global_pool") == "avg" else "class_token"
        encoder = EncoderSettings(named, pooling=pooling) if named in SIZES else None
        return Source(weights, encoder, (tuple(stated["mean"]), tuple(stated["std"])))
    return Source(weights)

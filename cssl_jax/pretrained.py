"""`encoder.init_from`: the weights of another run, of a file, or of a model on Hugging Face."""

import contextlib
import json
import logging
import re
from pathlib import Path

import numpy as np

from cssl_jax.config.plan import Plan
from cssl_jax.errors import UserError
from cssl_jax.models import weight_files
from cssl_jax.models.model import Model
from cssl_jax.run_directory import RunDirectory

log = logging.getLogger(__name__)

Normalisation = tuple[tuple[float, ...], tuple[float, ...]]  # Mean and deviation.


def load(plan: Plan) -> Model:
    source = plan.encoder.init_from
    file, normalisation = _locate(source, plan.data.download)
    tensors = weight_files.read(file)
    try:
        encoder = weight_files.encoder_from(plan.learner.encoder, tensors)
    except UserError as error:
        raise UserError(
            f"encoder.init_from is {source}. {error}\n"
            f"Set the keys encoder.* to that model's architecture; "
            f"encoder.name is {plan.encoder.name}."
        ) from error
    if normalisation and not np.allclose(normalisation, (plan.data.mean, plan.data.std), atol=1e-3):
        mean, std = (",".join(f"{value:g}" for value in values) for values in normalisation)
        log.warning(
            "%s was trained with another normalisation. To match it, pass "
            "--config.data.mean=%s --config.data.std=%s.",
            *(source, mean, std),
        )
    log.info("The encoder starts from %s.", file)
    return encoder


def _locate(source: str, download: bool) -> tuple[Path, Normalisation | None]:
    path = Path(source).expanduser()
    if (path / "tasks.json").exists():
        run = RunDirectory(path)
        if not run.is_finished:
            raise UserError(
                f"The run {path} has not finished. Finish it, or give one of the files in its "
                "encoders/ as encoder.init_from."
            )
        data = run.plan().data
        return run.encoder_file(run.last_task), (data.mean, data.std)
    if path.is_file():
        return path, None
    if (path / "model.safetensors").is_file():
        return path / "model.safetensors", _timm_normalisation(path / "config.json")
    is_local = path.suffix == ".safetensors" or path.parent.is_dir()
    if is_local or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source):
        raise UserError(
            f"encoder.init_from is {source}, where there are no weights. Give a run's directory, a "
            "safetensors file, or a name on Hugging Face such as timm/resnet18.a1_in1k."
        )
    return _from_hub(source, download)


def _from_hub(name: str, download: bool) -> tuple[Path, Normalisation | None]:
    import huggingface_hub  # Slow to import, and seldom needed.

    def fetch(filename: str) -> Path:
        return Path(huggingface_hub.hf_hub_download(name, filename, local_files_only=not download))

    try:
        weights = fetch("model.safetensors")
    except Exception as error:  # The library's errors have no common base.
        reason = str(error).partition("\n")[0] if download else "data.download is False"
        raise UserError(
            f"encoder.init_from is {name}, which is no local path, and its model.safetensors could "
            f"not be had from Hugging Face ({reason}).\nCheck the name, or download that file and "
            "give its path."
        ) from error
    with contextlib.suppress(Exception):  # The config serves only a warning.
        fetch("config.json")
    return weights, _timm_normalisation(weights.with_name("config.json"))


def _timm_normalisation(config: Path) -> Normalisation | None:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        stated = json.loads(config.read_bytes())["pretrained_cfg"]
        return tuple(stated["mean"]), tuple(stated["std"])
    return None

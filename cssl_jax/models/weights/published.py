"""Weights as they are published: one file, a model's folder, or a repository on Hugging Face."""

import contextlib
import dataclasses
import hashlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cssl_jax.errors import UserError, first_line
from cssl_jax.models.weights import architectures, timm_config, torch_files, weight_files
from cssl_jax.models.weights.architectures import Stated
from cssl_jax.models.weights.networks import Tensors
from cssl_jax.system import formats

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
FILES = tuple(name + index for name in _WEIGHTS for index in ("", ".index.json"))


@dataclasses.dataclass(frozen=True)
class Published:
    tensors: Tensors
    stated: Stated
    sha256: str  # Of the file, or of the shards one after another.
    revision: str | None = None
    license: str = ""


def from_file(file: Path) -> Published:
    return _from_files([file], Stated())


def from_folder(folder: Path) -> Published:
    return _from_model(lambda name: folder / name if (folder / name).is_file() else None)


def from_hub(name: str, download: bool) -> Published:
    """`name` is `owner/model`, or `owner/model@revision`."""
    import huggingface_hub  # Slow to import, and seldom needed.
    from huggingface_hub import errors

    repository, _, revision = name.partition("@")
    fetched, failures = list[Path](), list[str]()
    by_hand = "Or download its files, and give their folder as encoder.init_from."

    def fetch(filename: str) -> Path | None:
        try:
            file = huggingface_hub.hf_hub_download(
                repository, filename, revision=revision or None, local_files_only=not download
            )
        except errors.EntryNotFoundError as error:  # So too, if the hub cannot be reached.
            failures.append(first_line(error) if download else "data.download is False")
            return None
        except errors.GatedRepoError as error:
            raise UserError(
                f"It is gated. Accept its terms on its page at Hugging Face, and run `hf auth "
                f"login` or set HF_TOKEN.\n{by_hand}"
            ) from error
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
            raise UserError(
                "It is no local path, and Hugging Face has no such model. Check the name. For a "
                "private model, run `hf auth login` or set HF_TOKEN."
            ) from error
        except Exception as error:  # The library's other errors have no common base.
            raise UserError(
                f"Its download failed ({first_line(error)}).\nRun this again. {by_hand}"
            ) from error
        fetched.append(Path(file))
        return fetched[-1]

    try:
        model = _from_model(fetch)
    except FileNotFoundError as error:
        raise UserError(
            f"It is no local path, and its {error} could not be had from Hugging Face "
            f"({failures[-1]}).\nCheck the name, the connection, and that HF_HUB_OFFLINE is not "
            f"set. {by_hand}"
        ) from error
    return dataclasses.replace(model, revision=fetched[-1].parent.name)


def _from_model(fetch: Callable[[str], Path | None]) -> Published:
    config = _json(fetch("config.json"))
    try:
        stated = architectures.of_timm(config) if "pretrained_cfg" in config else Stated()
        if "model_type" in config and "pretrained_cfg" not in config:
            stated = architectures.of_transformers(config, _json(fetch("preprocessor_config.json")))
    except (AttributeError, KeyError, TypeError, ValueError):  # The weights may still load.
        stated = Stated()
    if stated.unsupported and "model_type" in config:  # Before the long download.
        raise refusal(stated)
    model = _from_files(_weights(fetch), stated)
    return dataclasses.replace(model, license=_license(fetch, config))


def _license(fetch: Callable[[str], Path | None], config: dict[str, Any]) -> str:
    """By the model's card, or else timm's config. A run does not depend on it."""
    import huggingface_hub

    with contextlib.suppress(Exception):  # The card may be missing, or hold anything.
        card = huggingface_hub.metadata_load(fetch("README.md") or "") or {}
        return ", ".join(np.ravel(card["license"]))
    stated = config.get("pretrained_cfg")
    return str(stated.get("license") or "") if isinstance(stated, dict) else ""


def _weights(fetch: Callable[[str], Path | None]) -> list[Path]:
    for name in _WEIGHTS:
        if file := fetch(name):
            return [file]
        if index := _json(fetch(f"{name}.index.json")):
            shards = {each: fetch(each) for each in sorted({*index.get("weight_map", {}).values()})}
            if missing := [each for each, file in shards.items() if not file]:
                raise FileNotFoundError(missing[0])
            return [file for file in shards.values() if file]
    raise FileNotFoundError(_WEIGHTS[0])


def refusal(stated: Stated) -> UserError:
    return UserError(
        f"It cannot be loaded, since {stated.unsupported}. Choose a plain ResNet or ViT, DINOv2 up "
        "to large, or timm's Swin, such as facebook/dinov2-small."
    )


def _from_files(files: Sequence[Path], stated: Stated) -> Published:
    tensors, digest = Tensors(), hashlib.sha256()
    for file in files:
        digest.update(content := file.read_bytes())
        if content[8:9] != b"{" and file.suffix != ".safetensors":
            tensors |= torch_files.read(content, file)
            continue
        tensors |= weight_files.from_bytes(content, file)
        metadata = weight_files.metadata(content)
        if {"format_version", "encoder", "preprocessing"} <= metadata.keys():
            own = (json.loads(metadata[key]) for key in ("encoder", "preprocessing"))
            stated = architectures.of_export(*own)
            scale = float(metadata.get(formats.TOKEN_SCALE, 1))
            tensors = timm_config.with_tokens_scaled(tensors, 1 / scale)
            if layer := json.loads(metadata.get(formats.WHITENING, "null")):
                for leaf in "weight", "bias":
                    tensors[f"{formats.WHITENING}.{leaf}"] = tensors.pop(f"{layer}.{leaf}")
    return Published(tensors, stated, digest.hexdigest())


def _json(file: Path | None) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes()) if file else {}
    except ValueError:  # As if it were missing: what it would have stated is then asked for.
        return {}
    return content if isinstance(content, dict) else {}

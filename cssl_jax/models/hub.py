"""Finds and reads a pretrained model: one file, a model's folder, or a name on Hugging Face."""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cssl_jax.errors import UserError, first_line, printable
from cssl_jax.models import configs, preprocessors, state_dicts
from cssl_jax.models.layers import Tensors
from cssl_jax.models.preprocessors import Preprocessor
from cssl_jax.models.registry import BY_NAME
from cssl_jax.system import formats, paths

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_SUFFIXES = (".safetensors", ".pth", ".pt", ".ckpt", ".bin", ".tar")
_BY_HAND = "Or download its files, and give their folder as encoder.init_from."
_LOG_IN = "For a gated or private model, run `hf auth login` or set HF_TOKEN."
Fetch = Callable[[str], Path | None]  # Gives the model's file of that name, or None if it has none.


class ModelConfig(NamedTuple):
    """What a model's config, a run or an export says of the weights. What it omits is empty."""

    encoder: Mapping[str, Any] = {}  # Keys `encoder.*`.
    data: Preprocessor = Preprocessor()
    is_ours: bool = False


class Checkpoint(NamedTuple):
    tensors: Tensors
    config: ModelConfig
    sha256: str  # Of the file, or of the shards one after another.
    revision: str | None = None
    license: Mapping[str, str] = {}  # Those of `formats.LICENSE_KEYS` that it states.


class _UnavailableError(UserError):
    """A file could not be had, though it may exist."""


def read(name: str, download: bool) -> Checkpoint:
    """`name` is a path, `owner/model` or `owner/model@revision`."""
    path = paths.locate(name)
    if path.is_file():
        return _from_files([path], ModelConfig())
    if any((path / (file + end)).is_file() for file in _WEIGHTS for end in ("", ".index.json")):
        try:
            return _from_model(lambda file: path / file if os.path.lexists(path / file) else None)
        except FileNotFoundError as error:
            raise UserError(f"That folder lacks {error.filename or error}. Restore it.") from error
    is_local = path.suffix in _SUFFIXES or path.exists()
    if is_local or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?", name):
        raise UserError(
            "At that path there are no weights. Give a run's directory, a file of weights, a "
            "model's folder, or a name on Hugging Face such as timm/resnet18.a1_in1k."
        )
    if "@" not in name and path.parent.is_dir():  # A mistyped path stays private.
        raise UserError(
            f"At that path there are no weights. If it is a model on Hugging Face, write {name}"
            f"@main, since there is also a folder {path.parent}."
        )
    return _from_hub(name, download)


def own_config(encoder: Mapping[str, Any], preprocessing: Mapping[str, Any]) -> ModelConfig:
    """The config of one of our runs or exports, from its keys and its stored preprocessing."""
    unseen = ("heads", "pooling", "norm_epsilon", "small_stem_padding", "window", "activation")
    keys = {key: encoder[key] for key in unseen if key in encoder}
    return ModelConfig(keys, Preprocessor.from_stored(**preprocessing), is_ours=True)


def license_of(stated: Mapping[str, Any]) -> dict[str, str]:
    keys = (key for key in formats.LICENSE_KEYS if stated.get(key))
    return {key: ", ".join(map(str, np.ravel(stated[key]))) for key in keys}


def _from_hub(name: str, download: bool) -> Checkpoint:
    repository, _, revision = name.partition("@")

    def fetch(filename: str) -> Path | None:
        nonlocal revision
        if file := _download(repository, filename, revision or None, download):
            # The cache names its folders by commit. A branch may move while we download.
            revision = file.parents[filename.count("/")].name
        return file

    try:
        return _from_model(fetch)._replace(revision=revision)
    except FileNotFoundError as error:
        cause = f"It is not a local path, and on Hugging Face it has no {error}."
        raise UserError(f"{cause} Check the name. {configs.SUPPORTED}") from error


def _download(repository: str, filename: str, revision: str | None, download: bool) -> Path | None:
    """None only if the hub says that there is no such file, or its cache that it did."""
    import huggingface_hub  # Slow to import, and seldom needed.
    from huggingface_hub import errors

    try:
        options: dict[str, Any] = {"revision": revision, "local_files_only": not download}
        return Path(huggingface_hub.hf_hub_download(repository, filename, **options))
    except errors.GatedRepoError as error:
        raise UserError(f"It is gated. Accept its terms at Hugging Face. {_LOG_IN}") from error
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
        cause = "It is not a local path, and Hugging Face has no such model or revision."
        raise UserError(f"{cause} Check the name. {_LOG_IN}") from error
    except Exception as error:  # The library's other errors have no common base.
        # Where it finds nothing in the cache either, the server's answer is only the cause.
        response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        status = getattr(response, "status_code", None)
        if status in (401, 403):
            cause = (
                f"Access to it was denied (HTTP {status}). Check the name, and that you may use it."
            )
            raise UserError(f"{cause}\n{_LOG_IN}") from error
        if status == 404:
            return None
        if isinstance(error, errors.LocalEntryNotFoundError):
            cached = huggingface_hub.try_to_load_from_cache(repository, filename, revision=revision)
            if cached is not None:  # A mark that there is none.
                return None
        why = first_line(error.__cause__ or error) if download else "data.download is False"
        raise _UnavailableError(
            f"It is not a local path, and its {filename} could not be downloaded from Hugging "
            f"Face ({why}).\nRun this again with a connection, and without HF_HUB_OFFLINE. "
            f"{_BY_HAND}"
        ) from error


def _from_model(fetch: Fetch) -> Checkpoint:
    config = _json(fetch("config.json"))
    try:  # The config comes first, so that a model is refused before its long download.
        known = ModelConfig(configs.encoder_keys(config), _preprocessor(config, fetch))
    except UserError:
        raise
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise UserError(
            f"Its config is not as timm or transformers write one ({first_line(error)}). Restore "
            "it, or give the file of weights alone."
        ) from error
    model = _from_files(_weight_files(fetch), known)
    return model._replace(license=_license(fetch, config) or model.license)


def _preprocessor(config: dict[str, Any], fetch: Fetch) -> Preprocessor:
    if {"architecture", "pretrained_cfg"} & config.keys():
        return preprocessors.from_timm(config)
    stated = _json(fetch("preprocessor_config.json"))
    stated = stated or _json(fetch("processor_config.json")).get("image_processor", {})
    return preprocessors.from_transformers(config, stated)


def _license(fetch: Fetch, config: dict[str, Any]) -> dict[str, str]:
    """By the model's card, or else timm's config. A run does not depend on it."""
    import huggingface_hub

    with contextlib.suppress(Exception):  # The card may be missing, or hold anything.
        if stated := license_of(huggingface_hub.metadata_load(fetch("README.md") or "") or {}):
            return stated
    return license_of(config.get("pretrained_cfg", config))


def _weight_files(fetch: Fetch) -> list[Path]:
    """In whichever form can be had, since all hold the same weights."""
    failures = list[Exception]()
    for name in (file + end for file in _WEIGHTS for end in ("", ".index.json")):
        try:
            file = fetch(name)
        except _UnavailableError as error:
            failures.append(error)
            continue
        if file and name in _WEIGHTS:
            return [file]
        if index := _json(file):
            shards = {each: fetch(each) for each in sorted({*index.get("weight_map", {}).values()})}
            if missing := [each for each, file in shards.items() if not file]:
                raise FileNotFoundError(missing[0])
            return [file for file in shards.values() if file]
    raise failures[0] if failures else FileNotFoundError(_WEIGHTS[0])


def _from_files(files: Sequence[Path], config: ModelConfig) -> Checkpoint:
    tensors, digest, licence = Tensors(), hashlib.sha256(), {}
    for file in files:
        content = file.read_bytes()
        digest.update(content)
        if content[8:9] != b"{" and file.suffix != ".safetensors":
            tensors |= state_dicts.from_pickle(content, file)
            continue
        tensors |= state_dicts.from_bytes(content, file)
        metadata = state_dicts.metadata(content)
        if {"format_version", "encoder", "preprocessing"} <= metadata.keys():
            tensors, config = _from_export(tensors, metadata)
            licence = license_of(metadata)
    return Checkpoint(tensors, config, digest.hexdigest(), license=licence)


def _from_export(tensors: Tensors, metadata: dict[str, str]) -> tuple[Tensors, ModelConfig]:
    """One of our exports, with its tensors as a run stores them."""
    encoder = json.loads(metadata["encoder"])
    if scale := metadata.get(formats.TOKEN_SCALE):
        tensors = BY_NAME[encoder["name"]].scale_tokens(tensors, 1 / float(scale))
    if layer := json.loads(metadata.get(formats.WHITENING, "null")):
        for leaf in "weight", "bias":
            tensors[f"{formats.WHITENING}.{leaf}"] = tensors.pop(f"{layer}.{leaf}")
    return tensors, own_config(encoder, json.loads(metadata["preprocessing"]))


def _json(file: Path | None) -> dict[str, Any]:
    if not file:
        return {}
    with contextlib.suppress(ValueError):
        if isinstance(content := json.loads(file.read_bytes()), dict):
            return content
    raise UserError(f"{printable(file)} is not a JSON object. Correct it, or download it again.")

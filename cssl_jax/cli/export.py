"""`cssl-jax export`: an encoder for PyTorch, for ONNX, or as a folder for timm and transformers."""

import dataclasses
import importlib.util
import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from cssl_jax.cli.outputs import check_out
from cssl_jax.errors import UserError, printable
from cssl_jax.models.weights import timm_config, torch_code, weight_files
from cssl_jax.report import loading_script
from cssl_jax.runs.encoders import StoredEncoder
from cssl_jax.runs.features.embedding import Embedder
from cssl_jax.system import formats, paths, process, storage

_MAX_ONNX_BYTES = 2 * 10**9  # Protobuf's limit is 2^31.
_WEIGHTS, _CONFIG, _CARD = "model.safetensors", "config.json", "README.md"


def export(run: str, out: str, task: int | str | None, format: str | None = None) -> str:
    """Writes the encoder to `out`. For PyTorch, all that it returns is the Python that loads it."""
    process.leave_accelerator()
    stored, suffix = StoredEncoder.choose(run, task), paths.locate(out).suffix
    if not format and suffix not in (".safetensors", ".onnx"):
        raise UserError(
            f"--out is {printable(out)}. Give a name that ends in .safetensors or .onnx, or for a "
            "folder pass --format=huggingface."
        )
    remarks, format = [stored.about], format or suffix[1:]
    if stored.has_adapters:
        remarks.append("The task's adapters are left out: these weights are those of all tasks.")
    if format == "huggingface":
        return "\n".join([*remarks, _folder(stored, paths.locate(out))])
    embedder, target = Embedder.of(stored), check_out(out, f".{format}")
    if format == "onnx":
        return "\n".join([*remarks, *_onnx(embedder, _metadata(stored, embedder), target)])
    storage.write_bytes(target, _safetensors(stored, embedder))
    return "\n".join([*(f"# {each}" for each in remarks), *loading_script.lines(embedder, target)])


def _metadata(stored: StoredEncoder, embedder: Embedder) -> dict[str, str]:
    architecture = dataclasses.asdict(stored.run.plan.encoder.with_sizes())
    del architecture["init_from"]  # It may be a private path.
    record = embedder.as_stored() | {"encoder": architecture}
    plain = {"format_version": str(formats.VERSION), "fingerprint": embedder.fingerprint}
    return {key: json.dumps(value) for key, value in record.items()} | plain


def _safetensors(stored: StoredEncoder, embedder: Embedder, token_scale: float = 1) -> bytes:
    last_layer = torch_code.last_layer(embedder.model.modules["encoder"])
    tensors = weight_files.tensors_of(embedder.model, last_layer)
    for name in [name for name in tensors if name.endswith(".running_mean")]:
        # PyTorch's state dicts have this counter, though only a cumulative average reads it.
        tensors[name.replace("running_mean", "num_batches_tracked")] = np.zeros((), np.int64)
    metadata = {"format": "pt", **_metadata(stored, embedder)}
    if embedder.model.is_whitened:
        metadata[formats.WHITENING] = json.dumps(last_layer)
    if token_scale != 1:
        metadata[formats.TOKEN_SCALE] = repr(token_scale)
    return safetensors.numpy.save(timm_config.with_tokens_scaled(tensors, token_scale), metadata)


def _onnx(embedder: Embedder, metadata: dict[str, str], target: Path) -> list[str]:
    if not importlib.util.find_spec("onnx"):
        raise UserError("ONNX needs an extra: pip install 'cssl-jax[onnx]'")
    if sum(x.nbytes for x in weight_files.tensors_of(embedder.model).values()) > _MAX_ONNX_BYTES:
        raise UserError("An ONNX file holds only 2 GB. Give --out=FILE.safetensors.")
    from cssl_jax.models.weights import onnx_graph

    resize, crop, mean, std = embedder.as_stored()["preprocessing"].values()
    storage.write_bytes(target, onnx_graph.serialised(embedder.model, crop, metadata))
    return [
        f"Wrote {printable(target)}, which turns `images`, float32 [n, 3, {crop}, {crop}], into "
        f"`features`, [n, {embedder.model.feature_dim}].",
        f"Resize an RGB image's shorter side to {resize} bicubically, take the central {crop} × "
        f"{crop}, divide by 255, subtract {mean}, and divide by {std}.",
    ]


def _folder(stored: StoredEncoder, folder: Path) -> str:
    from cssl_jax.report import model_card  # Matplotlib is slow to import.

    embedder = Embedder.of(stored)
    module = embedder.model.modules["encoder"]
    config = timm_config.architecture(module, stored.run.plan.encoder.name) | _config(embedder)
    _check_folder(folder)
    scale = timm_config.token_scale(module)
    files = {
        _CONFIG: f"{json.dumps(config, indent=2)}\n".encode(),  # First, as it marks ours.
        _WEIGHTS: _safetensors(stored, embedder, scale),
        _CARD: model_card.markdown(stored, embedder, scale),
    }
    for name in _WEIGHTS, _CARD:  # If this is stopped, no new config stands beside old weights.
        storage.remove(folder / name)
    for name, content in files.items():
        storage.write_bytes(folder / name, content)
    call = f"timm.create_model({f'local-dir:{folder}'!r}, pretrained=True)"
    return printable(f"Wrote {', '.join(files)} to {folder}. To load it: {call}")


def _config(embedder: Embedder) -> dict[str, Any]:
    resize, crop, mean, std = embedder.as_stored()["preprocessing"].values()
    model = embedder.model
    classes = model.feature_dim if model.is_whitened else 0
    # timm resizes to the floor of crop / crop_pct, which rounding could put one too low.
    fraction = crop / resize if crop / (crop / resize) >= resize else crop / (resize + 1e-6)
    pretrained = {
        **{"input_size": [3, crop, crop], "interpolation": "bicubic", "mean": mean, "std": std},
        **{"crop_pct": fraction, "crop_mode": "center", "num_classes": classes},
        "fixed_input_size": hasattr(model.modules["encoder"], "image_size"),
        "classifier": torch_code.last_layer(model.modules["encoder"]),
    }
    return {
        **{"num_classes": classes, "num_features": model.feature_dim, "pretrained_cfg": pretrained},
        "cssl_jax": {"format_version": formats.VERSION, "fingerprint": embedder.fingerprint},
    }


def _check_folder(folder: Path) -> None:
    """Of files with our names, only those of an earlier export are replaced."""
    is_ours = (folder / _CONFIG).is_file() and b'"cssl_jax": {' in (folder / _CONFIG).read_bytes()
    if (taken := {_WEIGHTS, _CONFIG, _CARD} & {*storage.names(folder)}) and not is_ours:
        raise UserError(
            f"{printable(folder)} has a {min(taken)} that is not from an export, so nothing is "
            "overwritten. Give a new folder as --out."
        )
    check_out(folder / _WEIGHTS, ".safetensors")

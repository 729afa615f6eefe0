"""A state dict in safetensors, and the Python that loads it in PyTorch."""

import dataclasses
import inspect
import json
from pathlib import Path

import numpy as np
import safetensors.numpy

from cssl_jax.data.images import display
from cssl_jax.features.encoder import Encoder
from cssl_jax.models import hub
from cssl_jax.report import escaping
from cssl_jax.runs.run import Run, Selection
from cssl_jax.system import formats, paths

SUFFIXES = (".safetensors",)


def files(run: Run, chosen: Selection, target: Path) -> tuple[dict[Path, bytes], str]:
    """The text is a script, which defines `model` and `preprocess`, and has no absolute path."""
    encoder, backbone = chosen.encoder, chosen.encoder.model.modules["encoder"]
    whole, here = str(paths.absolute(target)), f"{Path.cwd()}/"
    outputs = encoder.feature_dim if encoder.linear_map else 0
    script = escaping.render(
        "load.py.jinja",
        "cssl_jax.export",
        display=inspect.getsource(display),  # So that it shows images by the very code of `embed`.
        model="\n".join(backbone.torch_code(encoder.input_dim, outputs)),
        encoder=encoder,
        backbone=backbone,
        is_wrapped=is_wrapped(encoder),
        name=ascii(target.name),
        written=ascii(whole.removeprefix(here) if whole.startswith(here) else target.name),
        **encoder.record(),
    )
    return {target: serialised(run, encoder)}, script.decode().rstrip()


def is_wrapped(encoder: Encoder) -> bool:
    """Whether PyTorch needs code of ours around the model, to apply the linear map."""
    is_projected = encoder.model.modules["encoder"].projection
    return encoder.joins_blocks or bool(encoder.linear_map and is_projected)


def serialised(run: Run, encoder: Encoder, token_scale: float = 1) -> bytes:
    backbone = encoder.model.modules["encoder"]
    tensors = encoder.tensors(backbone.map_layer)
    for name in [name for name in tensors if name.endswith(".running_mean")]:
        # PyTorch's state dicts have this counter, though only a cumulative average reads it.
        tensors[name.replace("running_mean", "num_batches_tracked")] = np.zeros((), np.int64)
    header = {"format": "pt", **metadata(run, encoder)}
    if encoder.linear_map:
        header[formats.WHITENING] = json.dumps(backbone.map_layer)
    if token_scale != 1:
        header[formats.TOKEN_SCALE] = repr(token_scale)
    return safetensors.numpy.save(backbone.scale_tokens(tensors, token_scale), header)


def metadata(run: Run, encoder: Encoder) -> dict[str, str]:
    """What every export says of its encoder."""
    architecture = dataclasses.asdict(run.plan.encoder.with_sizes())
    del architecture["init_from"]  # It may be a private path.
    record = encoder.record() | {"encoder": architecture}
    plain = {"format_version": str(formats.VERSION), "fingerprint": encoder.fingerprint}
    plain |= hub.license_of(run.pretrained_record() or {})
    return {key: json.dumps(value) for key, value in record.items()} | plain

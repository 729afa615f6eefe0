"""`cssl-jax export`: an encoder as a file for PyTorch, and the lines that load it there."""

import dataclasses
import json

import numpy as np
import safetensors.numpy

from cssl_jax.cli.outputs import check_out
from cssl_jax.data.images.preprocessing import Preprocessing
from cssl_jax.models.weights import torch_code, weight_files
from cssl_jax.runs.encoders import StoredEncoder
from cssl_jax.system import formats, paths, storage

_IMPORTS = """\
from contextlib import suppress
from io import BytesIO
from PIL import Image, ImageCms, ImageOps
from safetensors.torch import load_file
from torchvision import transforms""".splitlines()
_LOAD = """\
model.load_state_dict(load_file({file!a}), strict=True)
model.eval()

def as_shown(image):  # Upright, on white, and in sRGB. A 16-bit image must be made 8-bit first.
    icc, image = image.info.get('icc_profile'), ImageOps.exif_transpose(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new('RGBA', image.size, 'white'), image.convert('RGBA'))
    if icc and b'sRGB' not in icc.replace(b'\\0', b''):
        with suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile('sRGB')
            image = ImageCms.profileToProfile(image, BytesIO(icc), srgb, outputMode='RGB')
    return image.convert('RGB')

preprocess = transforms.Compose([
    as_shown,
    transforms.Resize({resize}, transforms.InterpolationMode.BICUBIC),
    transforms.CenterCrop({crop}),
    transforms.ToTensor(),
    transforms.Normalize({mean}, {std}),
])
# features = model(preprocess(Image.open(path))[None])"""


def export(run: str, out: str, task: int | str | None) -> str:
    """Writes the encoder to `out`, and returns Python that defines `model` and `preprocess`."""
    stored = StoredEncoder.choose(run, task)
    model, target = stored.model(), check_out(out, ".safetensors")
    last_layer = torch_code.last_layer(model.modules["encoder"])
    tensors = weight_files.tensors_of(model, last_layer)
    for name in [name for name in tensors if name.endswith(".running_mean")]:
        # PyTorch's state dicts have this counter, though only a cumulative average reads it.
        tensors[name.replace("running_mean", "num_batches_tracked")] = np.zeros((), np.int64)
    preprocessing = Preprocessing.of(stored.run.plan.data).as_stored()
    architecture = dataclasses.asdict(stored.run.plan.encoder.with_sizes())
    del architecture["init_from"]  # It may be a private path.
    record: dict[str, object] = {"task": stored.task, "encoder": architecture}
    record["preprocessing"] = preprocessing
    if model.is_whitened:
        record[formats.WHITENING] = last_layer
    metadata = {"format": "pt", "format_version": str(formats.VERSION)}
    metadata |= {key: json.dumps(value) for key, value in record.items()}
    storage.write_bytes(target, safetensors.numpy.save(tensors, metadata))

    remarks, file = [f"# {stored.about}"], str(paths.absolute(target))
    if stored.has_adapters:
        remarks.append("# The task's adapters are left out: these weights are those of all tasks.")
    if paths.is_remote(target):
        remarks.append(f"# First copy {file!a} to the working directory.")
        file = target.name
    code = torch_code.build(model.modules["encoder"], model.is_whitened)
    imports = sorted(_IMPORTS + code.imports, key=str.lower)
    load = _LOAD.format(file=file, **preprocessing)
    return "\n".join([*remarks, *imports, "", *code.lines, load])

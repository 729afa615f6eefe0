"""`cssl-jax export`: an encoder as a file for PyTorch, and the lines that load it there."""

import dataclasses
import json

import numpy as np
import safetensors.numpy

from cssl_jax.cli.outputs import check_out
from cssl_jax.data.images.decode import NEARLY_WHITE
from cssl_jax.data.images.pixels import Reading
from cssl_jax.data.images.preprocessing import Preprocessing
from cssl_jax.models.weights import torch_code, weight_files
from cssl_jax.runs.encoders import StoredEncoder
from cssl_jax.system import formats, paths, storage

_IMPORTS = """\
import numpy as np
from contextlib import suppress
from io import BytesIO
from PIL import Image, ImageCms, ImageOps
from safetensors.torch import load_file
from torchvision import transforms""".splitlines()
_LOAD = """\
model.load_state_dict(load_file({file!a}), strict=True)
model.eval()

def with_8_bits(image):  # Pillow cannot read deep colour or many bands: give those as an array.
    bands, (black, white) = {bands}, {pixel_range}
    if isinstance(image, Image.Image):
        if image.mode[0] not in 'IF' and not (bands and image.mode in ('RGB', 'RGBA')):
            return image
        image = ImageOps.exif_transpose(image)
    values = np.atleast_3d(image)  # [height, width, band]
    values = values[..., bands] if bands and max(bands) < values.shape[2] else values[..., :3]
    if values.dtype != np.uint8:
        values = (np.float32(values) - np.float32(black)) * np.float32(255 / (white - black))
        values = np.uint8(np.nan_to_num(values).clip(0, 255).round())
    return Image.fromarray(values[..., 0] if values.shape[2] == 1 else values)

def as_shown(image):  # Upright, on white unless that would hide it, and in sRGB.
    icc, image = image.info.get('icc_profile'), ImageOps.exif_transpose(image)
    if image.has_transparency_data:
        own = image.convert('RGBA')
        image = Image.alpha_composite(Image.new('RGBA', own.size, 'white'), own)
        if np.min(image) >= {nearly_white} and np.ptp(own.getchannel('A')):
            image = Image.alpha_composite(Image.new('RGBA', own.size, 'black'), own)
    if icc and b'sRGB' not in icc.replace(b'\\0', b''):
        with suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile('sRGB')
            image = ImageCms.profileToProfile(image, BytesIO(icc), srgb, outputMode='RGB')
    return image.convert('RGB')

preprocess = transforms.Compose([
    with_8_bits,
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
    reading = Reading.of(stored.run.plan.data)
    record |= {"preprocessing": preprocessing, **reading.as_stored()}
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
    load = _LOAD.format(
        file=file,
        bands=[band - 1 for band in reading.bands],
        pixel_range=reading.range or (0, 65535),
        nearly_white=256 if reading.is_first_release else NEARLY_WHITE,
        **preprocessing,
    )
    return "\n".join([*remarks, *imports, "", *code.lines, load])

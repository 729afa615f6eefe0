"""The Python that `export` prints, which loads its file in PyTorch."""

from pathlib import Path

from cssl_jax.data.images.decode import NEARLY_WHITE
from cssl_jax.data.images.pixels import Reading
from cssl_jax.models.weights import torch_code
from cssl_jax.runs.features.embedding import Embedder
from cssl_jax.system import paths

_IMPORTS = """\
import numpy as np
from contextlib import suppress
from io import BytesIO
from os.path import exists
from pathlib import Path
from PIL import Image, ImageCms, ImageOps
from safetensors import safe_open
from safetensors.torch import load_file
from torchvision import transforms
from warnings import warn""".splitlines()
_LOAD = """
def weights():  # Beside this file, or failing that where they were first written.
    beside, first = Path(globals().get('__file__', '')).parent / {name!a}, Path({written!a})
    found = [file for file in (beside, first) if exists(file)]
    for file in found:
        if (safe_open(file, 'pt').metadata() or {{}}).get('fingerprint') == {fingerprint!a}:
            return file
    if found:
        warn(f'{{found[-1]}} is another encoder than these lines were printed for.')
    return found[-1] if found else beside

model.load_state_dict(load_file(weights()), strict=True)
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


def lines(embedder: Embedder, target: Path) -> list[str]:
    """They define `model` and `preprocess`."""
    remarks, written = [], str(paths.absolute(target))
    if paths.is_remote(target):
        remarks.append(f"# First copy {written!a} to this file's folder.")
        written = target.name
    code = torch_code.build(embedder.model.modules["encoder"], embedder.model.is_whitened)
    reading = Reading.of(embedder.data)
    load = _LOAD.format(
        name=target.name,
        written=written,
        fingerprint=embedder.fingerprint,
        bands=[band - 1 for band in reading.bands],
        pixel_range=reading.range or (0, 65535),
        nearly_white=256 if reading.is_first_release else NEARLY_WHITE,
        **embedder.as_stored()["preprocessing"],
    )
    return [*remarks, *sorted(_IMPORTS + code.imports, key=str.lower), "", *code.lines, load]

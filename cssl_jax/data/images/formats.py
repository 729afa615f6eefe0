"""The files that Pillow cannot read, or would read with fewer bits or bands: a library for each."""

import importlib
import math
import re
from types import ModuleType
from typing import IO, Any

import imagecodecs
import numpy as np
import tifffile
from PIL import ExifTags, Image, TiffImagePlugin

from cssl_jax.data.images import pixels
from cssl_jax.data.images.pixels import Findings, Reading, Remark
from cssl_jax.errors import UserError

MAX_PIXELS = 120_000_000
MAX_SIDE = 1_000_000  # A resize takes memory for each pixel of a side, however thin the image.
HEAD = 132  # The bytes that tell a format.

_TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_HEIF = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx")
_PNG_CHANNELS = {2: 3, 4: 2, 6: 4}  # By colour type. Pillow keeps all the bits of plain grey.
_DEEP_PPM = re.compile(rb"P6\s+(?:#.*\n\s*)*(\d+)\s+(\d+)\s+65535\s")
_MANY_BANDS = 33


def read(stream: IO[bytes], reading: Reading, found: Findings) -> Image.Image | None:
    """A picture of 8 bits, or None for a file that is left to Pillow."""
    head = stream.read(HEAD)
    stream.seek(0)
    if is_dicom(head):  # First, since its preamble may be a TIFF's header.
        return _dicom(stream, reading, found)
    if head.startswith(_TIFF):
        return _tiff(stream, reading, found)
    if head.startswith(b"\x89PNG") and head[24:25] == b"\x10" and head[25] in _PNG_CHANNELS:
        return _deep_png(stream, _PNG_CHANNELS[head[25]], reading, found)
    if header := _DEEP_PPM.match(head):
        return _deep_ppm(stream, header, reading, found)
    if head[4:8] == b"ftyp" and any(brand in head[8:40] for brand in _HEIF):
        return _heif(stream)
    return None


def is_dicom(head: bytes) -> bool:
    return head[128:132] == b"DICM"


def check_sides(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise UserError(f"has more than {MAX_PIXELS:,} pixels. Shrink or remove it.")
    if max(width, height) > MAX_SIDE:
        raise UserError(f"has a side of more than {MAX_SIDE:,} pixels. Cut or remove it.")


def extra(module: str, kind: str, name: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise UserError(
            f"is {kind}, which needs an extra: pip install 'cssl-jax[{name}]'"
        ) from None


def _tiff(stream: IO[bytes], reading: Reading, found: Findings) -> Image.Image | None:
    with tifffile.TiffFile(stream) as file:
        page = file.pages.first
        check_sides(page.imagewidth, page.imagelength)
        pixels.check_size(page.samplesperpixel, page.nbytes)
        if _has_a_page_for_each_row(file):
            values = file.asarray()
        elif page.samplesperpixel == 1 and reading.bands and file.pages.is_multipage:
            values = _pages(file, reading.bands)
            reading = Reading(tuple(range(1, len(reading.bands) + 1)), reading.range)
        else:
            if file.pages.is_multipage and not file.pages[1].aspage().is_reduced:
                found.remarks |= Remark.PAGES
            if _is_for_pillow(page, reading):
                return None
            values = np.moveaxis(page.asarray(squeeze=False)[:, 0], 0, -1)
            values = values.reshape(*values.shape[:2], -1)
        if "GDAL_NODATA" in page.tags and values.dtype != np.uint8:
            black = 0 if values.dtype.kind == "u" else np.float32("nan")
            values = np.where(values == page.nodata, black, values)
        image = pixels.picture(values, reading, found, bool({1, 2} & {*page.extrasamples}))
        if page.photometric == tifffile.PHOTOMETRIC.MINISWHITE and image.mode == "L":
            image = image.point(lambda value: 255 - value)
        image.info["icc_profile"] = page.iccprofile
        image.getexif()[ExifTags.Base.Orientation] = int(page.tags.valueof("Orientation", 1))
        return image


def _has_a_page_for_each_row(file: tifffile.TiffFile) -> bool:
    """So tifffile writes an array [height, width, band]. The whole must be within the limits."""
    page, shape = file.pages.first, (file.shaped_metadata or [{}])[0].get("shape", ())
    if len(shape) != 3 or page.ndim != 2 or not 1 < shape[2] < min(*shape[:2], _MANY_BANDS):
        return False
    check_sides(*shape[:2])
    pixels.check_size(shape[2], page.nbytes * shape[0])
    return True


def _pages(file: tifffile.TiffFile, bands: tuple[int, ...]) -> np.ndarray:
    if max(bands) > len(file.pages):
        raise UserError(f"has only {len(file.pages)} pages. Choose data.bands among them.")
    pages = [file.pages[band - 1].aspage() for band in bands]
    if any(page.shape != file.pages.first.shape for page in pages):
        raise UserError("has pages of different sizes, which are no bands. Leave out data.bands.")
    pixels.check_size(len(pages), sum(page.nbytes for page in pages))
    return np.dstack([page.asarray() for page in pages])


def _is_for_pillow(page: tifffile.TiffPage, reading: Reading) -> bool:
    """Palettes, CMYK and the like, and plain grey or RGB in a compression that Pillow knows."""
    kinds = tifffile.PHOTOMETRIC
    bands = {kinds.MINISBLACK: 1, kinds.MINISWHITE: 1, kinds.RGB: 3}
    if page.photometric not in bands:
        return True
    return (
        not reading.bands
        and page.samplesperpixel == bands[kinds(page.photometric)]
        and page.bitspersample <= 8
        and page.sampleformat == tifffile.SAMPLEFORMAT.UINT
        and not page.axes.startswith("S")  # Planar.
        and page.compression in TiffImagePlugin.COMPRESSION_INFO
    )


def _deep_png(stream: IO[bytes], channels: int, reading: Reading, found: Findings) -> Image.Image:
    with Image.open(stream, formats=["PNG"]) as header:
        check_sides(*header.size)
        pixels.check_size(channels, 2 * channels * math.prod(header.size))
        stream.seek(0)
        image = pixels.picture(imagecodecs.png_decode(stream.read()), reading, found, True)
        image.info |= {key: header.info[key] for key in {"icc_profile", "exif"} & {*header.info}}
        return image


def _deep_ppm(
    stream: IO[bytes], header: re.Match, reading: Reading, found: Findings
) -> Image.Image:
    check_sides(width := int(header[1]), height := int(header[2]))
    stream.seek(header.end())
    values = np.frombuffer(stream.read(6 * width * height), ">u2").reshape(height, width, 3)
    return pixels.picture(values, reading, found)


def _heif(stream: IO[bytes]) -> Image.Image:
    file = extra("pillow_heif", "HEIC", "heif").open_heif(stream)
    check_sides(*file.size)
    return file.to_pillow()  # Upright, and with an EXIF that says so.


def _dicom(stream: IO[bytes], reading: Reading, found: Findings) -> Image.Image:
    dicom, header = extra("pydicom.pixels", "DICOM", "dicom"), extra("pydicom", "DICOM", "dicom")
    scan: Any = header.dcmread(stream, stop_before_pixels=True)
    if "Rows" not in scan:
        raise UserError("is DICOM without a picture, such as a report. Leave it out.")
    check_sides(scan.Columns, scan.Rows)
    if int(scan.get("NumberOfFrames") or 1) > 1:
        found.remarks |= Remark.PAGES
    stream.seek(0)
    values = dicom.pixel_array(stream, index=0)
    if scan.PhotometricInterpretation == "PALETTE COLOR":
        values = dicom.apply_color_lut(values, scan)[..., :3]
        values = pixels.scaled(values, 0, np.iinfo(values.dtype).max)
    elif values.ndim == 2:
        values = dicom.apply_modality_lut(values, scan)
        if scan.get("VOILUTSequence") or scan.get("WindowWidth"):
            # A window maps onto a range that the far ends of any input show.
            ends = dicom.apply_voi_lut(np.array([-(2**30), 2**30]), scan)
            values = values.round().astype(int) if scan.get("VOILUTSequence") else values
            values = pixels.scaled(dicom.apply_voi_lut(values, scan), *ends.astype(float))
    image = pixels.picture(np.atleast_3d(values), Reading(range=reading.range), found)
    is_inverted = scan.PhotometricInterpretation == "MONOCHROME1"
    return image.point(lambda value: 255 - value) if is_inverted else image

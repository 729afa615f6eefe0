"""How a pretrained model's own library prepares an image, as values for the keys `data.*`."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from cssl_jax.data.settings import DataSettings
from cssl_jax.models.clip import CLIP
from cssl_jax.models.configs import refusal, require_usual

_IMAGENET, _HALVES = (DataSettings.mean, DataSettings.std), (0.5, 0.5)
_SQUARE = {"size": 224, "default_to_square": True}
_CROPPED = {"crop_size": 224, "do_center_crop": True}
# What transformers' image processors take for omitted fields, by their name or the model's type.
_PROCESSORS: dict[str, tuple[dict[str, Any], tuple]] = {
    "vit.*": (_SQUARE | {"resample": 2}, _HALVES),
    "dinov3.*": (_SQUARE | {"resample": 2}, _IMAGENET),
    "siglip(_vision_model)?": (_SQUARE, _HALVES),
    "deit": (_SQUARE | _CROPPED | {"size": 256}, _HALVES),
    "clip.*|bit|dinov2.*": (_CROPPED | {"size": 224}, CLIP.usual_normalisation),
    "convnext|resnet": ({"size": 384, "crop_pct": 0.875}, _HALVES),
}
_KNOWN = (
    "size|crop_size|crop_pct|default_to_square|do_center_crop|resample|do_rescale|rescale_factor"
    "|do_normalize|image_mean|image_std|do_convert_rgb|_.*|.*_type|processor_class|.*data_format"
    "|device|disable_grouping|return_tensors"
)


class Preprocessor(NamedTuple):
    """The fields are keys `data.*`. What a model does not say is empty."""

    image_size: int = 0
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    test_crop: float = 0
    fit: str = ""
    interpolation: str = "auto"

    @classmethod
    def from_stored(
        cls, resize: Any, crop: int, mean: Any, std: Any, interpolation: str = "bicubic"
    ) -> Self:
        """From the values that an export records. `resize` is the shorter side, or a pair."""
        if np.ptp(resize) or np.min(resize) < crop:
            raise refusal("size before cropping", resize)
        fit, side = "stretch" if np.ndim(resize) else "crop", int(np.min(resize))
        mean, std = (tuple(np.broadcast_to(each, 3).astype(float).tolist()) for each in (mean, std))
        if not (np.isfinite([mean, std]).all() and min(std) > 0):
            raise refusal("normalisation", (mean, std))
        return cls(crop, mean, std, crop / side, fit, interpolation)


def from_timm(config: Mapping[str, Any]) -> Preprocessor:
    stated = config.get("pretrained_cfg", config)  # Older configs are flat.
    given: dict[str, Any] = {"input_size": [3, 224, 224], "crop_pct": 0.875, "crop_mode": "center"}
    given |= {"interpolation": "bicubic", "mean": _IMAGENET[0], "std": _IMAGENET[1]}
    given |= {name: stated[name] for name in given if stated.get(name) is not None}
    size = (config.get("model_args") or {}).get("img_size") if stated.get("fixed_input_size") else 0
    crop = _side("input_size", size or given["input_size"][-2:])
    side = math.floor(crop / given["crop_pct"])
    resize = _choose(given, "crop_mode", {"center": side, "squash": (side, side)})
    interpolation = _choose(given, "interpolation", {"bilinear": "bilinear", "bicubic": "bicubic"})
    return Preprocessor.from_stored(resize, crop, given["mean"], given["std"], interpolation)


def from_transformers(config: Mapping[str, Any], stated: Mapping[str, Any]) -> Preprocessor:
    """From a model's config, and that of its image processor if it has one."""
    if not stated:
        size = config.get("vision_config", config).get("image_size")
        return Preprocessor(_side("image_size", size) if size else 0)
    kind = stated.get("image_processor_type") or stated.get("feature_extractor_type")
    name = re.sub(
        "(ImageProcessor|FeatureExtractor).*", "", kind or config.get("model_type", "vit")
    )
    found = [each for pattern, each in _PROCESSORS.items() if re.fullmatch(pattern, name.lower())]
    if not found:
        raise refusal("image_processor_type", kind)
    usual, (mean, std) = found[0]
    given = {"resample": 3, "rescale_factor": 1 / 255, "image_mean": mean, "image_std": std} | usual
    given |= {field: value for field, value in stated.items() if value is not None}
    require_usual(given, _KNOWN, {"do_resize": True})

    size = given["size"]
    side = crop = _side("size", size)
    is_square = "height" in size if isinstance(size, dict) else given.get("default_to_square")
    if "crop_pct" in usual:  # ConvNeXt's crops small images, and stretches large ones.
        is_square, side = side >= 384, side if side >= 384 else int(side / given["crop_pct"])
    if given.get("do_center_crop"):
        crop = _side("crop_size", given["crop_size"])
    resize = (side, side) if is_square or isinstance(size, list) else side
    # Here an image is always divided by 255 first.
    white = round(255 * (given["rescale_factor"] if given.get("do_rescale", True) else 1), 9)
    mean, std = (
        (given["image_mean"], given["image_std"]) if given.get("do_normalize", 1) else (0, 1)
    )
    interpolation = _choose(given, "resample", {2: "bilinear", 3: "bicubic"})
    mean, std = np.divide(mean, white), np.divide(std, white)
    return Preprocessor.from_stored(resize, crop, mean, std, interpolation)


def _side(name: str, size: Any) -> int:
    """Of a square, which is a number, a pair or a dict of them."""
    sides = np.ravel([*filter(None, size.values())] if isinstance(size, dict) else size)
    if np.ptp(sides) or (isinstance(size, dict) and size.get("longest_edge")):
        raise refusal(name, size)
    return int(sides[0])


def _choose(given: Mapping[str, Any], name: str, choices: Mapping[Any, Any]) -> Any:
    if given[name] not in choices:
        raise refusal(name, given[name])
    return choices[given[name]]

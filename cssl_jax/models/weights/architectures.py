"""A model's architecture and preprocessing, from its tensors and what is stated beside them."""

import dataclasses
import itertools
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from cssl_jax.errors import UserError
from cssl_jax.models.encoders import SIZES, EncoderSettings

_TIMM = re.compile(
    r"resnet\d+|(vit|deit)_[a-z]+_patch\d+_(reg\d_)?(\d+|dinov2)|swin_[a-z]+_patch.*"
)
_TRANSFORMERS = ("resnet", "vit", "vit_mae", "vit_msn", "dinov2", "dinov2_with_registers")
# Other values would change the features, and no tensor's shape.
_USUAL = {
    "hidden_act": ("gelu", "relu"),
    "downsample_in_first_stage": (False,),
    "downsample_in_bottleneck": (False,),
}
_USUAL_HEADS = {192: 3, 384: 6, 768: 12, 1024: 16, 1280: 16}  # By a ViT's width.


@dataclasses.dataclass(frozen=True)
class Stated:
    """What a model's config, a run or an export says of the weights. What it omits is empty."""

    encoder: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # Keys `encoder.*`.
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    image_size: int = 0
    is_ours: bool = False
    antialias: bool | None = None  # Whether its library resizes the positions so.
    unsupported: str = ""


def of_timm(config: Mapping[str, Any]) -> Stated:
    stated, name = config["pretrained_cfg"], config.get("architecture", "")
    encoder: dict[str, Any] = {}
    if name.startswith("vit") and (short := name.split("_patch")[0]) in SIZES:
        encoder["heads"] = config.get("model_args", {}).get("num_heads", SIZES[short][2])
    if name.startswith("vit"):
        encoder["pooling"] = "mean" if config.get("global_pool") == "avg" else "class_token"
    mean, std, size = stated["mean"], stated["std"], stated.get("input_size", [0])[-1]
    unsupported = "" if not name or _TIMM.fullmatch(name) else f"it is timm's {name}"
    return Stated(encoder, tuple(mean), tuple(std), size, unsupported=unsupported)


def of_transformers(config: Mapping[str, Any], processor: Mapping[str, Any]) -> Stated:
    kind, encoder = config["model_type"], {}
    if "num_attention_heads" in config:
        encoder["heads"] = config["num_attention_heads"]
        encoder["norm_epsilon"] = config.get("layer_norm_eps", 1e-6 if "dino" in kind else 1e-12)
    size = processor.get("crop_size") or processor.get("size") or config.get("image_size", 0)
    size = min(filter(None, size.values())) if isinstance(size, dict) else size
    mean, std = processor.get("image_mean", ()), processor.get("image_std", ())
    if not processor.get("do_normalize", True):
        mean, std = (0, 0, 0), (1, 1, 1)
    odd = [key for key, usual in _USUAL.items() if config.get(key, usual[0]) not in usual]
    odd = odd if kind in _TRANSFORMERS else ["model_type"]
    unsupported = f"its {odd[0]} is {config[odd[0]]}" if odd else ""
    antialias = kind == "dinov2_with_registers"
    return Stated(encoder, tuple(mean), tuple(std), size, False, antialias, unsupported)


def of_export(encoder: Mapping[str, Any], preprocessing: Mapping[str, Any]) -> Stated:
    mean, std, size = (preprocessing[key] for key in ("mean", "std", "crop"))
    unseen = ("heads", "pooling", "norm_epsilon", "small_stem_padding", "window")
    own = {key: encoder[key] for key in unseen if key in encoder}
    return Stated(own, tuple(mean), tuple(std), size, is_ours=True)


def of_tensors(tensors: Mapping[str, np.ndarray]) -> EncoderSettings:
    """All that the shapes tell. A ViT's heads are left at 0."""

    def count(pattern: str, first: int = 0) -> int:
        present = (pattern.format(i) in tensors for i in itertools.count(first))
        return sum(itertools.takewhile(bool, present))

    try:
        if "layer1.0.conv1.weight" in tensors:
            stages = range(1, count("layer{}.0.conv1.weight", first=1) + 1)
            depths = tuple(count(f"layer{stage}.{{}}.conv1.weight") for stage in stages)
            width, _, side, _ = tensors["conv1.weight"].shape
            deep = ("resnet50", "resnet101", "resnet152")
            names = deep if "layer1.0.conv3.weight" in tensors else ("resnet18", "resnet34")
            name: Any = next((each for each in names if SIZES[each][0] == depths), names[0])
            return EncoderSettings(name, "", depths, width, "small" if side == 3 else "standard")
        width, _, patch, _ = tensors["patch_embed.proj.weight"].shape
        if stages := range(count("layers.{}.blocks.0.norm1.weight")):
            depths = tuple(count(f"layers.{stage}.blocks.{{}}.norm1.weight") for stage in stages)
            heads = tensors["layers.0.blocks.0.attn.relative_position_bias_table"].shape[1]
            return EncoderSettings("swin_tiny", "", depths, width, heads=heads, patch_size=patch)
    except (KeyError, ValueError) as error:
        raise UserError("Its first layers are not those of a ResNet, ViT or Swin.") from error
    name = min((n for n in SIZES if n.startswith("vit")), key=lambda n: abs(SIZES[n][1] - width))
    depths, layer_scale = (count("blocks.{}.norm1.weight"),), "blocks.0.ls1.gamma" in tensors
    registers = tensors["reg_token"].shape[1] if "reg_token" in tensors else 0
    return EncoderSettings(
        name, "", depths, width, patch_size=patch, layer_scale=layer_scale, registers=registers
    )


def usual_heads(width: int, network: str) -> int:
    """0 where there is no custom. MoCo v3's ViT-S departs from it."""
    is_moco = network.endswith(("base_encoder", "momentum_encoder"))
    return 12 if is_moco and width == 384 else _USUAL_HEADS.get(width, 0)


def own_size(encoder: EncoderSettings, tensors: Mapping[str, np.ndarray]) -> int:
    """The size that such weights are usually trained at."""
    if "pos_embed" in tensors:
        patches = tensors["pos_embed"].shape[1] - 1 - encoder.registers
        return math.isqrt(max(patches, 1)) * encoder.patch_size
    return 32 if encoder.stem == "small" else 224

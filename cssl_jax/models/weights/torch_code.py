"""Python source that builds one of our encoders, as `model`, in torchvision or timm."""

from typing import NamedTuple

from cssl_jax.models.resnet import ResNet
from cssl_jax.models.swin import Swin
from cssl_jax.models.vit import EPSILON, ViT
from cssl_jax.models.weights import timm_config


class Code(NamedTuple):
    imports: list[str]
    lines: list[str]


def last_layer(module: ResNet | ViT | Swin) -> str:
    """Where a classifier would be. A whitening map takes that place."""
    return {ResNet: "fc", ViT: "head", Swin: "head.fc"}[type(module)]


def build(module: ResNet | ViT | Swin, is_whitened: bool = False) -> Code:
    imports, lines = _encoder(module)
    if is_whitened:
        size = module.feature_dim
        lines.append(
            f"model.{last_layer(module)} = nn.Linear({size}, {size})  # The whitening map."
        )
        imports = [*{*imports, "from torch import nn"}]
    return Code(imports, lines)


def _encoder(module: ResNet | ViT | Swin) -> Code:
    if isinstance(module, ResNet):
        return _resnet(module)
    imports, name = [], "VisionTransformer" if isinstance(module, ViT) else "SwinTransformer"
    own = [f"{key}={value!r}" for key, value in timm_config.arguments(module).items()]
    if isinstance(module, ViT) and module.epsilon != EPSILON:
        own.append(f"norm_layer=partial(nn.LayerNorm, eps={module.epsilon})")
        imports += ["from functools import partial", "from torch import nn"]
    lines = [f"model = {name}(", f"    {', '.join(own)}, num_classes=0,", ")"]
    if isinstance(module, ViT) and module.fixed_positions:
        lines.append("model.pos_embed.requires_grad_(False)")
    return Code([*imports, f"from timm.models import {name}"], lines)


def _resnet(module: ResNet) -> Code:
    block, width = "Bottleneck" if module.bottleneck else "BasicBlock", module.width
    depths = module.depths
    lines = [f"model = ResNet({block}, {[*depths, 1, 1, 1][:4]})"]
    imports = ["from torch import nn", f"from torchvision.models.resnet import {block}, ResNet"]
    if module.small_stem:
        padding = module.small_stem_padding
        lines.append(f"model.conv1 = nn.Conv2d(3, {width}, 3, padding={padding}, bias=False)")
        lines.append("model.maxpool = nn.Identity()")
    elif width != 64:
        lines.append(f"model.conv1 = nn.Conv2d(3, {width}, 7, stride=2, padding=3, bias=False)")
    if width != 64:  # torchvision has no argument for it.
        lines.append(f"model.bn1, model.inplanes = nn.BatchNorm2d({width}), {width}")
    for i in range(0 if width != 64 else 4, len(depths)):
        arguments = f"{block}, {width << i}, {depths[i]}, stride={2 if i else 1}"
        lines.append(f"model.layer{i + 1} = model._make_layer({arguments})")
    lines += [f"model.layer{i + 1} = nn.Identity()" for i in range(len(depths), 4)]
    if len(depths) <= 4:
        return Code(imports, [*lines, "model.fc = nn.Identity()"])
    stages = [f"layer{i + 1}" for i in range(len(depths))]
    lines += [
        "# torchvision's own forward pass stops after layer4.",
        f"names = {['conv1', 'bn1', 'relu', 'maxpool', *stages, 'avgpool']}",
        "model = nn.Sequential(OrderedDict((name, getattr(model, name)) for name in names))",
        "model.append(nn.Flatten())",
    ]
    return Code(["from collections import OrderedDict", *imports], lines)

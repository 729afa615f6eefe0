"""What timm and transformers compute for small models, with every tensor set by its name.

`launch/test-torch.sh` compares with this directly. To record it for the quick tests, in tests/:

    ../.venv-torch/bin/python -m pytorch.record_transformers
"""

import re
from pathlib import Path

import numpy as np
import timm
import torch
import transformers
from pytorch import inputs

# From the names of transformers to ours, which for the encoders are timm's.
RENAMES = [
    (r"^(vit|swin)\.(encoder\.)?", "encoder."),
    (r"encoder\.embeddings\.mask_token", "mask.mask_token"),
    (r"embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"embeddings\.norm", "patch_embed.norm"),
    (r"embeddings\.position_embeddings", "pos_embed"),
    (r"embeddings\.", ""),
    (r"decoder\.decoder_", "decoder."),
    (r"layers\.(\d+)\.(?=attention|layernorm|mlp)", r"blocks.\1."),
    (r"layers\.(\d+)\.downsample", lambda match: f"layers.{int(match[1]) + 1}.downsample"),
    (r"attention\.(relative_position_bias\.)?", "attn."),
    ("o_proj", "proj"),
    ("layernorm_before", "norm1"),
    ("layernorm_after", "norm2"),
    ("layernorm", "norm"),
]


def our_name(name):
    for pattern, replacement in RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


def fill(net):
    for name, tensor in net.state_dict().items():
        name, shape = our_name(name), tuple(tensor.shape)
        if part := re.search(r"([qkv])_proj", name):
            joined = inputs.weights(name.replace(part[0], "qkv"), (3 * shape[0], *shape[1:]))
            values = np.split(joined, 3)["qkv".index(part[1])]
        elif name.startswith("decoder.0"):  # Their pixels are ordered channel, row, column.
            ours = inputs.weights(name, shape[:2])
            values = ours.reshape(-1, 3, *shape[1:2]).swapaxes(0, 1).reshape(shape)
        elif name != "decoder.pos_embed":
            values = inputs.weights(name, shape)
        else:
            continue
        tensor.copy_(torch.from_numpy(values))
    return net.eval()


def encoders(images):
    vit = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 2, "num_heads": 2}
    swin = {"img_size": 32, "patch_size": 2, "embed_dim": 8, "window_size": 4}
    nets = {
        "vit": timm.models.VisionTransformer(**vit, num_classes=0),
        "vit_mean": timm.models.VisionTransformer(
            **vit, num_classes=0, global_pool="avg", fc_norm=False
        ),
        "swin": timm.models.SwinTransformer(
            **swin, depths=(2, 2, 2), num_heads=(2, 4, 8), num_classes=0
        ),
    }
    for net in nets.values():
        net.double().eval()
        for name, tensor in net.state_dict().items():
            tensor.copy_(torch.from_numpy(inputs.weights(name, tuple(tensor.shape))))
    resized = timm.layers.resample_abs_pos_embed(nets["vit"].pos_embed, [6, 6])
    return {name: net(images) for name, net in nets.items()} | {"resized_positions": resized}


def masked_losses(images):
    vit = {"image_size": 32, "patch_size": 8, "hidden_size": 16, "intermediate_size": 64}
    vit |= {"num_hidden_layers": 2, "num_attention_heads": 2, "layer_norm_eps": 1e-6}
    decoder = {
        "hidden_size": 8,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    decoder = {f"decoder_{key}": value for key, value in decoder.items()}
    mae = transformers.ViTMAEForPreTraining(
        transformers.ViTMAEConfig(**vit, **decoder, norm_pix_loss=True)
    )
    mae.decoder.initialize_weights(16)  # Its sine-cosine positions.
    on_vit = transformers.ViTForMaskedImageModeling(transformers.ViTConfig(**vit, encoder_stride=8))
    swin = {
        "image_size": 32,
        "patch_size": 2,
        "embed_dim": 8,
        "window_size": 4,
        "encoder_stride": 8,
    }
    swin = transformers.SwinConfig(**swin, depths=[2, 2, 2], num_heads=[2, 4, 8])
    on_swin = transformers.SwinForMaskedImageModeling(swin)

    hidden = torch.from_numpy(inputs.hidden_squares())
    fine = hidden.reshape(-1, 4, 4).repeat_interleave(4, 1).repeat_interleave(4, 2).flatten(1)
    return {
        "mae": fill(mae.double())(images, noise=hidden.double()).loss,
        "simmim_vit": fill(on_vit.double())(images, bool_masked_pos=hidden).loss,
        "simmim_swin": fill(on_swin.double())(images, bool_masked_pos=fine).loss,
    }


@torch.no_grad()
def compute():
    images = torch.from_numpy(inputs.transformer_input()[0]).movedim(-1, 1)
    return {name: x.numpy() for name, x in (encoders(images) | masked_losses(images)).items()}


def real_vit_base():
    """Google's ViT-B/16, which the transformers library publishes, in timm's names."""
    net = transformers.ViTModel.from_pretrained(
        "google/vit-base-patch16-224", add_pooling_layer=False
    )
    tensors = {
        our_name(f"vit.{n}").removeprefix("encoder."): t for n, t in net.state_dict().items()
    }
    for name in [name for name in tensors if "q_proj" in name]:
        parts = [tensors.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        tensors[name.replace("q_proj", "qkv")] = torch.cat(parts)
    return tensors


if __name__ == "__main__":
    np.savez_compressed(Path(__file__).with_name("transformers.npz"), **compute())

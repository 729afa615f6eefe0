"""Masked image modelling (GLAD's §4.2, Eq. 4): SimMIM and MAE."""

import abc
import dataclasses
import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from cssl_jax.data.batch import Batch
from cssl_jax.fields import Count, Natural, ProperFraction
from cssl_jax.models import MLP, Model, vit
from cssl_jax.models.layers import layer_norm, normal, transformer_linear
from cssl_jax.models.transformer import Block, BlockShape, Layout, Replaced, patchify
from cssl_jax.objectives.base import Forward, Objective
from cssl_jax.ops import parallel


@dataclasses.dataclass(frozen=True)
class Masked(Objective):
    """Hides the same number of squares in each image, and has the model restore their pixels."""

    mask_ratio: ProperFraction

    views = 1

    @abc.abstractmethod
    def squares(self, encoder: nn.Module) -> int:
        """How many an image has."""

    @abc.abstractmethod
    def restore(self, model: Model, views: Array, hidden: Array) -> Forward:
        """The pass with the squares `hidden` [view, image, square] masked."""

    def hidden_count(self, encoder: nn.Module) -> int:
        return math.ceil(round(self.mask_ratio * self.squares(encoder), 6))

    def refusal(self, encoder: nn.Module) -> str | None:
        if self.hidden_count(encoder) not in range(1, squares := self.squares(encoder)):
            return f"objective.mask_ratio must hide some of its {squares} squares, but not all"
        return None

    def loss(self, model: Model, state: Any, batch: Batch, key: Array) -> Forward:
        encoder = model.modules["encoder"]
        hidden = jnp.arange(self.squares(encoder)) < self.hidden_count(encoder)
        keys = parallel.example_keys(key, len(batch.labels))
        shuffled = jax.vmap(jax.random.permutation, (0, None))(keys, hidden)
        return self.restore(model, batch.views, shuffled[None])


@dataclasses.dataclass(frozen=True)
class SimMIM(Masked):
    """The mean absolute error on the masked pixels (Xie et al., 2022, Eq. 1).

    A learned token replaces the masked patches' embeddings, and a linear head predicts the pixels.
    """

    mask_ratio: ProperFraction = 0.6  # The hidden fraction.
    mask_size: Natural = 32  # A hidden square's side. 0 follows the encoder's stride.

    def refusal(self, encoder: nn.Module) -> str | None:
        if not encoder.has_attention:
            return "it masks patches, so encoder.name or .init_from must be a ViT or Swin"
        if encoder.image_size % (side := self._side(encoder)) or side % encoder.patch_size:
            return (
                f"objective.mask_size, {side}, must divide the image size, "
                f"{encoder.image_size}, and be a multiple of the patch size, {encoder.patch_size}"
            )
        return super().refusal(encoder)

    def squares(self, encoder: nn.Module) -> int:
        return (encoder.image_size // self._side(encoder)) ** 2

    def _side(self, encoder: nn.Module) -> int:
        return self.mask_size or encoder.stride

    def heads(self, encoder: nn.Module) -> dict[str, nn.Module]:
        pixels = 3 * encoder.stride**2
        return {"mask": MaskToken(encoder.width), "decoder": MLP((encoder.widths[-1], pixels))}

    def restore(self, model: Model, views: Array, hidden: Array) -> Forward:
        encoder = model.modules["encoder"]
        side = self._side(encoder)
        squares = hidden.reshape(*hidden.shape[:2], *[encoder.image_size // side] * 2, 1)
        mask = squares.repeat(side, axis=2).repeat(side, axis=3)
        where = patchify(mask, encoder.patch_size)[..., 0]
        replaced = Replaced(where, model.params["mask"]["mask_token"])
        tokens, model = model.apply("encoder", views, train=True, replaced=replaced, pooled=False)

        targets = patchify(views, encoder.stride)
        patches = tokens[..., -targets.shape[-2] :, :]  # Without ViT's class token.
        predictions, model = model.apply("decoder", patches, train=True)
        errors = abs(predictions - targets)
        loss = errors.mean(where=patchify(mask.repeat(3, axis=-1), encoder.stride))
        return Forward(model, {"reconstruction": loss}, {"tokens": tokens})


@dataclasses.dataclass(frozen=True)
class MAE(Masked):
    """The mean squared error on the masked patches, each standardised (He et al., 2022, §3).

    The encoder sees only the other patches, and a small transformer decodes.
    """

    mask_ratio: ProperFraction = 0.75
    decoder_depth: Count = 8  # The decoder's blocks.
    decoder_width: Count = 512  # The decoder's width.
    decoder_heads: Count = 16  # The decoder's heads.

    drops_patches = True

    def refusal(self, encoder: nn.Module) -> str | None:
        if not encoder.can_drop_patches:
            return (
                "it drops patches, so encoder.name or .init_from must be a ViT with a class token "
                "and no rotary positions"
            )
        if encoder.registers:
            return "its decoder has no place for registers, so choose a model without them"
        if self.decoder_width % self.decoder_heads:
            return "objective.decoder_width must be a multiple of objective.decoder_heads"
        return super().refusal(encoder)

    def squares(self, encoder: nn.Module) -> int:
        return encoder.layout.grid**2

    def heads(self, encoder: nn.Module) -> dict[str, nn.Module]:
        sizes = self.decoder_depth, self.decoder_width, self.decoder_heads
        decoder = MAEDecoder(encoder.layout, encoder.width, *sizes, encoder.fused_attention)
        return {"decoder": decoder}

    def restore(self, model: Model, views: Array, hidden: Array) -> Forward:
        encoder = model.modules["encoder"]
        order = jnp.argsort(hidden, axis=-1)  # The visible patches come first.
        visible = order[..., : -self.hidden_count(encoder)]
        tokens, model = model.apply("encoder", views, train=True, visible=visible, pooled=False)
        predictions, model = model.apply("decoder", tokens, train=True, order=order)

        targets = patchify(views, encoder.patch_size)
        variance = targets.var(axis=-1, keepdims=True, ddof=1)
        targets = (targets - targets.mean(axis=-1, keepdims=True)) / jnp.sqrt(variance + 1e-6)
        loss = jnp.mean((predictions - targets) ** 2, axis=-1).mean(where=hidden)
        return Forward(model, {"reconstruction": loss}, {"tokens": tokens})


class MaskToken(nn.Module):
    width: int

    input_shape = ()

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        return self.param("mask_token", normal(0.02), (1, 1, self.width))


class MAEDecoder(nn.Module):
    """From the class token and the visible patches' tokens to the pixels of every patch."""

    layout: Layout
    encoder_width: int
    depth: int
    width: int
    heads: int
    fused_attention: bool = False

    takes_micro_batches = True

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.layout.keys, self.encoder_width

    @nn.compact
    def __call__(self, x: Array, train: bool, order: Array | None = None) -> Array:
        """`order` [view, image, patch] lists the patches that `x` has, and then the others."""
        x = transformer_linear(self.width, "embed")(x)
        token = self.param("mask_token", normal(0.02), (1, 1, self.width))
        if order is not None:
            missing = (*x.shape[:2], self.layout.keys - x.shape[2], self.width)
            patches = jnp.concatenate([x[:, :, 1:], jnp.broadcast_to(token, missing)], axis=2)
            patches = jnp.take_along_axis(patches, jnp.argsort(order)[..., None], axis=2)
            x = jnp.concatenate([x[:, :, :1], patches], axis=2)
        x += vit.sine_cosine_positions(self.layout.grid, self.width).astype(x.dtype)
        shape = BlockShape(self.width, self.heads, self.layout, self.fused_attention)
        for i in range(self.depth):
            x = Block(shape, vit.EPSILON, name=f"blocks.{i}")(x)
        x = layer_norm("norm", vit.EPSILON)(x[:, :, 1:])
        return transformer_linear(3 * self.layout.spacing**2, "pred")(x)

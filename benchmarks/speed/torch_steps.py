"""The baseline's training steps. Each starts from a state of ours, and keeps its first rate.

The networks run under autocast where ours use bfloat16, and the losses in float32.
"""

import functools
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from timm.models.swin_transformer import SwinTransformerBlock
from timm.models.vision_transformer import Block
from torch import Tensor, nn
from torch.nn import functional

from cssl_jax.strategies.anchor import Anchor
from cssl_jax.strategies.cassle import CaSSLe
from cssl_jax.training.state import TrainState
from cssl_jax.training.step import TrainStep

from .bench import Bench
from .torch_models import convert


def queue_nce(
    anchors: Tensor, positives: Tensor, queues: Sequence[Tensor], temperature: float
) -> Tensor:
    anchors = anchors / temperature
    positive = (anchors * positives).sum(-1)
    totals = [positive, *((anchors @ queue.mT).logsumexp(-1) for queue in queues)]
    return (torch.stack(totals).logsumexp(0) - positive).mean()


class Step:
    def __init__(self, train_step: TrainStep, state: TrainState, bench: Bench) -> None:
        self.model, self.device = convert(state.model, bench.device), bench.device
        for name, weight in self.model["encoder"].named_parameters():
            if any(f"{name}.".startswith(f"{layer}.") for layer in state.frozen):
                weight.requires_grad_(False)
        self.objective: Any = train_step.objective
        self.settings, self.rate = train_step.optimizer, train_step.optimizer.warmup_from or 1e-4
        self.weights = [w for w in self.model.parameters() if w.requires_grad]
        self.autocast = functools.partial(
            torch.autocast, bench.device, torch.bfloat16, bench.bfloat16
        )

    def compile(self) -> None:
        raise NotImplementedError

    def __call__(self, views: list[Tensor]) -> Tensor:
        """Takes a step, and returns the loss from before it."""
        raise NotImplementedError


class MoCo(Step):
    """With LARS, the momentum network and the queue. A schedule may set `rate` and `decay`."""

    def __init__(self, train_step: TrainStep, state: TrainState, bench: Bench) -> None:
        super().__init__(train_step, state, bench)
        self.momentum = convert(state.objective["momentum"], self.device).requires_grad_(False)
        self.followed = [w for name in self.momentum for w in self.model[name].parameters()]
        self.queues = [self.queue_of(state.objective)]
        self.pointer, self.contrast, self.decay = 0, queue_nce, self.objective.ema_decay[0]
        self.sgd = torch.optim.SGD(self.weights, self.rate, self.settings.momentum, fused=True)

    def queue_of(self, state: Any) -> Tensor:
        return torch.tensor(np.asarray(state["queue"].entries), device=self.device)

    def compile(self) -> None:
        for network in self.model, self.momentum:
            network["encoder"] = torch.compile(network["encoder"], dynamic=False)
        self.contrast = torch.compile(queue_nce, dynamic=False)

    def embed(self, network: nn.ModuleDict, views: list[Tensor]) -> Tensor:
        with self.autocast():
            return _l2_normalize([network["projector"](network["encoder"](x)) for x in views])

    def loss(self, z: Tensor, views: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """The loss, and what each queue takes. View a meets the queues of view b."""
        k = self.embed(self.momentum, views)
        return self.contrast(z.flip(0), k, self.queues, self.objective.temperature), [k]

    def __call__(self, views: list[Tensor]) -> Tensor:
        loss, keys = self.loss(self.embed(self.model, views), views)
        self.sgd.zero_grad()
        loss.backward()
        with torch.no_grad():
            self._lars()
            torch._foreach_lerp_(list(self.momentum.parameters()), self.followed, 1 - self.decay)
            slots = self.pointer + torch.arange(len(views[0]), device=self.device)
            for queue, new in zip(self.queues, keys, strict=True):
                queue[:, slots % queue.shape[1]] = new
            self.pointer += len(slots)
        return loss.detach()

    def _lars(self) -> None:
        """On all tensors at once, and without waiting for the device."""
        weights, decay = self.weights, self.settings.weight_decay
        gradients = [w.grad for w in weights]
        w_norm, g_norm = (torch.stack(torch._foreach_norm(x)) for x in (weights, gradients))
        trust = self.settings.lars_eta * w_norm / (g_norm + decay * w_norm + 1e-8)
        q = torch.where((w_norm > 0) & (g_norm > 0), (trust / self.rate).clamp(max=1), 1)
        torch._foreach_add_(gradients, weights, alpha=decay)
        torch._foreach_mul_(gradients, q.unbind())
        self.sgd.step()


class AugNeg(MoCo):
    """Adds the teacher, its queue and the second loss."""

    def __init__(self, train_step: TrainStep, state: TrainState, bench: Bench) -> None:
        super().__init__(train_step, state, bench)
        self.strategy = cast(CaSSLe, train_step.strategy)
        self.teacher = convert(state.strategy["teacher"], self.device).requires_grad_(False)
        self.teacher.train(self.strategy.teacher_statistics == "batch")
        self.queues.append(self.queue_of(state.strategy))

    def compile(self) -> None:
        super().compile()
        self.teacher["encoder"] = torch.compile(self.teacher["encoder"], dynamic=False)

    def loss(self, z: Tensor, views: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        l1, [k] = super().loss(z, views)
        with self.autocast():
            p = _l2_normalize([self.model["distill_predictor"](view) for view in z])
        f = self.embed(self.teacher, views)
        l2 = self.contrast(p.flip(0), f.flip(0), self.queues, self.objective.temperature)
        return l1 + self.strategy.distill_weight * l2, [k, f]


class AdamWStep(Step):
    def __init__(self, train_step: TrainStep, state: TrainState, bench: Bench) -> None:
        super().__init__(train_step, state, bench)
        groups = [
            {"params": [w for w in self.weights if (w.ndim > 1) == decays], "weight_decay": decay}
            for decays, decay in ((True, self.settings.weight_decay), (False, 0.0))
        ]
        self.adamw = torch.optim.AdamW(groups, self.rate, self.settings.adam_betas, fused=True)

    def descend(self, loss: Tensor) -> Tensor:
        self.adamw.zero_grad()
        loss.backward()
        if self.settings.clip_norm:
            nn.utils.clip_grad_norm_(self.weights, self.settings.clip_norm, foreach=True)
        self.adamw.step()
        return loss.detach()


class SimCLR(AdamWStep):
    def __init__(self, train_step: TrainStep, state: TrainState, bench: Bench) -> None:
        super().__init__(train_step, state, bench)
        self.model["encoder"].train(not getattr(train_step.encoder, "frozen_statistics", False))

    def compile(self) -> None:
        self.model["encoder"].compile(dynamic=False)

    def __call__(self, views: list[Tensor]) -> Tensor:
        return self.descend(self.loss(views))

    def loss(self, views: list[Tensor]) -> Tensor:
        with self.autocast():
            z = self.model["projector"](self.model["encoder"](torch.cat(views)))
        z = functional.normalize(z.float(), dim=-1)
        logits = (z @ z.T / self.objective.temperature).fill_diagonal_(-torch.inf)
        others = torch.arange(len(z), device=self.device).roll(len(z) // 2)
        return functional.cross_entropy(logits, others)


class AnchoredSimCLR(SimCLR):
    """It is spared drawing the anchor's images, and takes some of the batch's in their place."""

    def __init__(self, train_step: TrainStep, state: TrainState, bench: Bench) -> None:
        super().__init__(train_step, state, bench)
        self.strategy = cast(Anchor, train_step.strategy)
        self.teacher = convert(state.strategy["teacher"], self.device)["encoder"].eval()

    def compile(self) -> None:
        super().compile()
        self.teacher.compile(dynamic=False)

    def loss(self, views: list[Tensor]) -> Tensor:
        images = views[0][: self.strategy.images]
        with self.autocast():
            now = self.model["encoder"](images)
            with torch.no_grad():
                then = self.teacher(images)
        drift = 1 - functional.cosine_similarity(now.float(), then.float()).mean()
        return super().loss(views) + self.strategy.weight * drift


class Masked(AdamWStep):
    def __init__(self, train_step: TrainStep, state: TrainState, bench: Bench) -> None:
        super().__init__(train_step, state, bench)
        self.squares = self.objective.squares(train_step.encoder)
        self.hidden_count = self.objective.hidden_count(train_step.encoder)

    def compile(self) -> None:
        """Block by block: those of one shape share their code, which saves minutes."""
        for module in self.model.modules():
            if isinstance(module, Block | SwinTransformerBlock):
                module.compile(dynamic=False)

    def __call__(self, views: list[Tensor]) -> Tensor:
        ranks = torch.rand(len(views[0]), self.squares, device=self.device).argsort()
        return self.descend(self.loss(views[0], ranks < self.hidden_count))

    def loss(self, images: Tensor, hidden: Tensor) -> Tensor:
        raise NotImplementedError


class MAE(Masked):
    def loss(self, images: Tensor, hidden: Tensor) -> Tensor:
        vit, order = self.model["encoder"], hidden.byte().argsort(stable=True)
        with self.autocast():
            x = vit.patch_embed(images) + vit.pos_embed[:, 1:]
            x = x.take_along_dim(order[:, : -self.hidden_count, None], 1)
            first = (vit.cls_token + vit.pos_embed[:, :1]).expand(len(x), -1, -1)
            tokens = vit.norm(vit.blocks(torch.cat([first, x], 1)))
            predictions = self.model["decoder"](tokens, order)
        targets = _patches(images, vit.patch_embed.patch_size[0])
        variance, mean = torch.var_mean(targets, -1, keepdim=True)
        errors = (predictions.float() - (targets - mean) / (variance + 1e-6).sqrt()).square()
        return (errors.mean(-1) * hidden).sum() / hidden.sum()


class SimMIM(Masked):
    """On Swin, with squares as large as the last stage's tokens."""

    def loss(self, images: Tensor, hidden: Tensor) -> Tensor:
        swin, size = self.model["encoder"], self.objective.mask_size
        grid, each = images.shape[-1] // size, size // swin.patch_embed.patch_size[0]
        where = hidden.view(-1, grid, grid, 1).repeat_interleave(each, 1).repeat_interleave(each, 2)
        with self.autocast():
            x = torch.where(where, self.model["mask"]["mask_token"], swin.patch_embed(images))
            predictions = self.model["decoder"](swin.norm(swin.layers(x)).flatten(1, 2))
        errors = (predictions.float() - _patches(images, size)).abs()
        return (errors.mean(-1) * hidden).sum() / hidden.sum()


def _l2_normalize(outputs: list[Tensor]) -> Tensor:
    return functional.normalize(torch.stack(outputs).float(), dim=-1)


def _patches(images: Tensor, size: int) -> Tensor:
    grid = images.shape[-1] // size
    x = images.permute(0, 2, 3, 1).reshape(-1, grid, size, grid, size, 3)
    return x.transpose(2, 3).reshape(len(images), grid * grid, -1)

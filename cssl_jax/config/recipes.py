"""The hyperparameters that come with a choice of methods. The shipped configs start from these.

Where the AugNeg paper and its released code differ these follow the code, which made the
figures. docs/methods.md lists the differences.
"""

import dataclasses
from typing import Literal

from ml_collections import ConfigDict

from cssl_jax.config import keys, names, schema
from cssl_jax.data.augment.recipe import crop_and_flip
from cssl_jax.training.optimizers import BY_ENCODER

# Per 256 images, on (CIFAR, larger images).
_RATES = {
    "moco": (0.4, 0.4),
    "simclr": (0.4, 0.4),
    "supcon": (0.4, 0.4),
    "byol": (1.0, 0.6),
    "simsiam": (1.0, 0.6),
    "barlow": (0.3, 0.4),
    "vicreg": (0.3, 0.4),
}
_AUGNEG_RATES = _RATES | {"moco": (0.6, 0.6), "simclr": (0.6, 0.4), "barlow": (0.4, 0.4)}
_PROBE_RATES = {"simclr": 1.0, "supcon": 1.0, "barlow": 0.1, "vicreg": 0.3}  # Otherwise 3.0.

_ONE_VIEW_CROPS = {"supervised": 0.08, "simmim": 0.67, "mae": 0.2}
# GLAD's Table 3: the rate and epochs of pre-training, and the rate of fine-tuning, per 512 images.
_GLAD_RATES = {
    "supervised": (2e-4, 60, 1e-4),
    "simmim": (1e-3, 100, 1e-3),
    "mae": (1e-3, 100, 1e-3),
}
_GLAD_TWO_VIEW_RATES = (4e-5, 100, 2e-4)


def defaults(methods: str) -> ConfigDict:
    """Every key at its default, for `objective,strategy`. Setting an unknown key is an error."""
    objective, strategy = names.split(methods)
    typed = schema.read({"objective": {"name": objective}, "strategy": {"name": strategy}})
    config = ConfigDict(typed.to_dict(), type_safe=False).lock()
    if (objective, strategy) == ("simclr", "osiris"):
        config.objective.temperature = 0.1  # Its paper's.
    return config


def augneg_paper(methods: str, data: Literal["cifar", "imagenet", "domainnet"]) -> ConfigDict:
    config = defaults(methods)
    objective, strategy = config.objective.name, config.strategy.name
    large = data != "cifar"

    rates = _AUGNEG_RATES if strategy == "augneg" else _RATES
    config.optimizer.learning_rate = rates.get(objective, (0.4, 0.4))[large]
    config.optimizer.weight_decay = 1e-5 if objective in ("byol", "simsiam") else 1e-4
    config.optimizer.lars_skips_bias_and_norm = objective != "moco"
    config.evaluation.paper.learning_rate = _PROBE_RATES.get(objective, 3.0)
    if objective == "byol" and large:
        config.objective.predictor_hidden_dim = 8192

    if objective in _ONE_VIEW_CROPS:
        _crop_and_flip(config)
    if objective == "vicreg":
        config.augment.crop_scale_from = 0.2
        config.augment.blur_probability = (0.5, 0.5)
        config.augment.solarize_probability = (0.1, 0.1)
    if objective == "supcon":
        config.augment.jitter = (0.8, 0.8, 0.8, 0.2)
        config.augment.blur_probability = (0.5, 0.5)
        config.augment.solarize_probability = (0.0, 0.0)
    if not large and objective != "supcon":
        config.augment.blur_probability = (0.0, 0.0)

    if strategy in ("cassle", "augneg"):
        config.strategy.carry_over = True
        config.strategy.teacher_statistics = "stored" if strategy == "augneg" and large else "batch"
    _weigh_teacher(config, data)
    return config


def glad_paper(methods: str) -> ConfigDict:
    """Ten tasks, the last held out, on Swin-T, or on ViT-B for MAE."""
    config = defaults(methods)
    objective, strategy = config.objective.name, config.strategy.name
    rate, epochs, finetuning_rate = _GLAD_RATES.get(objective, _GLAD_TWO_VIEW_RATES)
    _adamw(config, rate, base_batch_size=512, warmup_epochs=epochs / 10)
    config.train.update(epochs=epochs, batch_size=128 if objective in _ONE_VIEW_CROPS else 64)
    config.scenario.update(num_tasks=10, held_out=1)
    config.evaluation.update(methods=("linear", "finetune", "attention"), scope="per_task")
    config.evaluation.tasks = (0, 9)
    config.evaluation.finetune.learning_rate = finetuning_rate
    config.encoder.name = "swin_tiny"

    if objective in _ONE_VIEW_CROPS:
        _crop_and_flip(config)
    else:
        config.augment.update(crop_scale_from=0.2, jitter=(0.4, 0.4, 0.4, 0.1))
        config.augment.update(blur_probability=(0.5, 0.5), solarize_probability=(0.0, 0.0))
    if objective == "supervised":
        config.evaluation.methods += ("head",)
    if objective == "simmim":
        config.data.image_size, config.evaluation.image_size = 192, 224
    if objective == "mae":
        config.encoder.update(name="vit_base", positions="fixed", pooling="mean")
        config.evaluation.finetune.layer_decay = 0.65
    _weigh_teacher(config, "imagenet")
    if strategy == "si":
        config.strategy.update(rule="clipped", weight=100.0)
    return config


def small(methods: str, hidden_dim: int, embedding_dim: int, queue_size: int) -> ConfigDict:
    """A small encoder and small heads for 32 px, and a few thousand images.

    It is a ResNet with AugNeg's CIFAR recipe, or a ViT with AdamW for the GLAD paper's methods.
    """
    config = augneg_paper(methods, "cifar")
    objective, strategy = config.objective.name, config.strategy.name
    config.augment.blur_probability = (0.0, 0.0)
    if objective in _ONE_VIEW_CROPS or strategy == "glad":
        config.encoder.update(name="vit_tiny", depths=(3,), width=64, heads=4, patch_size=4)
        config.encoder.update(positions="fixed", pooling="mean")
        _adamw(config, 1e-3, base_batch_size=64, warmup_epochs=2.0)
    else:
        config.encoder.update(depths=(1, 1, 1, 1), width=16, stem="small")
    for section in config.objective, config.strategy:
        _set_where_known(section, projector_hidden_dim=hidden_dim, predictor_hidden_dim=hidden_dim)
    _set_where_known(config.objective, embedding_dim=embedding_dim, queue_size=queue_size)
    _set_where_known(config.objective, mask_size=4)
    _set_where_known(config.objective, decoder_depth=1, decoder_width=64, decoder_heads=4)
    _set_where_known(config.strategy, carry_over=False, teacher_statistics="stored")
    if objective == "supervised":
        config.evaluation.methods += ("head",)
    if strategy == "glad":
        config.evaluation.methods += ("attention",)
    return keys.as_defaults(config)


def pretrained(methods: str) -> ConfigDict:
    """For going on from public weights, which bring their architecture and normalisation.

    The values were chosen on validation images of four unlike domains at once. Those for training
    were tuned with SimCLR alone, in few trials. Smaller crops, stronger colour changes and no
    mirroring each moved the whitening's accuracy by under half a point.
    """
    config = keys.as_defaults(defaults(methods))
    config.encoder.update(name="auto", pooling="auto")
    config.data.update(image_size=0, mean=(), std=())
    config.augment.preset = "natural"
    if config.objective.name in names.TRANSFORMS:
        config.train.update(epochs=1, batch_size=32, precision="float32")
        return keys.as_defaults(config)

    _adamw(config, 3e-4, base_batch_size=0, warmup_epochs=0.0)
    config.optimizer.update(warmup_fraction=0.1, train_last_blocks=BY_ENCODER)
    config.train.update(steps=100, batch_size=48, batch_norm="frozen", protect_start=True)
    # GLAD's adapters, once attached, would drop the map.
    config.train.update(whiten=config.strategy.name != "glad", log_every_steps=5)
    for section in config.objective, config.strategy:
        _set_where_known(section, projector_hidden_dim=512, predictor_hidden_dim=512)
    _set_where_known(config.objective, embedding_dim=128, queue_size=1024, mask_size=0)
    _weigh_teacher(config, "imagenet")
    return keys.as_defaults(config)


def _adamw(config: ConfigDict, rate: float, base_batch_size: int, warmup_epochs: float) -> None:
    config.optimizer.update(name="adamw", weight_decay=0.05, clip_norm=5.0, warmup_from=0.0)
    config.optimizer.update(learning_rate=rate, base_batch_size=base_batch_size)
    config.optimizer.warmup_epochs = warmup_epochs
    if config.objective.name == "mae":
        config.optimizer.update(adam_betas=(0.9, 0.95), clip_norm=0.0)


def _weigh_teacher(config: ConfigDict, data: str) -> None:
    objective = config.objective.name
    negative_weights = {
        "byol": 0.5 if data == "cifar" else 1.0,
        "simsiam": 0.5,
        "vicreg": 8.0 if data == "domainnet" else 23.0,
    }
    _set_where_known(config.strategy, distill_weight=25.0 if objective == "vicreg" else 1.0)
    _set_where_known(config.strategy, negative_weight=negative_weights.get(objective, 1.0))


def _crop_and_flip(config: ConfigDict) -> None:
    config.augment.update(dataclasses.asdict(crop_and_flip(_ONE_VIEW_CROPS[config.objective.name])))


def _set_where_known(section: ConfigDict, **values: object) -> None:
    section.update({key: value for key, value in values.items() if key in section})

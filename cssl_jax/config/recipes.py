"""The hyperparameters that come with a choice of methods. The shipped configs start from these.

Where the AugNeg paper and its released code differ these follow the code, which made the
figures. docs/methods.md lists the differences.
"""

from typing import Literal

from ml_collections import ConfigDict

from cssl_jax.config.plan import defaults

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


def augneg_paper(methods: str, data: Literal["cifar", "imagenet", "domainnet"]) -> ConfigDict:
    config = defaults(methods)
    objective, strategy = config.objective.name, config.strategy.name
    large = data != "cifar"

    rates = _AUGNEG_RATES if strategy == "augneg" else _RATES
    config.optimizer.learning_rate = rates[objective][large]
    config.optimizer.weight_decay = 1e-5 if objective in ("byol", "simsiam") else 1e-4
    config.optimizer.lars_skips_bias_and_norm = objective != "moco"
    config.evaluation.paper.learning_rate = _PROBE_RATES.get(objective, 3.0)
    if objective == "byol" and large:
        config.objective.predictor_hidden_dim = 8192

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
        config.strategy.distill_weight = 25.0 if objective == "vicreg" else 1.0
        config.strategy.carry_over = True
        config.strategy.teacher_statistics = "stored" if strategy == "augneg" and large else "batch"
    if "negative_weight" in config.strategy:
        config.strategy.negative_weight = {
            "byol": 1.0 if large else 0.5,
            "simsiam": 0.5,
            "barlow": 1.0,
            "vicreg": 8.0 if data == "domainnet" else 23.0,
        }[objective]
    return config


def small(methods: str, hidden_dim: int, embedding_dim: int, queue_size: int) -> ConfigDict:
    """The paper's CIFAR recipe with small heads and a small ResNet, for a few thousand images."""
    config = augneg_paper(methods, "cifar")
    config.encoder.update(depths=(1, 1, 1, 1), width=16, stem="small")
    config.augment.blur_probability = (0.0, 0.0)
    config.objective.update(projector_hidden_dim=hidden_dim, embedding_dim=embedding_dim)
    for section, key, value in (
        (config.objective, "queue_size", queue_size),
        (config.objective, "predictor_hidden_dim", hidden_dim),
        (config.strategy, "predictor_hidden_dim", hidden_dim),
        (config.strategy, "carry_over", False),
        (config.strategy, "teacher_statistics", "stored"),
    ):
        if key in section:
            section[key] = value
    return config

"""ImageNet-100 in five tasks of 20 classes, as in the AugNeg paper. It needs an accelerator.

    python -m cssl_jax.main --config=configs/imagenet100.py:moco,augneg --config.data.path=imagenet/

`imagenet/` holds `train/<class>/` and `val/<class>/`, for 100 classes or for all 1,000. Add
`--config.scenario.kind=data` for the data-incremental scenario. See docs/research.md.
"""

from ml_collections import ConfigDict

from cssl_jax.config import recipes


def get_config(methods: str = "moco,augneg") -> ConfigDict:
    config = recipes.augneg_paper(methods, "imagenet")
    config.data.update(name="imagenet100", image_size=224, cache_gb=50.0, workers=16)
    config.scenario.update(kind="class", num_tasks=5, class_order="paper")
    config.encoder.name = "resnet18"
    config.train.update(epochs=400, batch_size=256)
    return config

"""CIFAR-100 in five tasks of 20 classes, as in the AugNeg paper. It needs an accelerator.

    python -m cssl_jax.main --config=configs/cifar100.py:byol,cassle
    python -m cssl_jax.main --config=configs/cifar100.py:moco,augneg --config.scenario.num_tasks=10

See docs/research.md.
"""

from ml_collections import ConfigDict

from cssl_jax.config import recipes


def get_config(methods: str = "moco,augneg") -> ConfigDict:
    config = recipes.augneg_paper(methods, "cifar")
    config.data.update(name="cifar100", image_size=32, canvas_scale=1.0, test_crop=1.0)
    config.data.update(mean=(0.4914, 0.4822, 0.4465), std=(0.247, 0.243, 0.261))
    config.scenario.update(kind="class", num_tasks=5, class_order="paper")
    config.encoder.update(name="resnet18", stem="small", small_stem_padding=2)
    config.train.update(epochs=500, batch_size=256)
    config.evaluation.paper.batch_size = 128
    return config

"""CIFAR-100 at 224 px in ten tasks, as in the GLAD paper's Table 1. It needs an accelerator.

    python -m cssl_jax.main --config=configs/cifar100_split.py:simmim,lump

It pre-trains on tasks 0 to 8, and scores task 0 and the held-out task 9. See docs/research.md.
"""

from ml_collections import ConfigDict

from cssl_jax.config import recipes


def get_config(methods: str = "simmim,finetune") -> ConfigDict:
    config = recipes.glad_paper(methods)
    config.data.update(name="cifar100", canvas_scale=1.0, test_crop=1.0, workers=16)
    config.data.update(mean=(0.4914, 0.4822, 0.4465), std=(0.247, 0.243, 0.261))
    return config

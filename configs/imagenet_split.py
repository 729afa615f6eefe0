"""ImageNet in ten tasks of 100 classes, as in the GLAD paper's Table 1. It needs an accelerator.

    python -m cssl_jax.main --config=configs/imagenet_split.py:simmim,lump \\
        --config.data.path=imagenet/

It pre-trains on a tenth of the images of tasks 0 to 8, and scores task 0 and the held-out task 9.
See docs/research.md.
"""

from ml_collections import ConfigDict

from cssl_jax.config import recipes


def get_config(methods: str = "simmim,finetune") -> ConfigDict:
    config = recipes.glad_paper(methods)
    config.data.update(name="imagenet", cache_gb=50.0, workers=16)
    config.scenario.fraction = 0.1
    return config

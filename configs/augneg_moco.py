"""AugNeg (MoCo) on CIFAR-100 in five tasks, for which the paper's Table 1 gives 62.36.

python -m cssl_jax.main --config=configs/augneg_moco.py
"""

from ml_collections import ConfigDict

import cssl_jax


def get_config() -> ConfigDict:
    return cssl_jax.load_config("cifar100:moco,augneg")

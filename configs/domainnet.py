"""DomainNet, one domain per task, as in the AugNeg paper. It needs an accelerator.

    python -m cssl_jax.main --config=configs/domainnet.py:byol,augneg --config.data.path=domainnet/

`domainnet/` holds the six folders and their `<domain>_train.txt` and `<domain>_test.txt`.
See docs/research.md.
"""

from ml_collections import ConfigDict

from cssl_jax.config import recipes


def get_config(methods: str = "moco,augneg") -> ConfigDict:
    config = recipes.augneg_paper(methods, "domainnet")
    config.data.update(name="domainnet", image_size=224, cache_gb=150.0, workers=16)
    config.scenario.kind = "domain"
    config.scenario.domains = ("real", "quickdraw", "painting", "sketch", "infograph", "clipart")
    config.encoder.name = "resnet18"
    config.train.update(epochs=200, batch_size=256)
    config.evaluation.scope = "per_task"
    return config

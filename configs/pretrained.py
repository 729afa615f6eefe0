"""Your own images, continuing from timm's ImageNet ResNet-18. At 224 px it wants an accelerator.

    python -m cssl_jax.main --config=configs/pretrained.py --config.data.path=photos/

`photos/` is laid out as for configs/folder.py. docs/pretrained.md has other models.
"""

from ml_collections import ConfigDict

from cssl_jax.config import recipes


def get_config(methods: str = "simclr,cassle") -> ConfigDict:
    config = recipes.augneg_paper(methods, "imagenet")
    config.data.name = "folder"
    config.encoder.update(name="resnet18", init_from="timm/resnet18.a1_in1k")
    config.augment.crop_scale_from = max(0.3, config.augment.crop_scale_from)
    config.train.update(epochs=10, batch_size=64)
    # The papers' rates are for training from scratch, and would undo the pre-training.
    recipes.use_adamw(config, 1e-4, base_batch_size=64, warmup_epochs=1.0)
    if "queue_size" in config.objective:
        config.objective.queue_size = 1024
    return config

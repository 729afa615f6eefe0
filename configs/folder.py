"""Your own images, with a small ResNet at 32 px that a laptop can train.

    python -m cssl_jax.main --config=configs/folder.py --config.data.path=photos/

`photos/` holds images, with or without class folders and a split, or is a CSV manifest. Labels
only cut the tasks and score the encoder. See docs/data.md. In runs this short a teacher does
not pay (docs/pitfalls.md), so the strategy is plain fine-tuning.
"""

from ml_collections import ConfigDict

from cssl_jax.config import recipes


def get_config(methods: str = "moco,finetune") -> ConfigDict:
    config = recipes.small(methods, hidden_dim=256, embedding_dim=64, queue_size=1024)
    config.data.update(name="folder", image_size=32, test_crop=1.0, unreadable="skip")
    config.data.cropping = "model"  # A pretrained model has its own.
    config.scenario.update(kind="auto", num_tasks=0)
    config.augment.crop_scale_from = 0.2
    config.train.update(epochs=20, batch_size=128)
    config.optimizer.warmup_epochs = 2.0
    return config

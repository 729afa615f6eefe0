"""Your own images, with a small ResNet at 32 px that a laptop can train.

    python -m cssl_jax.main --config=configs/folder.py --config.data.path=photos/

`photos/` holds `train/<class>/` and `test/<class>/`. Labels only cut the tasks and score the
encoder. Data in DomainNet's layout also take `--config.scenario.kind=domain`. See docs/data.md,
which has larger settings for a GPU.
"""

from ml_collections import ConfigDict

from cssl_jax.config import recipes


def get_config(methods: str = "moco,augneg") -> ConfigDict:
    config = recipes.small(methods, hidden_dim=256, embedding_dim=64, queue_size=1024)
    config.data.update(name="folder", image_size=32, test_crop=1.0)
    config.scenario.num_tasks = 5
    config.augment.crop_scale_from = 0.2
    config.train.update(epochs=20, batch_size=128)
    config.optimizer.warmup_epochs = 2.0
    return config

"""Five tasks of two handwritten digits each, in a few minutes on two cores. No download.

    launch/local.sh --config=configs/demo.py
    launch/local.sh --config=configs/demo.py:moco,finetune

docs/results.md has the accuracies to expect.
"""

from ml_collections import ConfigDict

from cssl_jax.config import recipes


def get_config(methods: str = "moco,augneg") -> ConfigDict:
    config = recipes.small(methods, hidden_dim=256, embedding_dim=64, queue_size=256)
    config.data.update(name="digits", image_size=16, canvas_scale=1.75, test_crop=1.0)
    config.data.update(mean=(0.13,) * 3, std=(0.31,) * 3)
    config.scenario.num_tasks = 5
    # A mirrored digit is another sign, and the images have no colour.
    config.augment.update(crop_scale_from=0.5, flip_probability=0.0, grey_probability=0.0)
    config.augment.update(jitter_probability=0.0, solarize_probability=(0.0, 0.0))
    config.train.update(epochs=20, batch_size=64)
    config.optimizer.update(warmup_epochs=2.0, base_batch_size=128)
    return config

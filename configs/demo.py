"""Five tasks of two handwritten digits each, in a few minutes on two cores. No download.

    launch/local.sh --config=configs/demo.py:simclr,replay
    launch/local.sh --config=configs/demo.py:mae,finetune

docs/results.md has the accuracies to expect.
"""

from ml_collections import ConfigDict

from cssl_jax.config import recipes

# One for all of an objective's strategies, where the paper's differ.
_RATES = {"moco": 0.6, "simclr": 0.4, "barlow": 0.3}


def get_config(methods: str = "moco,augneg") -> ConfigDict:
    config = recipes.small(methods, hidden_dim=256, embedding_dim=64, queue_size=256)
    objective = config.objective.name
    config.data.update(name="digits", mean=(0.13,) * 3, std=(0.31,) * 3, test_crop=1.0)
    config.data.update(normalisation="model", cropping="model")  # A pretrained one has its own.
    config.scenario.num_tasks = 5
    config.train.update(epochs=30, batch_size=64)
    config.evaluation.finetune.update(epochs=10, batch_size=64, learning_rate=8e-3)
    # A mirrored digit is another sign, and a small part of one could be any.
    for recipe in config.augment, config.evaluation.paper, config.evaluation.finetune:
        recipe.update(flip_probability=0.0, crop_scale_from=0.7)

    if config.encoder.name == "resnet18":
        config.data.update(image_size=20, canvas_scale=1.4)
        config.encoder.update(depths=(1, 1), width=32, stem="standard")
        config.optimizer.update(warmup_epochs=2.0, base_batch_size=384)
        config.optimizer.learning_rate = _RATES.get(objective, config.optimizer.learning_rate)
    else:
        config.data.update(image_size=24, canvas_scale=1.17)
        config.encoder.patch_size = 8
    if config.augment.jitter_probability:
        # Without jitter and blur, the ink's strength alone tells one image from another.
        config.augment.update(jitter=(0.8, 0.8, 0.0, 0.0), blur_probability=(0.5, 0.5))
        config.augment.update(grey_probability=0.0, solarize_probability=(0.0, 0.0))
        config.augment.crop_scale_from = 0.4
    if objective == "moco":
        config.objective.temperature = 0.5
    if objective == "supervised":  # Two classes alone ask too little of the features.
        config.objective.update(mixup=0.8, cutmix=1.0, label_smoothing=0.1)
        config.evaluation.methods = ("linear", "knn", "head", "attention")  # With GLAD or without.
    if objective in ("mae", "simmim"):
        config.train.epochs, config.augment.crop_scale_from = 60, 0.9
        config.objective.mask_ratio = 0.5
    if objective == "simmim":
        config.objective.update(mask_size=8, mask_ratio=0.4)
    return config

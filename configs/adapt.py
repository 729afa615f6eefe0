"""A public encoder, improved on your own images without their labels.

    cssl-jax train --config=adapt --config.data.path=photos/ --workdir=runs/photos
    cssl-jax train --config=adapt:simclr --config.data.path=photos/ --workdir=runs/trained \\
        --config.encoder.init_from=timm/resnet18.a1_in1k --config.data.image_size=64

The first fits a whitening map to frozen DINOv2-S, and the second trains the weights. When
`photos/` has grown, the same command takes what is new. See docs/encoder.md and docs/results.md.
"""

from ml_collections import ConfigDict

from cssl_jax.config import recipes


def get_config(methods: str = "whiten") -> ConfigDict:
    if "," not in methods:  # Without the anchor, training makes the encoder worse on other images.
        trains = recipes.pretrained(f"{methods},finetune").train.steps
        methods += ",anchor" if trains else ",finetune"
    config = recipes.pretrained(methods)
    if (config.objective.name, config.strategy.name) == ("simclr", "anchor"):
        config.objective.temperature = 0.07  # It scored better than 0.2, also on other images.
    config.data.min_images = 10  # Fewer new ones are too few to train weights on, and wait.
    config.encoder.init_from = "facebook/dinov2-small"
    # Stretching equals cropping or padding on photographs, and is far better on long strips.
    config.data.update(name="folder", test_crop=1.0, fit="stretch", unreadable="skip")
    config.scenario.update(kind="auto", num_tasks=1, grows=True)
    config.evaluation.update(methods=("knn", "five_shot", "linear"), pixels="embed", compare=True)
    config.evaluation.batch_size = 64
    config.guard.mode = "on"
    return config

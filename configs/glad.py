"""The second run of the GLAD paper's Table 2: supervised training on ImageNet's tasks 5 to 8.

    launch/glad.sh simmim --config.data.path=imagenet/

That script first pre-trains on tasks 0 to 4, and gives the result as `encoder.init_from`. Here the
paper's tasks 5 to 9 are numbered 0 to 4. After each, a copy is fine-tuned on the held-out last one.
"""

from ml_collections import ConfigDict

import cssl_jax


def get_config(methods: str = "supervised,glad") -> ConfigDict:
    config = cssl_jax.load_config(f"imagenet_split:{methods}")
    config.scenario.update(skipped=5, fraction=1.0)
    config.evaluation.update(methods=("finetune", "attention"), tasks=(4,))

    # Each task is itself a fine-tuning.
    recipe = config.evaluation.finetune
    config.train.epochs = recipe.epochs
    for key in "learning_rate", "warmup_epochs", "layer_decay":
        config.optimizer[key] = recipe[key]
    if config.objective.name == "supervised":
        for key in "label_smoothing", "mixup", "cutmix", "drop_path":
            config.objective[key] = recipe[key]
        config.evaluation.methods += ("head",)
    return config

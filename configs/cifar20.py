"""Every fifth class of CIFAR-100 in five tasks: a run on photographs that two CPU cores can do.

    cssl-jax sweep --config=cifar20 --config.data.path=cifar20/ --workdir=runs/cifar20 \\
        --seeds=0,1 --methods=moco,{finetune,cassle,augneg,joint}

`cifar20/` holds `train/<class>/` and `test/<class>/`, at 32 px. docs/results.md has what to expect.
"""

from ml_collections import ConfigDict

from cssl_jax.config import recipes


def get_config(methods: str = "moco,augneg") -> ConfigDict:
    config = recipes.small(methods, hidden_dim=256, embedding_dim=64, queue_size=1024)
    config.data.update(name="folder", image_size=32, canvas_scale=1.0, test_crop=1.0)
    config.data.update(mean=(0.4914, 0.4822, 0.4465), std=(0.247, 0.243, 0.261))
    config.data.update(normalisation="model", cropping="model")  # A pretrained one has its own.
    config.scenario.update(kind="class", num_tasks=5)
    config.augment.crop_scale_from = 0.2
    config.train.update(epochs=20, batch_size=128)
    config.optimizer.warmup_epochs = 2.0
    if config.objective.name == "moco":  # One rate for every strategy.
        config.optimizer.learning_rate = 0.6
    return config

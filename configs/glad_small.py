"""The GLAD paper's Table 2, at a size that a CPU can run.

    for seed in 0 1 2; do
        train() {
            cssl-jax train --config=glad_small:$1 --workdir=runs/glad/$2-seed=$seed "${@:3}" \\
                --config.{seed=$seed,data.path=cifar20/,evaluation.transfer.path=everyday/}
        }
        train mae,finetune masked
        train mae,finetune control --config.{scenario.held_out=4,train.steps=1200}
        for each in finetune glad; do
            train supervised,$each $each --config.encoder.init_from=runs/glad/masked-seed=$seed
        done
    done

A small ViT learns the first three of CIFAR-20's five tasks by masking, and then the other two with
labels. The control spends the masked steps on one task. A copy of each encoder is fine-tuned on
another data set. docs/results.md has what to expect.
"""

from ml_collections import ConfigDict

import cssl_jax


def get_config(methods: str = "mae,finetune") -> ConfigDict:
    config = cssl_jax.load_config(f"cifar20:{methods}")
    config.encoder.depths = (4,)
    config.train.update(steps=400, batch_size=64)
    config.optimizer.update(warmup_epochs=0.0, warmup_fraction=0.1)
    config.scenario.held_out = 2
    config.evaluation.update(methods=("finetune", "linear", "attention"), encoders="last")
    config.evaluation.finetune.update(epochs=15, warmup_epochs=1.5, mixup=0.0, cutmix=0.0)
    config.evaluation.finetune.update(batch_size=64, learning_rate=0.016, crop_scale_from=0.4)
    if config.objective.name == "supervised":
        config.scenario.update(skipped=3, held_out=0)
        config.train.steps = 200
    return config

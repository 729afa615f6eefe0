"""AugNeg's comparison on a stream that makes an encoder forget, at a size that a CPU can run.

    cssl-jax sweep --config=augneg_domains --config.data.path=DATA --workdir=runs/augneg \\
        --seeds=0,1,2 --methods={simclr,moco},{finetune,cassle,augneg} --methods=simclr,joint

`DATA` is that of the config `domains`. A run takes about seven minutes on one core.
docs/results.md has what to expect.
"""

from ml_collections import ConfigDict

import cssl_jax


def get_config(methods: str = "moco,augneg") -> ConfigDict:
    config = cssl_jax.load_config(f"domains:{methods}")
    config.data.image_size = 32
    # As in the paper, batch norm's statistics update, and the first task has no teacher.
    config.train.update(steps=320, batch_norm="updated", protect_start=False)
    return config

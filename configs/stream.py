"""Tasks that arrive over time, a folder each, with the recipe of `folder`.

    cssl-jax train --config=configs/stream.py --config.data.path=inbox/ --workdir=runs/inbox

When a new folder appears in `inbox/`, the same command trains on it alone. The earlier folders may
be gone by then. See docs/streams.md.
"""

from ml_collections import ConfigDict

import cssl_jax


def get_config(methods: str = "moco,finetune") -> ConfigDict:
    config = cssl_jax.load_config(f"folder:{methods}")
    config.scenario.kind = "stream"
    # A task's score then means the same, whichever other tasks' images are still there.
    config.evaluation.scope = "per_task"
    config.data.min_images = 10
    return config

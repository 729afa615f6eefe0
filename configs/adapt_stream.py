"""Tasks that arrive over time, a folder each, with the recipe of `adapt`.

    cssl-jax train --config=adapt_stream --config.data.path=inbox/ --workdir=runs/inbox

When a new folder appears in `inbox/`, the same command takes it alone. The earlier folders may be
gone by then. With `whiten` their order makes no difference. An objective that trains the weights,
as in `adapt_stream:simclr`, comes with the strategy `anchor`. See docs/streams.md.
"""

from ml_collections import ConfigDict

import cssl_jax


def get_config(methods: str = "whiten") -> ConfigDict:
    config = cssl_jax.load_config(f"adapt:{methods}")
    if config.train.steps:  # The objective trains the weights.
        config.train.whiten_strength = 0.5  # The map cannot see the tasks that are gone.
    if config.objective.name == "simclr":
        config.objective.temperature = 0.07
    config.scenario.update(kind="stream", num_tasks=0, grows=False)
    # A task's score then means the same, whichever other tasks' images are still there.
    config.evaluation.scope = "per_task"
    config.evaluation.recent_tasks = 3  # A new task costs the same, however many came before.
    return config

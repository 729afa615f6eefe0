"""Joint training, the upper bound of continual learning."""

from cssl_jax.strategies.base import Strategy


class Joint(Strategy):
    """Fine-tuning on all the tasks at once. It is scored on the same tasks as the others."""

    merges_tasks = True

"""The start of a command that runs a stored encoder."""

from cssl_jax.data.images import cache
from cssl_jax.runs.encoders import StoredEncoder
from cssl_jax.system import process


def choose(run: str, task: int | str | None) -> StoredEncoder:
    """Also sets the process up to work beside the run's training, and to compile only once."""
    process.share_accelerator()
    stored = StoredEncoder.choose(run, task)
    if stored.run.plan.data.cache_gb:
        process.keep_compiled_code(cache.directory(stored.run.plan.data))
    return stored

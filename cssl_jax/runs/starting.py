"""What must hold, once the data are read, for a new run to start. `check-data` asks the same."""

from cssl_jax.config import checks
from cssl_jax.config.plan import Plan
from cssl_jax.data import Data
from cssl_jax.data.sources import readers
from cssl_jax.runs import pretrained
from cssl_jax.runs.directory import Run
from cssl_jax.runs.judging import scoring


def checked(
    plan: Plan, data: Data, stopped: Run | None, counts_devices: bool = True
) -> tuple[Plan, pretrained.Start | None]:
    """The plan completed, and any starting weights. A `stopped` run may have downloaded them."""
    checks.check_data(plan, data)
    start = None
    if plan.encoder.init_from:
        plan, start = pretrained.downloaded(stopped, plan) or pretrained.load(plan)
    checks.check_devices(plan, training=True, counts_devices=counts_devices)
    scoring.check_numbers(plan, [task.held_out for task in data.tasks])
    for path in plan.guard.path if plan.guard.is_on else ():
        readers.load(plan.data.for_other_images("folder", path), key="guard.path", quietly=True)
    if plan.evaluation.transfer and plan.evaluation.methods:
        scoring.transfer_data(plan, plan.data, quietly=True)
    return plan, start

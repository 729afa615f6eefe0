"""`cssl-jax rollback`."""

from cssl_jax.errors import printable, quoted, some
from cssl_jax.runs.run import Run
from cssl_jax.system import formats, paths


def rollback(run: str, to: int | str, skip: bool) -> str:
    path = Run.open(paths.locate(run)).path
    with Run.lock(path):
        found = Run.open(path)
        kept = found.encoder_tasks.index(found.stored_task(to))
        moves_encoders = kept < found.trained_stages()
        later = found.roll_back(kept, skip)
    lines = [found.current_words()]
    if not later:
        return f"{lines[0]} No later task had begun."
    tasks = some(found.stages[stage][-1] for stage in later)
    these, them = (f"Tasks {tasks} are", "them") if later[1:] else (f"Task {tasks} is", "it")
    # If this only changes whether they are skipped, an earlier rollback's folder has them.
    aside = path / (found.rollback_folders()[-1] if moves_encoders else formats.SET_ASIDE)
    lines.append(f"{these} set aside in {printable(aside)}.")
    if skip:
        lines.append(
            f"The next `train` skips {them}. To learn {them} after all, repeat this command "
            "without --skip."
        )
    else:
        lines.append(
            f"The next `train` learns {them} again, unless the images are gone or you repeat this "
            "command with --skip."
        )
    is_saved = any(at.ended and at.task == kept - 1 for at in found.positions())
    if kept and found.plan.trains_weights and not is_saved:
        lines.append(
            "That task's checkpoint is no longer kept (see checkpoint.keep_tasks). Training will "
            "resume from its encoder, with new heads and an empty replay memory."
        )
    return "\n".join([*lines, f"To continue: cssl-jax train --workdir={quoted(path)}"])

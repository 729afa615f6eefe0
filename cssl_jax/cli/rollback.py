"""`cssl-jax rollback`."""

import shlex

from cssl_jax.errors import some
from cssl_jax.runs import directory, standing
from cssl_jax.runs import rollback as going_back
from cssl_jax.runs.directory import Run
from cssl_jax.runs.encoders import StoredEncoder
from cssl_jax.system import paths


def rollback(run: str, to: int | str, skip: bool) -> str:
    path = going_back.settled(Run.open(paths.locate(run))).path
    with directory.lock(path):
        found = (stored := StoredEncoder.choose(path, to)).run
        kept = found.encoder_tasks.index(stored.task)
        later = going_back.roll_back(found, kept, skip)

    lines, quoted = [standing.current(found)], shlex.quote(str(path))
    if not later:
        return f"{lines[0]} No later task had begun."
    tasks = some(found.stages[stage][-1] for stage in later)
    lines.append(f"Task {tasks} is set aside in {path / going_back.folder(found)}.")
    if skip:
        lines.append("The next `train` skips it. The same rollback without --skip undoes that.")
    else:
        lines.append("The next `train` takes it again, unless you repeat this command with --skip.")
    if later[1:]:
        lines[1] = lines[1].replace(f"Task {tasks} is", f"Tasks {tasks} are")
        lines[2] = lines[2].replace(" it", " them", 1)
    if kept and not any(at.ended and at.task == kept - 1 for at in found.positions()):
        lines.append(
            "The state of that task's end is not kept (checkpoint.keep_tasks), so training will go "
            "on from the encoder alone."
        )
    return "\n".join([*lines, f"To go on: cssl-jax train --workdir={quoted}"])

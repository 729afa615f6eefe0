"""`cssl-jax export`."""

from collections.abc import Sequence

from cssl_jax.cli.examples import Examples
from cssl_jax.cli.inputs import Listing, open_run
from cssl_jax.cli.outputs import open_out
from cssl_jax.errors import UserError, printable
from cssl_jax.export import hub, onnx, state_dict
from cssl_jax.features.encoder import Encoder
from cssl_jax.features.labelling import Probe
from cssl_jax.runs.run import Run
from cssl_jax.system import paths, process

FORMATS = {"safetensors": state_dict, "onnx": onnx, "huggingface": hub}


def export(
    run: str,
    out: str,
    task: int | str | None,
    format: str | None = None,
    overwrite: bool = False,
    examples: Sequence[str] = (),
    unlabelled: Sequence[str] = (),
    skip_unreadable: bool = False,
) -> str:
    if not examples:
        process.leave_accelerator()
    opened = open_run(run) if examples else Run.open(paths.locate(run))
    suffix = paths.locate(out).suffix
    by_suffix = {each: name for name, module in FORMATS.items() for each in module.SUFFIXES}
    chosen, module = opened.select(task), FORMATS.get(format or by_suffix.get(suffix, ""))
    if not module:
        raise UserError(
            f"--out is {printable(out)}. Give a name that ends in {' or '.join(by_suffix)}, or "
            f"pass --format as one of {', '.join(FORMATS)}."
        )
    if (examples or unlabelled) and not (examples and module is onnx):
        raise UserError("A classifier needs both --examples=PATH and --out=FILE.onnx.")
    target, about = open_out(out, "export", overwrite, *module.SUFFIXES), list[str]()
    if examples:
        onnx.check(chosen.encoder)
        target.check(target.path)
        encoder, probe, about = _fit(opened, chosen.encoder, examples, unlabelled, skip_unreadable)
        files, text = onnx.files(opened, chosen._replace(encoder=encoder), target.path, probe)
    else:
        files, text = module.files(opened, chosen, target.path)
    target.write(files)
    remarks = [chosen.about]
    if chosen.can_attach:
        remarks.append("The task's adapters are left out: these weights are shared by all tasks.")
    comment = "" if module is onnx else "# "  # The other formats print a script.
    return "\n".join([*(comment + remark for remark in remarks), *about, text])


def _fit(
    run: Run, encoder: Encoder, examples: Sequence[str], unlabelled: Sequence[str], skips_all: bool
) -> tuple[Encoder, Probe, list[str]]:
    """As `classify` does it. In place of the images to label there are the run's own."""
    notes, own = [], run.plan.data.path
    try:
        listed = Listing.of(run, encoder, unlabelled or [*filter(None, [own])])
    except UserError:
        if unlabelled:
            raise
        listed = Listing(encoder, [])
    if not unlabelled:
        source = f"those in {own}" if listed.parts else "not there"
        notes.append(f"The run's images are {source}. To learn from others, pass --unlabelled.")
    known = Examples.read(examples, listed.encoder, skips_all, classes=2)
    learned = listed.read(known.encoder, skips_all) if listed.parts else None
    probe, about = known.fit(learned)
    notes += [*known.notes, *(learned.notes if learned else ())]
    return (learned or known).encoder, probe, [*map(printable, notes), *about, ""]

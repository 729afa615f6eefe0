"""The command's flags."""

import argparse
import itertools
from collections.abc import Sequence
from typing import Any

from cssl_jax import config
from cssl_jax.errors import UserError, nearest

_RUN = "the run's directory"


def parse(argv: Sequence[str], version: str) -> dict[str, Any]:
    """The `command`, and its arguments by name."""
    flags, overrides = _split_overrides(argv)
    if not flags or (flags[0].startswith("-") and flags[0] not in ("-h", "--help", "--version")):
        flags = ["train", *flags]
    known, unknown = _parser(version).parse_known_args(flags)
    arguments = vars(known)
    takes_keys = arguments.pop("takes_keys")
    if overrides and not takes_keys:
        raise UserError(f"{known.command} takes no --config keys: it uses the run's own.")
    if unknown:
        name = unknown[0].partition("=")[0]
        own = [f"--{key.replace('_', '-')}" for key in arguments]
        guess = nearest(name, [*own, f"--config.{name.lstrip('-')}"] if takes_keys else own)
        hint = f" Did you mean {guess}?" if name.startswith("-") else ""
        raise UserError(f"{unknown[0]} is not understood.{hint} See --help.")
    return arguments | {"overrides": overrides} if takes_keys else arguments


def _parser(version: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("cssl-jax", description="Continual self-supervised learning.")
    parser.add_argument("--version", action="version", version=f"cssl-jax {version}")
    commands = parser.add_subparsers(required=True, title="commands", dest="command")

    def command(name: str, about: str, example: str = "") -> argparse.ArgumentParser:
        keys = f"Any config key is set with --config.KEY=VALUE, such as --config.{example}."
        made = commands.add_parser(
            name, help=about, description=about, epilog=example and keys, allow_abbrev=False
        )
        made.set_defaults(takes_keys=bool(example))
        return made

    train = command("train", "start or resume a run (the default command)", "train.epochs=10")
    about = f"a config file, or one of {', '.join(config.shipped())} (default: the run's own)"
    train.add_argument("--config", metavar="FILE[:OBJECTIVE,STRATEGY]", help=about)
    train.add_argument("--workdir", help=f"{_RUN} (default: under runs/)")

    about = "train and compare several methods, values of keys and seeds"
    sweep = command("sweep", about, "train.epochs=10")
    sweep.add_argument("--config", required=True, metavar="FILE", help="as for train")
    sweep.add_argument("--workdir", required=True, help="for the runs, their logs and the report")
    repeated: dict[str, Any] = {"action": "append", "default": []}
    about = "a row to compare, which may be repeated. Either part may be FILE.py:Class"
    sweep.add_argument("--methods", metavar="OBJECTIVE,STRATEGY", help=about, **repeated)
    about = "values of a key, to compare on validation images. It may be repeated"
    sweep.add_argument("--vary", metavar="KEY=A,B", help=about, **repeated)
    sweep.add_argument("--seeds", default="0", metavar="0,1,2", help="(default: 0)")
    about = "runs at a time (default: one for each GPU, or else for each core, up to 8)"
    sweep.add_argument("--jobs", type=int, metavar="N", help=about)
    about = "the report, or empty for none (default: report.html in the workdir)"
    sweep.add_argument("--out", metavar="FILE.html", help=about)
    about = "only print each run's command, such as for a SLURM array"
    sweep.add_argument("--dry-run", action="store_true", help=about)

    status = command("status", "show each task's verdict, the current encoder, and what is waiting")
    status.add_argument("--json", action="store_true", help="for a program to read")
    status.add_argument("--all", action="store_true", dest="every", help="not only the last tasks")

    rollback = command("rollback", "make an earlier encoder current, and set the later tasks aside")
    about = "the encoder after task N, or before any"
    rollback.add_argument("--to", required=True, type=_task, metavar="N|start", help=about)
    rollback.add_argument("--skip", action="store_true", help="do not train the later tasks again")

    about = "score a run's stored encoders in another way, and add that to its results"
    evaluate = command("evaluate", about, "evaluation.label_fraction=0.1")
    about = "a fine-tuning run to measure plasticity against"
    evaluate.add_argument("--baseline", metavar="RUN", help=about)

    images = "folders, shards, CSV manifests, images, or files from embed"
    embed = command("embed", "write the features of images, or convert stored ones to this encoder")
    search = command("search", "find the stored images that are most like each of some others")
    suggest = command("suggest", "choose the images that are most worth labelling")
    classify = command("classify", "label images from a few labelled examples")
    export = command("export", "write an encoder for PyTorch, ONNX or timm, or a classifier")
    for each in status, rollback, evaluate, embed, search, suggest, classify, export:
        each.add_argument("run", help=_RUN)
    for each in embed, suggest, classify, export:
        about = "the encoder after task N, or before any (default: the current one)"
        each.add_argument("--task", type=_task, metavar="N|start", help=about)

    embed.add_argument("images", nargs="+", help=images)
    embed.add_argument("--out", required=True, metavar="FILE.npz")
    embed.add_argument("--adapters", action="store_true", help="attach the task's GLAD adapters")
    about = "reuse the rows that --out has of unchanged files"
    embed.add_argument("--update", action="store_true", help=about)
    about = "as --update, and also keep the rows of all other paths"
    embed.add_argument("--append", action="store_true", help=about)

    search.add_argument("index", help="the FILE.npz from embed. Its own encoder is used")
    search.add_argument("images", nargs="+", help=f"the queries: {images}")
    search.add_argument("--top", type=int, default=5, metavar="K", help="for each (default: 5)")
    search.add_argument("--out", metavar="FILE.csv|FILE.html", help="(default: the terminal)")

    for each in suggest, classify:
        each.add_argument("images", nargs="+", help=images)
    for each, use in (
        (suggest, "to go on from"),
        (classify, "to learn"),
        (export, "for a classifier"),
    ):
        about = f"labels {use}: a folder for each class, or a CSV. It may be repeated"
        each.add_argument(
            "--examples", required=each is classify, metavar="PATH", help=about, **repeated
        )
    for each, usual in (classify, "those to label"), (export, "the run's own"):
        about = f"images to learn from too. It may be repeated (default: {usual})"
        each.add_argument("--unlabelled", metavar="IMAGES", help=about, **repeated)
    suggest.add_argument("--count", type=int, default=40, metavar="N", help="(default: 40)")
    about = "a table to fill in, or a folder for copies to sort"
    suggest.add_argument("--out", required=True, metavar="FILE.csv|DIR", help=about)
    classify.add_argument("--out", metavar="FILE.csv", help="(default: the terminal)")

    export.add_argument("--out", required=True, metavar="FILE.safetensors|FILE.onnx|DIR")
    export.add_argument("--format", help="such as huggingface (default: by the file's name)")

    report = command("report", "write plots and tables of one run or several")
    report.add_argument("runs", nargs="+", metavar="run", help=_RUN)
    report.add_argument("--out", required=True, metavar="FILE.html")
    report.add_argument("--figures", choices=("png", "pdf"), default="png", help="their format")

    about = "show what would be read, how it would be split, and what is wrong"
    check = command("check-data", about, "data.labels=none")
    check.add_argument("path", help="a folder of images or shards, or a CSV manifest")
    check.add_argument("--config", default="folder", help="such as stream (default: folder)")
    check.add_argument("--out", metavar="FILE.html", help="also show the images on a page")

    for each in train, evaluate, embed:
        group = each.add_argument_group("several hosts, where no launcher names them")
        group.add_argument("--coordinator", metavar="HOST:PORT", help="host 0's address")
        group.add_argument("--num-hosts", type=int, metavar="N")
        group.add_argument("--host-id", type=int, metavar="I", help="this host's number, from 0")
    for each in embed, search, suggest, classify, export, report, check, sweep:
        about = "replace --out even if it was edited, or its images are gone"
        each.add_argument("--overwrite", action="store_true", help=about)
    for each in embed, search, suggest, classify, export:
        about = "go on even if more than a few of the images cannot be read"
        each.add_argument("--skip-unreadable", action="store_true", help=about)
    for each, section in itertools.product([train, sweep, check], ["objective", "strategy"]):
        about = f"your own. Its fields are the keys --config.{section}.NAME"
        each.add_argument(f"--{section}", metavar="FILE.py:Class", help=about)
    return parser


def _task(text: str) -> int | str:
    try:
        return int(text)
    except ValueError:
        return text  # The run knows what there is to choose from.


def _split_overrides(argv: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Takes out `--config.KEY=VALUE` and `--config.KEY VALUE`."""
    flags, overrides, rest = [], {}, list(argv)
    while rest:
        flag = rest.pop(0)
        if not flag.startswith("--config."):
            flags.append(flag)
            continue
        key, equals, value = flag.removeprefix("--config.").partition("=")
        if not equals and (not rest or rest[0].startswith("--")):
            raise UserError(f"{flag} needs a value: write {flag}=VALUE.")
        overrides[key] = value if equals else rest.pop(0)
    return flags, overrides

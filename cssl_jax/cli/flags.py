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
    about = "Continual self-supervised learning: improve an image encoder on images as they arrive."
    more = (
        "`cssl-jax COMMAND --help` describes a command. docs/quickstart.md is the place to start."
    )
    parser = argparse.ArgumentParser("cssl-jax", description=about, epilog=more)
    parser.add_argument("--version", action="version", version=f"cssl-jax {version}")
    commands = parser.add_subparsers(
        required=True, title="commands", dest="command", metavar="COMMAND"
    )

    def command(name: str, about: str, example: str = "") -> argparse.ArgumentParser:
        keys = f"--config.KEY=VALUE sets a key of docs/reference.md, such as --config.{example}."
        made = commands.add_parser(
            name, help=about, description=about, epilog=example and keys, allow_abbrev=False
        )
        made.set_defaults(takes_keys=bool(example))
        return made

    train = command("train", "start or resume a run (the default command)", "train.epochs=10")
    about = f"a config file, or one of {', '.join(config.shipped())} (default: the run's own)"
    train.add_argument("--config", metavar="CONFIG[:OBJECTIVE,STRATEGY]", help=about)
    train.add_argument("--workdir", help=f"{_RUN} (default: under runs/)")

    about = "train and compare several methods, values of keys and seeds"
    sweep = command("sweep", about, "train.epochs=10")
    sweep.add_argument("--config", required=True, help="a config's name or file, as for train")
    sweep.add_argument("--workdir", required=True, help="where the runs and their report go")
    repeated: dict[str, Any] = {"action": "append", "default": []}
    about = "methods to compare; repeat it for each pair. Either part may be FILE.py:Class"
    sweep.add_argument("--methods", metavar="OBJECTIVE,STRATEGY", help=about, **repeated)
    about = "values of a key, to compare on validation images. It may be repeated"
    sweep.add_argument("--vary", metavar="KEY=A,B", help=about, **repeated)
    sweep.add_argument(
        "--seeds", default="0", metavar="0,1,2", help="one run for each (default: 0)"
    )
    about = "runs at a time (default: one for each GPU, or else for each core, up to 8)"
    sweep.add_argument("--jobs", type=int, metavar="N", help=about)
    about = "the report, or empty for none (default: report.html in the workdir)"
    sweep.add_argument("--out", metavar="FILE.html", help=about)
    about = "only print each run's command, such as for a SLURM array"
    sweep.add_argument("--dry-run", action="store_true", help=about)

    status = command("status", "show each task's verdict, the current encoder, and what is waiting")
    status.add_argument("--json", action="store_true", help="print JSON, for a program to read")
    status.add_argument("--all", action="store_true", dest="every", help="show every task")

    rollback = command("rollback", "make an earlier encoder current, and set the later tasks aside")
    about = "the last task to keep, counted from 0, or `start` to undo all"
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
    export = command("export", "save an encoder or a classifier as ONNX, or for PyTorch")
    for each in status, rollback, evaluate, embed, search, suggest, classify, export:
        each.add_argument("run", help=_RUN)
    for each in embed, suggest, classify, export:
        about = "use the encoder after task N, or before any training (default: the current one)"
        each.add_argument("--task", type=_task, metavar="N|start", help=about)

    embed.add_argument("images", nargs="+", help=images)
    embed.add_argument("--out", required=True, metavar="FILE.npz", help="the file of features")
    embed.add_argument("--adapters", action="store_true", help="attach the task's GLAD adapters")
    about = "make --out match the images, and compute only those that are new or changed"
    embed.add_argument("--update", action="store_true", help=about)
    about = "add the images to --out, and keep its other rows"
    embed.add_argument("--append", action="store_true", help=about)

    search.add_argument("index", help="a FILE.npz from embed, whose encoder is used")
    search.add_argument("images", nargs="+", help=f"the queries: {images}")
    about = "matches for each query (default: 5)"
    search.add_argument("--top", type=int, default=5, metavar="K", help=about)
    results = "where the results go (default: the terminal)"
    search.add_argument("--out", metavar="FILE.csv|FILE.html", help=results)

    for each in suggest, classify:
        each.add_argument("images", nargs="+", help=images)
    for each, use in (
        (suggest, "that you have so far"),
        (classify, "to learn from"),
        (export, "to add a classifier from"),
    ):
        about = f"labelled images {use}: a folder of class folders, or a CSV. It may be repeated"
        each.add_argument(
            "--examples", required=each is classify, metavar="PATH", help=about, **repeated
        )
    for each, usual in (classify, "those to label"), (export, "the run's own"):
        about = f"unlabelled images to learn from. It may be repeated (default: {usual})"
        each.add_argument("--unlabelled", metavar="IMAGES", help=about, **repeated)
    about = "how many images to choose (default: 40)"
    suggest.add_argument("--count", type=int, default=40, metavar="N", help=about)
    about = "a table to fill in, or a folder for copies to sort"
    suggest.add_argument("--out", required=True, metavar="FILE.csv|DIR", help=about)
    classify.add_argument("--out", metavar="FILE.csv", help=results)

    export.add_argument("--out", required=True, help="FILE.onnx, FILE.safetensors or a folder")
    export.add_argument("--format", help="huggingface for a folder (default: by the file's name)")

    report = command("report", "write plots and tables of one run or several")
    report.add_argument("runs", nargs="+", metavar="run", help=_RUN)
    about = "the page. FILE.csv, FILE.tex, FILE-tables/ and FILE-figures/ are written beside it"
    report.add_argument("--out", required=True, metavar="FILE.html", help=about)
    report.add_argument("--figures", choices=("png", "pdf"), default="png", help="(default: png)")

    about = "show what would be read, how it would be split, and what is wrong"
    check = command("check-data", about, "data.labels=none")
    check.add_argument("path", help="a folder of images or shards, or a CSV manifest")
    check.add_argument(
        "--config", default="folder", help="the config to train with (default: folder)"
    )
    check.add_argument("--out", metavar="FILE.html", help="also show the images on a page")

    sample = command("sample-data", "write some handwritten digits, to try the other commands on")
    sample.add_argument("out", metavar="DIR", help="a new folder")

    for each in train, evaluate, embed:
        group = each.add_argument_group("several hosts, outside SLURM, MPI and Cloud TPU")
        group.add_argument("--coordinator", metavar="HOST:PORT", help="host 0's address")
        group.add_argument("--num-hosts", type=int, metavar="N", help="how many hosts there are")
        group.add_argument("--host-id", type=int, metavar="I", help="this host's number, from 0")
    for each in embed, search, suggest, classify, export, report, check, sweep:
        about = "replace --out even if that loses edits or rows"
        each.add_argument("--overwrite", action="store_true", help=about)
    for each in embed, search, suggest, classify, export:
        about = "continue even if more than a few of the images cannot be read"
        each.add_argument("--skip-unreadable", action="store_true", help=about)
    for each, section in itertools.product([train, sweep, check], ["objective", "strategy"]):
        about = f"your own {section}. Its fields become the keys --config.{section}.NAME"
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

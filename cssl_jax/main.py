"""The command: flags and subcommands, nothing else."""

import argparse
import logging
import sys
from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm

from cssl_jax import __version__, experiment
from cssl_jax.config import files, keys
from cssl_jax.config.run_names import run_name
from cssl_jax.errors import UserError, nearest

_OVERRIDES = "Any config key is set with --config.KEY=VALUE, such as --config.%s."


def main(argv: Sequence[str] | None = None) -> int:
    _show_log()
    try:
        flags, overrides = _split_overrides(sys.argv[1:] if argv is None else argv)
        arguments = _parse(flags)
        print(arguments.command(arguments, overrides))
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    except OSError as error:
        print(
            f"Error: {error}\nCheck the path, its permissions and the free space.", file=sys.stderr
        )
        return 2
    except KeyboardInterrupt:
        print("\nInterrupted. The same command goes on from the last checkpoint.", file=sys.stderr)
        return 130
    return 0


def _train(arguments: argparse.Namespace, overrides: dict[str, str]) -> str:
    config = files.load_config(arguments.config)
    as_written = keys.flatten(config.to_dict())
    keys.override(config, overrides)
    changed = [key for key, value in as_written.items() if config[key] != value]
    name = run_name(files.locate(arguments.config)[0].stem, config, changed)
    workdir = (arguments.workdir or Path("runs", name)).expanduser()
    return _closing(experiment.train(config, workdir), workdir)


def _evaluate(arguments: argparse.Namespace, overrides: dict[str, str]) -> str:
    return _closing(
        experiment.evaluate(arguments.run, overrides, arguments.baseline), arguments.run
    )


def _closing(tables: str, workdir: Path) -> str:
    text = f"\n{tables}\n\nAll numbers are in {workdir / 'results.json'}"
    # Class names come from file names, which need not be printable in this terminal.
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _parse(flags: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("cssl-jax", description="Continual self-supervised learning.")
    parser.add_argument("--version", action="version", version=f"cssl-jax {__version__}")
    commands = parser.add_subparsers(required=True, title="commands")

    about = "start or resume a run (the default command)"
    train = commands.add_parser(
        "train",
        help=about,
        description=about,
        epilog=_OVERRIDES % "train.epochs=10",
        allow_abbrev=False,
    )
    train.add_argument(
        "--config",
        required=True,
        metavar="FILE[:OBJECTIVE,STRATEGY]",
        help=f"a config file, or one of {', '.join(files.shipped())}",
    )
    train.add_argument("--workdir", type=Path, help="the run's directory (default: under runs/)")
    train.set_defaults(command=_train)

    about = "score a run's stored encoders in another way, and add that to its results"
    epilog = _OVERRIDES % "evaluation.label_fraction=0.1"
    evaluate = commands.add_parser(
        "evaluate", help=about, description=about, epilog=epilog, allow_abbrev=False
    )
    evaluate.add_argument("run", type=Path, help="the run's directory")
    evaluate.add_argument(
        "--baseline",
        type=Path,
        metavar="RUN",
        help="a fine-tuning run to measure plasticity against",
    )
    evaluate.set_defaults(command=_evaluate)

    if not flags or (flags[0].startswith("-") and flags[0] not in ("-h", "--help", "--version")):
        flags = ["train", *flags]
    arguments, unknown = parser.parse_known_args(flags)
    if unknown:
        name = unknown[0].partition("=")[0]
        guess = nearest(name, ["--workdir", "--baseline", f"--config.{name.lstrip('-')}"])
        raise UserError(f"{unknown[0]} is not understood. Did you mean {guess}? See --help.")
    return arguments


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


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), file=sys.stderr)


def _show_log() -> None:
    logger = logging.getLogger("cssl_jax")
    logger.handlers, logger.propagate = [_AboveTheBar()], False
    logger.setLevel(logging.INFO)
    logging.getLogger("absl").setLevel(logging.ERROR)  # Orbax and TFDS talk about their internals.


if __name__ == "__main__":
    sys.exit(main())

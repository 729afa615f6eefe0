"""The command: flags and subcommands, nothing else."""

import argparse
import signal
import sys
import threading
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from cssl_jax import __version__, console, experiment, hosts, paths
from cssl_jax.config import files, keys
from cssl_jax.config.plan import resolve
from cssl_jax.config.run_names import run_name
from cssl_jax.errors import UserError, explain, nearest
from cssl_jax.run_directory import RunDirectory

_OVERRIDES = "Any config key is set with --config.KEY=VALUE, such as --config.%s."
Overrides = dict[str, str]


class _Terminated(KeyboardInterrupt):
    """SIGTERM."""


def main(argv: Sequence[str] | None = None) -> int:
    console.show_log()
    in_main_thread = threading.current_thread() is threading.main_thread()
    usual = signal.signal(signal.SIGTERM, _terminate) if in_main_thread else None
    try:
        status = _run(sys.argv[1:] if argv is None else argv)
    finally:
        if usual is not None:
            signal.signal(signal.SIGTERM, usual)
    if status and hosts.are_several():
        hosts.leave(status)
    return status


def _terminate(number: int, frame: Any) -> None:
    raise _Terminated


def _run(argv: Sequence[str]) -> int:
    try:
        flags, overrides = _split_overrides(argv)
        arguments = _parse(flags)
        console.show(arguments.command(arguments, overrides))
    except (UserError, OSError) as error:
        print(f"Error: {explain(error)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt as stop:
        print("\nStopped. The same command goes on from the last checkpoint.", file=sys.stderr)
        return 128 + (signal.SIGTERM if isinstance(stop, _Terminated) else signal.SIGINT)
    except Exception as error:
        if not hosts.are_several():
            raise
        if isinstance(error, jax.errors.JaxRuntimeError) or "Gloo" in str(error):
            print(f"Error: {str(error).splitlines()[0][:300]}", file=sys.stderr)
            print("A host may be lost. Start all again to go on.", file=sys.stderr)
        else:
            traceback.print_exc()
        return 1
    return 0


def _train(arguments: argparse.Namespace, overrides: Overrides) -> str:
    hosts.join(arguments.coordinator, arguments.num_hosts, arguments.host_id)
    config = files.load_config(arguments.config)
    as_written = keys.flatten(config.to_dict())
    keys.override(config, overrides)
    changed = [key for key, value in as_written.items() if config[key] != value]
    name = run_name(files.locate(arguments.config)[0].stem, config, changed)
    return experiment.train(resolve(config), _open(arguments.workdir or Path("runs", name)))


def _evaluate(arguments: argparse.Namespace, overrides: Overrides) -> str:
    hosts.join(arguments.coordinator, arguments.num_hosts, arguments.host_id)
    baseline = _open(arguments.baseline) if arguments.baseline else None
    return experiment.evaluate(_open(arguments.run), overrides, baseline)


def _open(path: str | Path) -> RunDirectory:
    return RunDirectory(paths.locate(path))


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
    train.add_argument("--workdir", help="the run's directory (default: under runs/)")
    train.set_defaults(command=_train)

    about = "score a run's stored encoders in another way, and add that to its results"
    epilog = _OVERRIDES % "evaluation.label_fraction=0.1"
    evaluate = commands.add_parser(
        "evaluate", help=about, description=about, epilog=epilog, allow_abbrev=False
    )
    evaluate.add_argument("run", help="the run's directory")
    evaluate.add_argument(
        "--baseline",
        metavar="RUN",
        help="a fine-tuning run to measure plasticity against",
    )
    evaluate.set_defaults(command=_evaluate)
    for parser_ in train, evaluate:
        group = parser_.add_argument_group("several hosts, where no launcher names them")
        group.add_argument("--coordinator", metavar="HOST:PORT", help="host 0's address")
        group.add_argument("--num-hosts", type=int, metavar="N")
        group.add_argument("--host-id", type=int, metavar="I", help="this host's number, from 0")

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


if __name__ == "__main__":
    sys.exit(main())

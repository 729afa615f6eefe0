"""The command: its subcommands, and their exit statuses."""

import argparse
import signal
import sys
import threading
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from cssl_jax import (
    __version__,
    check_data,
    console,
    cpu,
    embedding,
    experiment,
    export,
    flags,
    hosts,
    paths,
)
from cssl_jax.config import files, keys
from cssl_jax.config.plan import resolve
from cssl_jax.config.run_names import run_name
from cssl_jax.data import cache
from cssl_jax.errors import UserError, explain
from cssl_jax.flags import Overrides
from cssl_jax.run_directory import RunDirectory


class _Terminated(KeyboardInterrupt):
    """SIGTERM."""


def main(argv: Sequence[str] | None = None) -> int:
    cpu.keep_freed_memory()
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
        arguments, overrides = flags.parse(argv, files.shipped(), __version__)
        console.show(_COMMANDS[arguments.command](arguments, overrides))
    except (UserError, OSError) as error:
        print(f"Error: {explain(error)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt as stop:
        print(
            "\nStopped. For a run, the same command goes on from its last checkpoint.",
            file=sys.stderr,
        )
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
    cache.keep_compiled_code((plan := resolve(config)).data)
    return experiment.train(plan, _open(arguments.workdir or Path("runs", name)))


def _evaluate(arguments: argparse.Namespace, overrides: Overrides) -> str:
    hosts.join(arguments.coordinator, arguments.num_hosts, arguments.host_id)
    baseline = _open(arguments.baseline) if arguments.baseline else None
    return experiment.evaluate(_open(arguments.run), overrides, baseline)


def _embed(arguments: argparse.Namespace, overrides: Overrides) -> str:
    run, images, out = map(paths.locate, (arguments.run, arguments.images, arguments.out))
    return embedding.embed(run, images, out, arguments.task, arguments.adapters)


def _export(arguments: argparse.Namespace, overrides: Overrides) -> str:
    return export.export(paths.locate(arguments.run), paths.locate(arguments.out), arguments.task)


def _report(arguments: argparse.Namespace, overrides: Overrides) -> str:
    from cssl_jax.report import command  # Matplotlib is slow to import.

    runs = [paths.locate(run) for run in arguments.runs]
    return command.write(runs, paths.locate(arguments.out), arguments.figures)


def _check_data(arguments: argparse.Namespace, overrides: Overrides) -> str:
    config = files.load_config(arguments.config)
    keys.override(config, overrides | {"data.path": arguments.path})
    text, would_start = check_data.check(resolve(config))
    if not would_start:
        console.show(text)
        raise UserError("These data cannot be trained on as they are, for the reason above.")
    return text


def _open(path: str | Path) -> RunDirectory:
    return RunDirectory(paths.locate(path))


_COMMANDS = {
    "train": _train,
    "evaluate": _evaluate,
    "embed": _embed,
    "export": _export,
    "report": _report,
    "check-data": _check_data,
}

if __name__ == "__main__":
    sys.exit(main())

"""The command: its subcommands, and their exit statuses."""

import importlib
import signal
import sys
import threading
import traceback
from collections.abc import Sequence
from typing import Any

from cssl_jax import __version__
from cssl_jax.cli import flags
from cssl_jax.errors import NothingYetError, UserError, explain, first_line, xla_status
from cssl_jax.system import console, hosts, process


class _Terminated(KeyboardInterrupt):
    """SIGTERM."""


def main(argv: Sequence[str] | None = None) -> int:
    process.keep_freed_memory()
    process.quieten_pillow()
    console.show_log()
    in_main_thread = threading.current_thread() is threading.main_thread()
    usual = signal.signal(signal.SIGTERM, _terminate) if in_main_thread else None
    try:
        code = _run(sys.argv[1:] if argv is None else argv)
    finally:
        if usual is not None:
            signal.signal(signal.SIGTERM, usual)
    if code and hosts.are_several():
        hosts.leave(code)
    return code


def _terminate(number: int, frame: Any) -> None:
    raise _Terminated


def _run(argv: Sequence[str]) -> int:
    try:
        arguments = flags.parse(argv, __version__)
        if "coordinator" in arguments:
            hosts.join(*map(arguments.pop, ("coordinator", "num_hosts", "host_id")))
        # A command is the function of its name in cli/NAME.py. It takes its flags by name, and
        # returns the text to print, with any exit status. Only then is JAX imported, if at all.
        name = arguments.pop("command").replace("-", "_")
        answer = getattr(importlib.import_module(f"cssl_jax.cli.{name}"), name)(**arguments)
        text, code = (answer, 0) if isinstance(answer, str) else answer
        console.show(text)
    except NothingYetError as waiting:
        console.show(str(waiting))
        return 0
    except (UserError, OSError) as error:
        console.show_error(explain(error))
        return 2
    except KeyboardInterrupt as stop:
        print("\nStopped. Run the same command to resume from what was saved.", file=sys.stderr)
        return 128 + (signal.SIGTERM if isinstance(stop, _Terminated) else signal.SIGINT)
    except Exception as error:
        if not hosts.are_several():
            raise
        if xla_status(error):
            console.show_error(first_line(error))
            print(
                "Another host may have failed. To resume, start the command again on all hosts.",
                file=sys.stderr,
            )
        else:
            traceback.print_exc()
        return 1
    return code


if __name__ == "__main__":
    sys.exit(main())

"""The ``gpunb`` command. Each subcommand imports what it needs when it runs."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence

from gpunb._cli import check, report, run
from gpunb._cli.errors import USAGE, CommandError

_COMMANDS = {"run": run, "report": report, "check": check}


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib import metadata

        print(f"gpunb {metadata.version('gpunb')}")
        parser.exit()


def main(words: Sequence[str] | None = None) -> int:
    # An abbreviation that works today would break when a flag is added.
    parser = argparse.ArgumentParser("gpunb", description="See where GPU memory goes.", allow_abbrev=False)
    parser.add_argument("--version", action=_Version, nargs=0, help="show gpunb's version and exit")
    commands = parser.add_subparsers(dest="command", title="commands", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        summary = module.SUMMARY
        module.add_arguments(commands.add_parser(name, help=summary, description=summary, allow_abbrev=False))
    arguments = parser.parse_args(words)
    if arguments.command != "run" and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a CI log may be ASCII, and a report is not
    try:
        return int(_COMMANDS[arguments.command].main(arguments))
    except CommandError as error:
        print(f"gpunb {arguments.command}: {error}", file=sys.stderr)
        return USAGE
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE

"""The grammar of ``%gpumem``: parsing, help and completion."""

import argparse
import difflib
import functools
import shlex
from collections.abc import Iterable
from typing import Any, NoReturn

from IPython.core.error import TryNext, UsageError

from gpunb._ipython import pool_command


class HelpShown(Exception):
    pass


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{self.prog.replace('%%', '%')}: {message}")

    def exit(self, status: int = 0, message: str | None = None) -> NoReturn:
        raise HelpShown

    def keywords(self) -> list[str]:
        """The flags and the fixed words that it takes."""
        return [
            word for action in self._actions for word in (*action.option_strings, *(action.choices or ()))
        ]


@functools.cache
def _parsers() -> dict[str, _Parser]:
    """By subcommand; ``""`` is the magic itself."""
    root = _Parser(
        prog="%gpumem",
        description="Where each device's memory goes. As a cell's first line, `%%gpumem` profiles that cell.",
    )
    commands = root.add_subparsers(dest="command", title="subcommands", metavar="SUBCOMMAND", prog="%gpumem")

    def add(name: str, summary: str) -> Any:
        return commands.add_parser(name, help=summary, description=summary)

    add("status", "each device and pool now (the default)")
    add("watch", "a live chart of each device").add_argument(
        "--static", action="store_true", help="a picture that updates itself, for front ends without widgets"
    )
    add("cells", "the rise and net of each cell run since loading")
    add("auto", "put a one-line footer under cells that move much memory").add_argument(
        "switch", choices=["on", "off"], type=str.lower, nargs="?", help="leave it out to see the setting"
    )
    add("children", "record the Python processes that this kernel starts, exactly").add_argument(
        "switch", choices=["on", "off"], type=str.lower, nargs="?", help="leave it out to see the setting"
    )
    add("who", "which variables, and which hidden references, hold the memory")
    add("why", "explain the last out-of-memory error in full")
    add("leaks", "lines whose surviving memory keeps growing")
    add("diff", "what changed between two cells, profiles or recordings").add_argument(
        "runs",
        nargs="*",
        metavar="RUN",
        help="two cell numbers, variables or files; by default the last runs",
    )
    forecast = add("forecast", "the peak at any size, and the largest size that fits")
    forecast.add_argument("step", metavar="STEP", help="a function of the size; it really runs")
    forecast.add_argument(
        "--sizes", nargs="+", default=["2 3 4"], metavar="N", help="at least three to run at"
    )
    forecast.add_argument("--device", help="by default the card that rises most")
    add("map", "each pool's segments, and the blocks that pin them")
    gc = add("gc", "collect garbage, and release every pool's cache")
    gc.add_argument(
        "--hidden", action="store_true", help="also drop results and the traceback that hold arrays"
    )
    gc.add_argument("--dry-run", action="store_true", help="only say what would be dropped and freed")
    gc.add_argument(
        "--idle", nargs="+", metavar="TIME", help="from now on, do so after being idle: 10m, or off"
    )
    limit = add("limit", "set the libraries' own limits together")
    limit.add_argument("limit", nargs="+", metavar="SIZE", help="4GiB, 80%% or none")
    limit.add_argument("--device", help="cuda:N for one card alone, or host for RAM")
    add("park", "move everything on the GPU to RAM, until the next cell")
    add("resume", "move it back now").add_argument("--wait", action="store_true", help="wait for room")
    add("plot", "the timeline as a matplotlib figure").add_argument(
        "-o", "--output", metavar="FILE", help="also save it, as .png, .svg or .pdf"
    )
    pool_command.add_arguments(add("pool", pool_command.SUMMARY))
    add("doctor", "what was found, what was not, and what to do about it")
    save = add("save", "write the recording to a file")
    save.add_argument("--follow", action="store_true", help="keep it up to date, so that it survives a crash")
    opening = add("open", "show saved recordings as one job, or a PyTorch memory snapshot")
    opening.add_argument("--static", action="store_true", help="a picture in place of the widget")
    export = add("export", "write the recording as .html, .csv, or .json for Perfetto")
    export.usage = "%%gpumem export [RECORDING ...] FILE"
    for parser in (save, opening, export):
        # Several words, so that a name with spaces needs no quotes.
        parser.add_argument("file", nargs="+", metavar="FILE")
    for name in ("status", "watch", "plot", "gc", "save"):
        commands.choices[name].add_argument(
            "--dask", metavar="NAME", default=argparse.SUPPRESS, help="on the workers of this Dask client"
        )
    add("help", "this list")
    return {"": root, **commands.choices}


def parse(line: str) -> argparse.Namespace:
    """Raises ``UsageError`` with one line, or ``HelpShown``."""
    try:
        words = shlex.split(_without_comment(line))
    except ValueError as error:
        raise UsageError(f"%gpumem: {str(error).lower()}") from None
    parsers = _parsers()
    if not words or words[0].lower().startswith("--dask"):
        words.insert(0, "status")
    command = words[0].lower()
    if command in ("help", "-h", "--help"):
        parsers.get(words[-1].lower() if len(words) > 1 else "", parsers[""]).parse_args(["--help"])
    if command not in parsers or not command:
        raise _unknown("%gpumem", "subcommand", words[0], filter(None, parsers))
    parser, arguments = parsers[command], [_lower_flag(word) for word in words[1:]]
    parsed, unknown = parser.parse_known_args(arguments, argparse.Namespace(command=command))
    if unknown:
        kind = "flag" if unknown[0].startswith("-") else "argument"
        raise _unknown(f"%gpumem {command}", kind, unknown[0], parser.keywords())
    return parsed


def parse_cell_line(line: str) -> None:
    """``%%gpumem`` takes nothing but ``--help``."""
    words = line.partition("#")[0].split()
    if words and words[0].lower() in ("-h", "--help"):
        print("usage: %%gpumem\n\nRuns the cell, and shows each device's peak, rise and net, by line.")
        raise HelpShown
    if words:
        raise UsageError(
            f"%%gpumem takes no arguments. Did you mean `%gpumem {' '.join(words)}`, with one %?"
        )


def _without_comment(line: str) -> str:
    """A ``#`` starts a comment only at the start of a word outside quotes, so file names may hold one."""
    lexer = shlex.shlex(line, posix=False)
    lexer.whitespace_split, lexer.commenters = True, ""
    words: list[str] = []
    for word in lexer:
        if word.startswith("#"):
            return " ".join(words)
        words.append(word)
    return line


def _lower_flag(word: str) -> str:
    flag, equals, value = word.partition("=")
    return flag.lower() + equals + value if word.startswith("--") else word


def _unknown(magic: str, kind: str, word: str, known: Iterable[str]) -> UsageError:
    nearest = difflib.get_close_matches(word.lower(), list(known), n=1, cutoff=0.5)
    hint = f"Did you mean `{nearest[0]}`?" if nearest else f"See `{magic} --help`."
    return UsageError(f"{magic}: unknown {kind} {word!r}. {hint}")


def complete(text: str) -> list[str]:
    *before, word = text.lstrip().split(" ")
    before = [each for each in before[1:] if each]
    parser = _parsers().get(before[0].lower() if before else "")
    matches = [each for each in parser.keywords() if each.startswith(word)] if parser else []
    wants_file = before[:1] in (["save"], ["open"], ["export"]) and not word.startswith("-")
    if not matches or wants_file or before[-1:] in (["-o"], ["--output"], ["--dask"]):
        raise TryNext
    return matches

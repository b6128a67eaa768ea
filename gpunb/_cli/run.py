"""``gpunb run``: runs a program in this process, as ``python`` would, while recording it."""

import argparse
import atexit
import builtins
import dataclasses
import importlib.machinery
import os
import pkgutil
import runpy
import shlex
import sys
import types
from collections.abc import Callable
from typing import TYPE_CHECKING

from gpunb import _faults
from gpunb._cli.errors import CommandError, as_command_error

if TYPE_CHECKING:
    from gpunb._explain.out_of_memory import Incident
    from gpunb._record.recorder import Recorder

SUMMARY = "record a Python program, and explain its out-of-memory error"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "gpunb run [-h] [-o FILE] [-q] (script.py | -m module) [args ...]"
    parser.add_argument("-o", "--output", metavar="FILE", help="save the recording, as the program runs")
    parser.add_argument("-q", "--quiet", action="store_true", help="print no summary at the end")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module, and its arguments")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="a script, and its arguments")


def main(arguments: argparse.Namespace) -> int:
    from gpunb._record import capture, follow

    is_module = arguments.module is not None
    # argparse ends `-m`'s words at a `--`, and keeps one that comes before a script.
    words = arguments.module + arguments.script if is_module else arguments.script
    words = words[1:] if words[:1] == ["--"] else words
    if not words:
        raise CommandError("name a script, or a module with -m")
    title = shlex.join(["-m"] * is_module + words)
    program = _module(words[0]) if is_module else _script(words[0])
    recording = capture.start()
    if arguments.output is not None:
        with as_command_error(ValueError):
            follow.save(recording, arguments.output, follow=True, title=title)
    # After the program's threads and its own exit handlers.
    atexit.register(_finish, recording, os.getpid(), title, arguments)
    sys.argv[:] = words
    sys.modules["__main__"] = types.ModuleType("__main__")
    vars(sys.modules["__main__"])["__builtins__"] = builtins
    status, incident = _execute(program, recording)
    if incident is not None:
        _explain(recording, incident)
    raise SystemExit(status)


def _put_first_on_path(folder: str) -> None:
    if not sys.flags.safe_path:
        sys.path[0] = folder


def _module(name: str) -> Callable[[], object]:
    _put_first_on_path(os.getcwd())
    # What `python -m` itself calls. The public `run_module` takes the module away when it fails.
    return lambda: runpy._run_module_as_main(name)  # type: ignore[attr-defined]


def _script(name: str) -> Callable[[], object]:
    path = os.path.abspath(os.path.expanduser(name))
    if name == "python" and not os.path.exists(path):
        raise CommandError("leave out `python`, as in `gpunb run script.py`")
    if os.path.exists(path) and pkgutil.get_importer(path) is not None:  # a folder or a zip file
        sys.path[: not sys.flags.safe_path] = [path]
        return lambda: runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
    with as_command_error(), open(path, "rb") as file:
        source = file.read()
    _put_first_on_path(os.path.dirname(os.path.realpath(path)))

    def run() -> None:
        namespace = vars(sys.modules["__main__"])
        loader = importlib.machinery.SourceFileLoader("__main__", path)
        namespace.update(__file__=path, __cached__=None, __loader__=loader)
        exec(compile(source, path, "exec", dont_inherit=True), namespace)

    return run


def _execute(
    program: Callable[[], object], recording: "Recorder"
) -> "tuple[str | int | None, Incident | None]":
    """The exit status, and what the error says if memory ran out. The error is left in ``sys.last_value``."""
    status: str | int | None
    try:
        program()
    except SystemExit as exit_:
        error: BaseException = exit_
        if not (status := exit_.code):
            return status, None
    except BaseException as uncaught:
        error, status = uncaught, 1
        trace = uncaught.__traceback__
        while trace and trace.tb_frame.f_globals is globals():
            trace = trace.tb_next
        sys.excepthook(type(uncaught), uncaught.with_traceback(trace), trace)
        if isinstance(uncaught, KeyboardInterrupt):
            # Python ends by the signal itself only if this reaches it, and it has been shown already.
            sys.excepthook = lambda *_: None
            raise
    else:
        return 0, None
    sys.last_type, sys.last_value, sys.last_traceback = type(error), error, error.__traceback__
    with _faults.contained("the explaining of out-of-memory errors"):
        from gpunb._explain.out_of_memory import read_incident

        return status, read_incident(recording, error)
    return status, None


def _explain(recording: "Recorder", incident: "Incident") -> None:
    with _faults.contained("the explaining of out-of-memory errors"):
        from gpunb._explain.out_of_memory import explain

        # A script has no `%gpumem gc --hidden` to be told of.
        print(f"\n{dataclasses.replace(explain(recording, incident), hidden=0)}", file=sys.stderr)


def _finish(recording: "Recorder", pid: int, title: str, arguments: argparse.Namespace) -> None:
    from gpunb._record import capture, recorder

    if os.getpid() != pid:
        return
    with _faults.contained("the summary"):
        recording.reconcile()
        recorder.stop()
        if not arguments.quiet:
            from gpunb._views import text
            from gpunb._views.recording.summary import describe_usage

            summary = text.render(list(describe_usage(capture.capture(recording))))
            saved = f"\nSaved to {arguments.output}" * (arguments.output is not None)
            print(f"\ngpunb: {title}\n{summary}{saved}", file=sys.stderr)

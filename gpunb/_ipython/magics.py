"""``%gpumem``: runs each subcommand, and displays its result."""

import argparse
import contextlib
import operator
import os
import re
import types
from collections.abc import Iterator
from typing import Any

from IPython.core.error import UsageError
from IPython.display import display

from gpunb import _api
from gpunb._actions.parking.errors import ParkingError
from gpunb._api.current import session
from gpunb._ipython import commands, pool_command
from gpunb._ipython.cell_hooks import FOOTER_BYTES, CellHooks
from gpunb._reports.devices import parse_device
from gpunb._reports.recording import Recording
from gpunb._support.muting import unrecorded

#: A kernel whose peak is lower has only imported libraries.
_EMPTY_BYTES = 1 << 20


@contextlib.contextmanager
def _as_usage_error(command: str, *kinds: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kinds as error:
        raise UsageError(f"%gpumem {command}: {error}") from None


def _are_recordings(words: list[str]) -> bool:
    """Whether each word names recordings of its own, and is no part of one name with spaces."""
    from gpunb._files.jobs import find

    return all(word.endswith(".gpunb") or os.path.isfile(os.path.expanduser(find(word)[0])) for word in words)


class MemoryMagics:
    """Results are displayed, not returned: they show in mid-cell too, and leave ``_`` and ``Out`` alone."""

    def __init__(self, shell: Any, hooks: CellHooks) -> None:
        self._shell = shell
        self._hooks = hooks
        #: The views that each cell opened when it last ran, by what they are of.
        self._watches: dict[tuple[str, str], Any] = {}
        self._opened: Recording | None = None

    def gpumem(self, line: str, cell: str | None = None) -> None:
        """Where the memory of each device goes. ``%gpumem --help`` lists the subcommands.

        As a cell's first line, ``%%gpumem`` shows that cell's peak, line by line.
        """
        with contextlib.suppress(commands.HelpShown):
            if cell is None:
                arguments = commands.parse(line)
                # A forecast runs the user's own code.
                with contextlib.nullcontext() if arguments.command == "forecast" else unrecorded():
                    getattr(self, f"_{arguments.command}")(arguments)
            else:
                commands.parse_cell_line(line)
                self._profile_directly(cell)

    def _profile_directly(self, cell: str) -> None:
        """Serves ``run_cell_magic("gpumem", ...)``. A typed ``%%gpumem`` is left to ``CellHooks``."""
        source = self._shell.transform_cell(cell)
        code = compile(source, self._shell.compile.cache(source, self._shell.execution_count), "exec")
        try:
            with _api.profile() as profile:
                exec(code, self._shell.user_global_ns, self._shell.user_ns)
        finally:
            display(profile)

    def _client(self, arguments: argparse.Namespace) -> Any:
        """What ``--dask`` names, if it was given."""
        if (name := getattr(arguments, "dask", None)) is None:
            return None
        from gpunb._processes.dask.clients import require_client

        client = self._variable(name, "--dask takes a variable's name")
        with _as_usage_error("--dask", TypeError):
            require_client(client)
        return client

    def _status(self, arguments: argparse.Namespace) -> None:
        with _as_usage_error("status", ValueError):
            display(_api.status(client=self._client(arguments)))

    def _cells(self, _: argparse.Namespace) -> None:
        display(_api.cells())

    def _who(self, _: argparse.Namespace) -> None:
        display(_api.holders())

    def _why(self, _: argparse.Namespace) -> None:
        if report := _api.last_oom():
            display(report)
        else:
            print("Memory has not run out.")

    def _leaks(self, _: argparse.Namespace) -> None:
        display(_api.leaks())

    def _diff(self, arguments: argparse.Namespace) -> None:
        if len(arguments.runs) not in (0, 2):
            raise UsageError("%gpumem diff: give two cell numbers, variables or files, as in `diff 3 5`")
        with _as_usage_error("diff", OSError, TypeError, ValueError):
            display(_api.diff(*map(self._run_named, arguments.runs)))

    def _forecast(self, arguments: argparse.Namespace) -> None:
        from gpunb._actions.forecast import checked_sizes

        step = self._variable(arguments.step, "forecast takes a function's name")
        with _as_usage_error("forecast", TypeError, ValueError):
            words = re.findall(r"[^\s,()\[\]]+", " ".join(arguments.sizes))
            sizes = checked_sizes(step, [int(word) if word.isdecimal() else word for word in words])
            device = arguments.device and parse_device(arguments.device)
        display(_api.forecast(step, sizes, device=device))

    def _variable(self, name: str, purpose: str) -> Any:
        try:
            return operator.attrgetter(name)(types.SimpleNamespace(**self._shell.user_ns))
        except AttributeError:
            raise UsageError(f"%gpumem: {purpose}, and there is no `{name}`") from None

    def _run_named(self, word: str) -> Any:
        if cell := re.fullmatch(r"(?:in)?\[?(\d+)\]?,?", word, re.IGNORECASE):
            return int(cell[1])
        return self._shell.user_ns.get(word.rstrip(","), word)

    def _map(self, _: argparse.Namespace) -> None:
        display(_api.memory_map())

    def _gc(self, arguments: argparse.Namespace) -> None:
        if not arguments.idle:
            client = self._client(arguments)
            with _as_usage_error("gc", ValueError):
                display(_api.collect(arguments.hidden, dry_run=arguments.dry_run, client=client))
        elif arguments.hidden or arguments.dry_run or "dask" in arguments:
            raise UsageError("%gpumem gc: --idle only releases caches, and takes no other flag")
        else:
            print(self._hooks.settings.set_idle(" ".join(arguments.idle)))

    def _limit(self, arguments: argparse.Namespace) -> None:
        with _as_usage_error("limit", ValueError):
            display(_api.set_limit(" ".join(arguments.limit), arguments.device))

    def _pool(self, arguments: argparse.Namespace) -> None:
        pool_command.run(arguments)

    def _park(self, _: argparse.Namespace) -> None:
        from gpunb._api.parking import park

        with _as_usage_error("park", ParkingError):
            display(park())

    def _resume(self, arguments: argparse.Namespace) -> None:
        from gpunb._api.parking import resume

        with _as_usage_error("resume", ParkingError):
            display(resume(wait=arguments.wait))

    def _doctor(self, _: argparse.Namespace) -> None:
        display(_api.doctor())

    def _auto(self, arguments: argparse.Namespace) -> None:
        if arguments.switch:
            self._hooks.settings.auto = arguments.switch == "on"
        on = f"on, for cells that move at least {FOOTER_BYTES >> 20} MiB"
        print(f"Footers are {on if self._hooks.settings.auto else 'off'}.")

    def _children(self, arguments: argparse.Namespace) -> None:
        if arguments.switch:
            with _as_usage_error("children", OSError):
                _api.start(children=arguments.switch == "on")
        if session.live and session.live.children.inbox:
            print("Python children that start from now on are recorded exactly, with their lines.")
        else:
            print("Children are only read from outside, while a cell runs.")

    def _watch(self, arguments: argparse.Namespace) -> None:
        with _as_usage_error("watch", ValueError):
            view = _api.watch(static=arguments.static, client=self._client(arguments))
        self._show_view(view, getattr(arguments, "dask", ""))

    def _show_view(self, view: Any, subject: str) -> None:
        if self._hooks.cell_id is not None and hasattr(view, "close"):
            # Running a cell again clears its output, but the kernel is not told.
            if (key := (self._hooks.cell_id, subject)) in self._watches:
                self._watches[key].close()
            self._watches[key] = view
        display(view)

    def _save(self, arguments: argparse.Namespace) -> None:
        file, client = " ".join(arguments.file), self._client(arguments)
        with _as_usage_error("save", OSError, ValueError, RuntimeError):
            saved = _api.save(file, follow=arguments.follow, client=client)
        print(f"Saved to {file}" + ", which is kept up to date from now on" * arguments.follow)
        for note in saved.notes:
            print(note)

    def _open(self, arguments: argparse.Namespace) -> None:
        name = " ".join(arguments.file)
        with _as_usage_error("open", OSError, ValueError):
            is_one = os.path.exists(os.path.expanduser(name)) or not _are_recordings(arguments.file)
            recording = self._opened = _api.load(*[name] if is_one else arguments.file)
        if arguments.static and hasattr(self._shell, "kernel"):
            display(recording.plot())
        else:
            self._show_view(recording.watch(), name)
        display(recording)

    def _export(self, arguments: argparse.Namespace) -> None:
        from gpunb._record.capture import capture

        *sources, file = arguments.file
        with _as_usage_error("export", OSError, ValueError):
            if sources and _are_recordings(sources):
                recording, about = _api.load(*sources), f", from {' '.join(sources)}"
            else:
                file, recording, about = " ".join(arguments.file), capture(session.require_latest()), ""
                if self._opened and recording.peak() < _EMPTY_BYTES and not recording.processes:
                    recording, about = self._opened, f", from {self._opened.timeline.title}"
                elif self._opened:
                    about = f", of this kernel. For a saved recording, `%gpumem export RECORDING {file}`"
            if session.saver.follower_of(file) and not recording.timeline.is_saved:
                about = ", which is still kept up to date"
            else:
                recording.export(file)
        print(f"Wrote {file}{about}")

    def _plot(self, arguments: argparse.Namespace) -> None:
        client = self._client(arguments)
        try:
            figure = _api.plot(arguments.output, client=client)
        except (OSError, ValueError) as error:
            failed = "" if arguments.output is None else f"cannot write {arguments.output!r}: "
            raise UsageError(f"%gpumem plot: {failed}{error}") from None
        if hasattr(self._shell, "kernel"):
            display(figure)
        elif arguments.output is None:
            display(_api.watch(client=client))
        if arguments.output is not None:
            print(f"Saved to {arguments.output}")

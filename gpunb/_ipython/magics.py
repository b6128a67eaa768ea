"""``%gpumem``: each subcommand is a thin call to a public function."""

import argparse
import contextlib
from typing import Any

from IPython.core.error import UsageError
from IPython.display import display

from gpunb import _api
from gpunb._ipython import commands, pool_command
from gpunb._ipython.cell_hooks import FOOTER_BYTES, CellHooks


class MemoryMagics:
    """Results are displayed, not returned: they show in mid-cell too, and leave ``_`` and ``Out`` alone."""

    def __init__(self, shell: Any, hooks: CellHooks) -> None:
        self._shell = shell
        self._hooks = hooks
        #: The view that each cell opened when it last ran.
        self._watches: dict[str, Any] = {}

    def gpumem(self, line: str, cell: str | None = None) -> None:
        """Where the memory of each device goes. ``%gpumem --help`` lists the subcommands.

        As a cell's first line, ``%%gpumem`` shows that cell's peak, line by line.
        """
        with contextlib.suppress(commands.HelpShown):
            if cell is None:
                arguments = commands.parse(line)
                getattr(self, f"_{arguments.command}")(arguments)
            else:
                commands.parse_cell_line(line)
                self._profile_inside_another_magic(cell)

    def _profile_inside_another_magic(self, cell: str) -> None:
        """A cell that starts with ``%%gpumem`` never gets here: see ``CellHooks``."""
        source = self._shell.transform_cell(cell)
        code = compile(source, self._shell.compile.cache(source, self._shell.execution_count), "exec")
        try:
            with _api.profile() as profile:
                exec(code, self._shell.user_global_ns, self._shell.user_ns)
        finally:
            display(profile)

    def _status(self, _: argparse.Namespace) -> None:
        display(_api.status())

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

    def _map(self, _: argparse.Namespace) -> None:
        display(_api.memory_map())

    def _gc(self, arguments: argparse.Namespace) -> None:
        if not arguments.idle:
            display(_api.collect(arguments.hidden, dry_run=arguments.dry_run))
        elif arguments.hidden or arguments.dry_run:
            raise UsageError("%gpumem gc: --idle only releases caches, and takes no other flag")
        else:
            print(self._hooks.settings.set_idle(" ".join(arguments.idle)))

    def _limit(self, arguments: argparse.Namespace) -> None:
        try:
            display(_api.set_limit(" ".join(arguments.limit)))
        except ValueError as error:
            raise UsageError(f"%gpumem limit: {error}") from None

    def _pool(self, arguments: argparse.Namespace) -> None:
        pool_command.run(arguments)

    def _doctor(self, _: argparse.Namespace) -> None:
        display(_api.doctor())

    def _auto(self, arguments: argparse.Namespace) -> None:
        if arguments.switch:
            self._hooks.settings.auto = arguments.switch == "on"
        on = f"on, for cells that move at least {FOOTER_BYTES >> 20} MiB"
        print(f"Footers are {on if self._hooks.settings.auto else 'off'}.")

    def _watch(self, arguments: argparse.Namespace) -> None:
        view = _api.watch(static=arguments.static)
        cell_id = self._hooks.cell_id
        if cell_id is not None and hasattr(view, "close"):
            # Running a cell again clears its output, but the kernel is not told.
            if cell_id in self._watches:
                self._watches[cell_id].close()
            self._watches[cell_id] = view
        display(view)

    def _plot(self, arguments: argparse.Namespace) -> None:
        try:
            figure = _api.plot(arguments.output)
        except (OSError, ValueError) as error:
            raise UsageError(f"%gpumem plot: cannot write {arguments.output!r}: {error}") from None
        if hasattr(self._shell, "kernel"):
            display(figure)
        elif arguments.output is None:
            display(_api.watch())
        if arguments.output is not None:
            print(f"Saved to {arguments.output}")

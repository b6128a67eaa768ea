"""Opens a scope around each cell, and shows what follows it: an explanation, a profile or a footer.

``%%gpumem`` is not run as a magic. Its line is turned into a comment and the hooks do the rest, so the
cell's result, variables, traceback, failure and ``await`` are IPython's own.
"""

import contextlib
import re
import threading
import time
from dataclasses import dataclass, field, replace
from typing import Any

from IPython.core.inputtransformer2 import leading_empty_lines, leading_indent
from IPython.display import display

from gpunb import _api
from gpunb._api.current import session
from gpunb._ipython.settings import Gpunb
from gpunb._record import places
from gpunb._record.cells import Cell
from gpunb._record.recorder import Recorder
from gpunb._reports.profile import Footer, Profile
from gpunb._support import faults
from gpunb._support.interrupts import uninterrupted

#: A cell gets a footer if its rise, its net or its change outside pools is at least this on some device.
FOOTER_BYTES = 64 << 20

_PART = "the recording of cells"
_EXPLAINER = "the explaining of out-of-memory errors"
_PROFILE_LINE = re.compile(r"\s*%%gpumem[ \t]*(#.*)?\r?$", re.MULTILINE)


@dataclass
class _CellRun:
    info: Any
    #: Closes what was opened for ``%%gpumem``.
    cleanup: contextlib.ExitStack
    #: Both None for code that another cell runs, as ``%%capture`` does.
    recorder: Recorder | None = None
    cell: Cell | None = None
    profile: Profile | None = None
    #: Whether ``profile`` was opened for a ``%%gpumem`` under another cell magic.
    is_profile_for_inner_code: bool = False
    started: float = field(default_factory=time.monotonic)

    @uninterrupted()
    def open_profile(self) -> None:
        self.profile = self.cleanup.enter_context(_api.profile())


class _ThreadRuns(threading.local):
    """Subshells run cells on threads of their own."""

    def __init__(self) -> None:
        self.stack: list[_CellRun] = []


def _one_edge(recorder: Recorder | None) -> contextlib.AbstractContextManager[None]:
    return recorder.outside.one_edge() if recorder else contextlib.nullcontext()


class CellHooks:
    def __init__(self, shell: Any) -> None:
        self.settings = Gpunb(shell)
        self._shell = shell
        self._runs = _ThreadRuns()
        self._children_heard = 0.0

    @property
    def cell_id(self) -> str | None:
        """The front end's name for the running cell."""
        return getattr(self._runs.stack[0].info, "cell_id", None) if self._runs.stack else None

    def install(self) -> None:
        self._shell.configurables.append(self.settings)
        self._shell.events.register("pre_run_cell", self._before)
        self._shell.events.register("post_run_cell", self._after)
        self._shell.input_transformers_cleanup.append(self._comment_out_profile_line)
        for file, execution_count in self._earlier_cell_files().items():
            places.name_cell_file(file, execution_count)

    def _earlier_cell_files(self) -> dict[str, int]:
        if hasattr(self._shell.compile, "_filename_map"):
            return dict(self._shell.compile._filename_map)
        # IPython 7 keeps no such map, and its history has lost any last newline.
        history = list(enumerate(self._shell.history_manager.input_hist_raw))[-1000:]
        name = self._shell.compile.get_code_name
        return {name(raw + end, raw + end, count): count for count, raw in history for end in ("", "\n")}

    def remove(self) -> None:
        self._shell.configurables.remove(self.settings)
        self.settings.close()
        self._shell.events.unregister("pre_run_cell", self._before)
        self._shell.events.unregister("post_run_cell", self._after)
        self._shell.input_transformers_cleanup.remove(self._comment_out_profile_line)
        self._finish_from(0)

    def _comment_out_profile_line(self, lines: list[str]) -> list[str]:
        # With no body it is left to the magic: that is an error, and a terminal's cue to ask for more lines.
        if len(lines) < 2 or not _PROFILE_LINE.match(lines[0]):
            return lines
        if self._runs.stack and (run := self._runs.stack[-1]).profile is None:
            # Another magic is about to run this. `%%time` fires no hook, so the running cell is profiled.
            run.open_profile()
            run.is_profile_for_inner_code = True
        body = leading_indent(lines[1:])
        if next((line for line in body if line.strip()), "").startswith("%%"):
            return self._comment_out_profile_line(leading_empty_lines(body))  # a cell magic has to come first
        return [f"# {lines[0]}", *body]

    @uninterrupted()
    def _before(self, info: Any) -> None:
        if _PART in faults.switched_off:
            return
        with faults.contained(_PART):
            if info.store_history:
                self._finish_from(0)  # in case an end was never announced
            with _one_edge(session.live):
                if self._runs.stack:
                    self._begin_inner(info)
                else:
                    self._begin(info)
                if _PROFILE_LINE.match(info.raw_cell):
                    self._runs.stack[-1].open_profile()

    def _begin_inner(self, info: Any) -> None:
        outer = self._runs.stack[-1]
        if outer.is_profile_for_inner_code and _PROFILE_LINE.match(info.raw_cell):
            # The inner cell has hooks after all, as under `%%capture`, so the report is its own.
            outer.cleanup.close()
            outer.profile, outer.is_profile_for_inner_code = None, False
        self._runs.stack.append(_CellRun(info, contextlib.ExitStack()))

    def _begin(self, info: Any) -> None:
        run = _CellRun(info, contextlib.ExitStack(), session.live)
        self._runs.stack.append(run)
        # IPython versions differ in whether `execution_count` has been advanced by now.
        count = len(self._shell.history_manager.input_hist_raw)
        file = self._shell.compile.get_code_name(info.raw_cell, info.raw_cell, count)
        if run.recorder is None:
            places.name_cell_file(file, count)
        else:
            run.cell = run.recorder.begin_cell(count, info.raw_cell, file)

    def _after(self, result: Any) -> None:
        has_failed = getattr(result, "error_in_exec", None) is not None
        if has_failed and len(self._runs.stack) <= 1 and _EXPLAINER not in faults.switched_off:
            with faults.contained(_EXPLAINER):
                self._explain(result)
        if len(self._runs.stack) <= 1 and (recorder := session.live) and recorder.children.inbox:
            with faults.contained(_EXPLAINER):
                self._pass_on_childrens_reports(recorder, has_failed)
        with faults.contained(_PART):
            stack = self._runs.stack
            info = getattr(result, "info", None)
            matching = [depth for depth, run in enumerate(stack) if run.info is info]
            if matching:
                self._finish_from(matching[0])
            elif stack and (info is None or info.raw_cell == stack[-1].info.raw_cell):
                self._finish_from(len(stack) - 1)  # an interrupt can replace the result

    def _explain(self, result: Any) -> None:
        from gpunb._explain.incidents import read_incident
        from gpunb._explain.out_of_memory import explain

        recorder = session.live
        if recorder and (incident := read_incident(recorder, result.error_in_exec)):
            report = explain(
                recorder, incident, since=self._runs.stack[0].started if self._runs.stack else 0.0
            )
            display(replace(report, _brief=True))

    def _pass_on_childrens_reports(self, recorder: Recorder, has_failed: bool) -> None:
        from gpunb._explain.children import reports_of_children

        reports = reports_of_children(recorder, self._children_heard, only_fatal=not has_failed)
        self._children_heard = time.monotonic()
        if reports:
            display(replace(reports[0], _brief=True))
        if others := [each.process for each in reports[1:]]:
            print(
                f"gpunb: so did {', '.join(others[:8])}" + f" and {len(others) - 8} more" * (len(others) > 8)
            )

    @uninterrupted()
    def _finish_from(self, depth: int) -> None:
        while len(self._runs.stack) > depth:
            run = self._runs.stack.pop()
            reading = None
            with _one_edge(run.recorder):
                run.cleanup.close()
                if run.recorder is not None and run.cell in run.recorder.cells.running:
                    reading = run.recorder.end_cell(run.cell)
            if run.profile is not None:
                display(run.profile)
            elif reading is not None and self.settings.auto:
                moved = tuple(
                    u for u in reading.devices if max(u.rise, abs(u.net), abs(u.outside or 0)) >= FOOTER_BYTES
                )
                if moved:
                    display(Footer(moved))

"""Reads an error into plain facts, so that nothing has to keep its frames alive."""

from types import TracebackType
from typing import NamedTuple

from gpunb._core import native
from gpunb._explain.heap import frames
from gpunb._explain.needs import read_by_functions, stale_names
from gpunb._explain.source import SourceReader
from gpunb._libraries.pandas import rows_being_merged
from gpunb._libraries.roles import CallFrame, ModelRun, Shortage
from gpunb._record import places
from gpunb._record.recorder import Recorder
from gpunb._reports.devices import HOST
from gpunb._reports.place import Place

#: Of a deeper traceback, the innermost frames are read.
MAX_FRAMES = 300
#: Given a list of arrays, these join them.
_CONVERTERS = ("array", "asarray", "tensor")


class Incident(NamedTuple):
    error_id: int
    shortage: Shortage
    origin: Place | None
    #: False for a bare ``MemoryError``, which is also how C++ code on a card fails.
    names_device: bool = True
    #: The rest are as in ``Pressure``.
    run: ModelRun | None = None
    calls: tuple[str, ...] = ()
    read_names: frozenset[str] = frozenset()
    assigned_names: frozenset[str] = frozenset()
    joined_names: frozenset[str] = frozenset()
    functions_names: frozenset[str] = frozenset()
    stale_names: frozenset[str] = frozenset()
    lines: tuple[Place, ...] = ()
    is_in_loop: bool = False
    merged_rows: int | None = None
    has_graphs_in_gradients: bool = False

    @property
    def fingerprint(self) -> object:
        return self.error_id, self.shortage, self.origin and (self.origin.file, self.origin.line)


def read_incident(recorder: Recorder, error: BaseException | None) -> Incident | None:
    """None unless the error, or one chained to it, is about memory."""
    chain = [] if error is None else frames.chained_errors(error)
    # The innermost is the cause; outer ones may only repeat it.
    for each in reversed(chain):
        shortage = known = recorder.read_error(each)
        if shortage is None and isinstance(each, MemoryError):
            shortage = Shortage(HOST if type(each) is MemoryError else None, None)
        if shortage is not None:
            # An error from another thread may have the user's lines only further out.
            outer = [
                entry for other in chain if other is not each for entry in frames.traceback_entries(other)
            ]
            entries = [*outer, *frames.traceback_entries(each)][-MAX_FRAMES:]
            return _with_stack(recorder, Incident(id(each), shortage, None, known is not None), entries)
    return None


def _with_stack(recorder: Recorder, incident: Incident, entries: list[TracebackType]) -> Incident:
    reader = SourceReader()
    stack: list[CallFrame] = []
    calls: list[str] = []
    read: set[str] = set()
    assigned: set[str] = set()
    joined: set[str] = set()
    lines: list[Place] = []
    for entry in (each for each in entries if not frames.is_machinery(each.tb_frame)):
        frame, code = entry.tb_frame, entry.tb_frame.f_code
        module, is_users = str(frame.f_globals.get("__name__")), native.is_users_file(code.co_filename)
        stack.append(
            CallFrame(module, code.co_name, frames.variables(frame), frame.f_globals if is_users else {})
        )
        if not is_users:
            calls.append(f"{module.partition('.')[0]}.{code.co_name}")
            read |= {"backward"}.intersection(code.co_names)
            continue
        if not lines or code.co_name == "<module>":
            read |= reader.names_read(code.co_filename)
        elif any(
            each.function and "backward" in each.mentions for each in reader.statements(code.co_filename)
        ):
            # The rest of the cell that defined a function is not running.
            read.add("backward")
        lines.append(places.place(code.co_filename, entry.tb_lineno, code.co_qualname))
        if statement := reader.statement_at(code.co_filename, entry.tb_lineno):
            assigned |= statement.replaced
            joined |= {name for name in code.co_names if statement.joins(name)}
            joined.update(*map(statement.arguments_of, _CONVERTERS))
    namespace = next((each.users_globals for each in stack if each.users_globals), None)
    reads = read_by_functions(namespace) if namespace else {}
    outermost = reader.statement_at(lines[0].file, lines[0].line) if lines else None
    return incident._replace(
        origin=lines[-1] if lines else None,
        run=recorder.read_run(stack),
        calls=tuple(calls),
        read_names=frozenset(read),
        assigned_names=frozenset(assigned),
        joined_names=frozenset(joined),
        functions_names=frozenset[str]().union(*reads.values()),
        stale_names=frozenset(
            stale_names(reader.statements(lines[0].file), outermost, reads) if outermost else ()
        ),
        lines=tuple(lines),
        is_in_loop=bool(outermost and outermost.is_in_loop),
        has_graphs_in_gradients=bool(lines) and reader.leaves_graphs_in_gradients(lines[-1].file),
        merged_rows=rows_being_merged(stack),
    )

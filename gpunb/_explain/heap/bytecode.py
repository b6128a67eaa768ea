"""What a function's code mentions."""

import dis
from collections import defaultdict
from collections.abc import Iterable, Iterator
from types import CodeType

from gpunb._core import native
from gpunb._record import places
from gpunb._reports.place import Place

_ADDING_METHODS = {"append", "appendleft", "extend", "insert", "add", "update", "setdefault"}
#: With one of these, code can read any global.
_REFLECTION = {"globals", "eval", "exec"}


def filling_line(functions: Iterable[CodeType], attribute: str) -> Place | None:
    """The user's first line that adds to the attribute or, for a table of hooks, to anything."""
    own = (code for code in functions if native.is_users_file(code.co_filename))
    for code in sorted(own, key=lambda code: (code.co_filename, code.co_firstlineno)):
        lines = defaultdict(list)
        for step in dis.get_instructions(code):
            lines[step.positions.lineno if step.positions else None].append(step)
        for line, steps in lines.items():
            names = {step.argval for step in steps if step.opcode in dis.hasname}
            stored = {step.argval for step in steps if step.opname == "STORE_ATTR"}
            adds = names & _ADDING_METHODS or any(step.opname == "STORE_SUBSCR" for step in steps)
            if line and (
                attribute in stored or (adds and (attribute in names or attribute.endswith("hooks")))
            ):
                return places.place(code.co_filename, line, code.co_qualname)
    return None


def reads_global(code: CodeType, name: str) -> bool:
    return any(each == name or each in _REFLECTION for each in globals_read(code))


def globals_read(code: CodeType) -> Iterator[str]:
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "DELETE_GLOBAL"):
            yield step.argval
        elif type(step.argval) is CodeType:
            yield from globals_read(step.argval)

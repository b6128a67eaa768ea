"""Tells, without running it, whether a statement can be run while the process is parked."""

import dis
import sys
from collections.abc import Iterator, Mapping
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from gpunb._support.finalisers import GPU_PACKAGES

_SAFE_PACKAGES = sys.stdlib_module_names | {"gpunb", "numpy", "psutil"}
_PLAIN_TYPES = (type(None), bool, int, float, str, bytes)
#: Names, of attributes too, that lead to the user's objects by a way round, or to a use of the card.
_UNSAFE_NAMES = GPU_PACKAGES | {
    *("eval", "exec", "globals", "locals", "vars", "modules", "get_objects", "__main__", "runpy", "ctypes"),
    *("Pool", "streams", "Kernel", "check_kernel", "collect", "set_limit", "use_pool", "forecast"),
}
_ACTING_SUBCOMMANDS = ("gc", "limit", "pool", "forecast")
_ONLY_ASKING = {"--dry-run", "--idle", "--help", "-h"}


def is_reporting_magic(code: CodeType) -> bool:
    """Whether it is a ``%gpumem`` line that needs no card. A mistyped one is, and gets its usage error."""
    if _shell_call(code) != "run_line_magic" or _strings(code)[0] != "gpumem":
        return False
    words = _strings(code)[-1].partition("#")[0].lower().split()
    return not words or words[0] not in _ACTING_SUBCOMMANDS or not _ONLY_ASKING.isdisjoint(words)


def keeps_off_cards(code: CodeType, namespace: Mapping[str, Any]) -> bool:
    """True only if all that it names is plain data, gpunb, NumPy, the standard library or such a function."""
    return (
        is_reporting_magic(code)
        or _shell_call(code) in ("system", "getoutput")
        or _is_safe(code, namespace, set())
    )


def _shell_call(code: CodeType) -> str | None:
    """The method, if the statement is only a magic or a `!` line into which no variable is expanded."""
    is_call = len(code.co_names) == 2 and code.co_names[0] == "get_ipython"
    strings = _strings(code)
    return code.co_names[1] if is_call and strings and not {"{", "$"} & set("".join(strings)) else None


def _strings(code: CodeType) -> list[str]:
    return [each for each in code.co_consts if isinstance(each, str)]


def _is_safe(code: CodeType, namespace: Mapping[str, Any], seen: set[int]) -> bool:
    for each in _with_nested(code):
        if not _UNSAFE_NAMES.isdisjoint((*each.co_names, *_strings(each))) or "get_ipython" in each.co_names:
            return False
        for step in dis.get_instructions(each):
            if step.opname == "IMPORT_NAME" and step.argval.partition(".")[0] not in _SAFE_PACKAGES:
                return False
            is_global = step.opname in ("LOAD_NAME", "LOAD_GLOBAL")
            if is_global and not _is_safe_value(namespace.get(step.argval), seen):
                return False
    return True


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _with_nested(each)


def _is_safe_value(value: Any, seen: set[int]) -> bool:
    kind = type(value)
    if kind in _PLAIN_TYPES or id(value) in seen:
        return True
    if kind is ModuleType:
        return value.__name__.partition(".")[0] in _SAFE_PACKAGES
    if kind not in (FunctionType, BuiltinFunctionType, type):
        return kind.__module__.startswith(("gpunb._reports", "subprocess", "pathlib", "psutil"))
    if str(value.__module__).partition(".")[0] in _SAFE_PACKAGES:
        return value.__name__ not in _UNSAFE_NAMES
    if kind is not FunctionType or value.__closure__ or value.__kwdefaults__:
        return False
    seen.add(id(value))
    has_safe_defaults = all(_is_safe_value(each, seen) for each in value.__defaults__ or ())
    return has_safe_defaults and _is_safe(value.__code__, value.__globals__, seen)

"""Where the search for holders starts: the user's variables, and the places that they do not see."""

import re
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from gpunb._core import native
from gpunb._explain.heap import frames
from gpunb._support.shell import running_shell

_RESULT_NAME = re.compile(r"_{1,3}|_\d+")
#: As IPython starts. It stops updating the underscores if they disagree.
_BLANKS: dict[Any, tuple[Any]] = {"_": ("",), "__": ("",), "___": ("",), "result": (None,)}
_ERROR_NAMES = ("last_value", "last_exc", "last_traceback", "last_type")


class Slot(NamedTuple):
    """A place that holds a reference."""

    namespace: dict[Any, Any]
    key: Any
    #: What its owner expects to find there when it is empty, unless the key can go.
    blank: tuple[()] | tuple[Any] = ()

    @property
    def value(self) -> Any:
        return self.namespace.get(self.key)

    def empty(self) -> None:
        if self.blank:
            self.namespace[self.key] = self.blank[0]
        else:
            self.namespace.pop(self.key, None)


@dataclass
class HiddenResult:
    """One value that IPython keeps as the result of a cell, under all its names."""

    names: list[str] = field(default_factory=list)
    slots: list[Slot] = field(default_factory=list)


class Namespaces:
    """The namespaces themselves. It holds none of their values, which would spoil the reference counts."""

    def __init__(self) -> None:
        self.shell = running_shell()
        self.modules = {
            name: module for name, module in list(sys.modules.items()) if issubclass(type(module), ModuleType)
        }
        self.user: dict[str, Any] = self.shell.user_ns if self.shell else _vars(sys.modules["__main__"])
        self._last_result = getattr(self.shell, "last_execution_result", None)
        #: What `%run` keeps of each script that has ended, by its path.
        self.scripts: dict[str, ModuleType] = {
            path: module
            for path, module in getattr(self.shell, "_main_mod_cache", {}).items()
            if not any(module is running for running in self.modules.values())
        }

    def barriers(self) -> list[Any]:
        """Through these, everything leads to everything."""
        owners: list[Any] = [*self.modules.values(), *self.scripts.values()]
        tables: list[Any] = [self.user]
        if shell := self.shell:
            owners += [shell, shell.displayhook, shell.InteractiveTB, getattr(shell, "kernel", shell)]
            owners += [self._last_result] * (self._last_result is not None)
            tables += [shell.user_ns_hidden, shell.history_manager.output_hist]
        return [*owners, *map(_vars, owners), *tables]

    def variables(self) -> Iterator[tuple[str, Any]]:
        for name, value in list(self.user.items()):
            if type(name) is str and not self._is_result(name):
                yield name, value

    def module_globals(self) -> Iterator[tuple[str, dict[str, Any]]]:
        for name, module in self.modules.items():
            if (namespace := _vars(module)) is not self.user:
                yield name, namespace

    def results(self) -> list[HiddenResult]:
        if not (shell := self.shell):
            return []
        by_value: dict[int, HiddenResult] = {}

        def add(name: str, namespace: dict[Any, Any], key: Any) -> None:
            if namespace.get(key) is not None:
                result = by_value.setdefault(id(namespace[key]), HiddenResult())
                result.slots.append(Slot(namespace, key, _BLANKS.get(key, ())))
                result.names += [name] * (name not in result.names)

        outputs = shell.history_manager.output_hist
        for count in list(outputs):
            add(f"Out[{count}]", outputs, count)
        for name in filter(self._is_result, list(self.user)):
            add(name, self.user, name)
        for name in filter(_RESULT_NAME.fullmatch, list(shell.user_ns_hidden)):
            add(
                name if self._is_result(name) else f"get_ipython().user_ns_hidden[{name!r}]",
                shell.user_ns_hidden,
                name,
            )
        for name in ("_", "__", "___"):
            add(
                name if self._is_result(name) else f"get_ipython().displayhook.{name}",
                _vars(shell.displayhook),
                name,
            )
        add("get_ipython().last_execution_result.result", _vars(self._last_result), "result")
        return list(by_value.values())

    def error_slots(self) -> list[Slot]:
        """Everywhere that the last error, or its traceback, is kept."""
        slots = [Slot(vars(sys), name) for name in _ERROR_NAMES]
        if self.shell:
            slots += [
                Slot(_vars(self.shell.InteractiveTB), "tb", (None,)),
                Slot(_vars(self._last_result), "error_in_exec", (None,)),
            ]
        return [slot for slot in slots if slot.value is not None]

    def _is_result(self, name: object) -> bool:
        """Not so if the user has assigned to the name, as ``for _ in arrays`` does."""
        if not (self.shell and type(name) is str and _RESULT_NAME.fullmatch(name) and name in self.user):
            return False
        return self.shell.user_ns_hidden.get(name, self) is self.user[name]


class RunningFunction(NamedTuple):
    thread: str
    frame: FrameType


def running_functions() -> list[RunningFunction]:
    """The user's functions that are under way, on any thread."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    found = []
    # Not starting from this very frame, which a variable of its own would keep alive.
    innermost = sys._current_frames() | {threading.get_ident(): sys._getframe(1)}
    for ident in innermost:
        frame: FrameType | None = innermost[ident]
        while frame is not None:
            if native.is_users_file(frame.f_code.co_filename) and not frames.is_machinery(frame):
                found.append(RunningFunction(names.get(ident, str(ident)), frame))
            frame = frame.f_back
    return found


def _vars(owner: object) -> dict[Any, Any]:
    namespace = native.instance_dict(owner) if owner is not None else None
    return {} if namespace is None else namespace

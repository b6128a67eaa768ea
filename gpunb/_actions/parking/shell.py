"""``ShellGuard``: while the process is parked, nothing that IPython runs may wait for the card.

Such a wait would never end, as the cell that resumes could not run, and no interrupt breaks it.
"""

import sys
import threading
from collections.abc import Awaitable, Callable
from types import CodeType
from typing import Any, Literal

from IPython.display import display

from gpunb._actions.parking import statements
from gpunb._actions.parking.errors import NoRoomError, ParkingError
from gpunb._reports.parking import Parking
from gpunb._support.patches import Patches

_PARKED = "The kernel is parked. Run a cell, or `%gpumem resume`."
#: Other packages' hooks around cells are left out while the process is parked.
_HARMLESS_HOOKS = ("gpunb.", "matplotlib_inline.")
#: The completer's settings under which it calls nothing on the user's objects.
_COMPLETER = {"use_jedi": False, "greedy": False, "evaluation": "minimal"}


class _ParkedCell(threading.local):
    """What is being executed. Subshells run on threads of their own."""

    #: Variable inspectors and the like run in the background. They must not undo the parking.
    kind: Literal["the cell that parked", "a later cell", "background"] = "the cell that parked"

    def __init__(self) -> None:
        self.skipped_hooks: list[tuple[Callable[..., object], tuple[Any, ...]]] = []


class ShellGuard:
    def __init__(self, shell: Any, resume: Callable[[], Parking]) -> None:
        self._shell, self._resume = shell, resume
        self._kernel: Any = getattr(shell, "kernel", None)
        self._run = _ParkedCell()
        self._patches = Patches()
        self._patches.wrap([shell], "run_code", self._run_statement)
        self._patches.wrap([shell.events], "trigger", self._trigger)
        self._patches.wrap([shell], "user_expressions", self._evaluate)
        self._patches.wrap([shell], "object_inspect_mime", lambda *_, **__: {"text/plain": _PARKED})
        self._handlers = getattr(self._kernel, "shell_handlers", {})
        self._deliver = self._handlers.get("comm_msg")
        if self._deliver:
            self._handlers["comm_msg"] = self._receive
        completer = shell.Completer
        self._settings = {name: getattr(completer, name) for name in _COMPLETER if completer.has_trait(name)}
        self._set_completer({name: _COMPLETER[name] for name in self._settings})

    def close(self) -> None:
        self._patches.undo()
        self._set_completer(self._settings)
        if self._deliver:
            self._handlers["comm_msg"] = self._deliver

    def _set_completer(self, settings: dict[str, object]) -> None:
        # Past the traits' observers, which would warn of `greedy` and overwrite the others.
        self._shell.Completer._trait_values.update(settings)

    async def _run_statement(
        self, run: Callable[..., Awaitable[bool]], code: CodeType, result: Any = None, **options: Any
    ) -> bool:
        """IPython runs a cell's statements one by one. True stops the cell, as after an error."""
        try:
            if self._needs_card(code):
                if self._run.kind == "background":
                    raise ParkingError(_PARKED)
                display(self._resume())
                for hook, arguments in self._run.skipped_hooks:
                    self._call_hook(hook, arguments)
        except (ParkingError, KeyboardInterrupt) as error:
            if result is not None:
                result.error_in_exec = error.with_traceback(None)
            hint = " `%gpumem resume --wait` waits for room." * isinstance(error, NoRoomError)
            print(f"gpunb: this code did not run. {str(error) or 'Interrupted.'}{hint}", file=sys.stderr)
            return True
        return await run(code, result, **options)

    def _needs_card(self, code: CodeType) -> bool:
        if self._run.kind == "a later cell":
            return not statements.is_reporting_magic(code)
        return not statements.keeps_off_cards(code, self._shell.user_ns)

    def _trigger(self, _: object, event: str, *arguments: Any) -> None:
        if event == "pre_execute":
            self._run.kind = "background" if self._kernel else "a later cell"
            self._run.skipped_hooks = []
        elif event == "pre_run_cell" and arguments[0].store_history:
            self._run.kind = "a later cell"
        for hook in list(self._shell.events.callbacks[event]):
            if str(getattr(hook, "__module__", "")).startswith(_HARMLESS_HOOKS):
                self._call_hook(hook, arguments)
            elif event.startswith("pre_"):
                self._run.skipped_hooks.append((hook, arguments))

    def _call_hook(self, hook: Callable[..., object], arguments: tuple[Any, ...]) -> None:
        try:
            hook(*arguments)
        except Exception:
            self._shell.showtraceback()

    def _evaluate(
        self, evaluate: Callable[..., dict[str, Any]], expressions: dict[str, str]
    ) -> dict[str, Any]:
        refusal = {"status": "error", "ename": ParkingError.__name__, "evalue": _PARKED, "traceback": []}
        safe = {key: source for key, source in expressions.items() if self._is_safe_expression(source)}
        return dict.fromkeys(expressions, refusal) | evaluate(safe)

    def _is_safe_expression(self, source: str) -> bool:
        try:
            return statements.keeps_off_cards(compile(source, "", "eval"), self._shell.user_ns)
        except (SyntaxError, ValueError):
            return True  # it cannot run, and IPython says why

    def _receive(self, stream: Any, identity: Any, message: dict[str, Any]) -> Any:
        """A click on one of the user's widgets runs their code, and so resumes as a cell does."""
        content = message["content"]
        comm = self._kernel.comm_manager.comms.get(content.get("comm_id"))
        receiver = type(getattr(getattr(comm, "_msg_callback", None), "__self__", None))
        method = content.get("data", {}).get("method")
        if not receiver.__module__.startswith("gpunb.") and method not in ("request_state", "request_states"):
            if getattr(comm, "target_name", None) != "jupyter.widget":
                return None
            try:
                self._resume()
            except ParkingError as error:
                print(f"gpunb: a widget's message was dropped. {error}", file=sys.stderr)
                return None
        return self._deliver and self._deliver(stream, identity, message)

"""``%%gpukernel``. Importing this loads nothing of the checker."""

import re
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import no_var_expand

_OPTIONS = ("grid", "block", "args", "shared_mem", "name", "options", "symbols", "time_limit", "steps")
_ALIASES = {"shared": "shared_mem", "smem": "shared_mem"}
#: Brackets and strings are matched only so that what they hold is passed over.
_TOKEN = re.compile(
    r"""[(\[{]|[)\]}]|"[^"]*"|'[^']*'|#.*|(?<![^\s,])(?:--([a-z][\w-]*)\s*=?|(\w+)\s*=(?!=))""", re.I
)
_EXAMPLE = "%%gpukernel grid=2, block=64, args=(x, out, n)"


def register(shell: Any) -> None:
    @no_var_expand
    def gpukernel(line: str, cell: str) -> Any:
        """Compile a CUDA C++ kernel, define it under its own name, and check a launch of it.

        Usage:
          %%gpukernel [grid=G, block=B, args=(A, ...)] [shared_mem=BYTES] [name=KERNEL] [steps=True]
                      [options=FLAGS] [symbols={"NAME": VALUE}] [time_limit=SECONDS]

        Values are Python expressions, and `--grid 2 --block 16,16 --args x,out,n --steps` works too.

        With a grid and block, the launch is checked with no GPU, and NumPy arrays get its output. `steps`
        adds a widget that goes from barrier to barrier.

        Afterwards `kernel(grid, block, args)` checks a launch and runs it, on the GPU if there is one.
        `kernel.check(...)` only checks, and `kernel.unchecked(...)` only runs. `kernel.report` is the latest.
        """
        return _run(shell, _parse(line, shell.user_ns), cell)

    shell.register_magic_function(gpukernel, "cell", "gpukernel")


def _run(shell: Any, settings: dict[str, Any], cell: str) -> Any:
    from IPython.display import display

    from gpunb._kernels.kernel import kernels_in

    # The magic's own line is the cell's first, so the code starts on line 2.
    kernels = kernels_in("\n" + cell, settings.pop("name", None), settings.pop("options", ()))
    for kernel in kernels:
        shell.user_ns[re.sub(r"<.*", "", kernel.name).rpartition("::")[2].strip()] = kernel
    steps = settings.pop("steps", False)
    if not settings and not steps:
        return kernels if len(kernels) > 1 else kernel
    if len(kernels) > 1:
        raise UsageError(
            f"Choose the kernel to check with name=: {', '.join(each.name for each in kernels)}."
        )
    if missing := [option for option in ("grid", "block") if option not in settings]:
        raise UsageError(f"A check needs {' and '.join(missing)}, as in: {_EXAMPLE}")
    if not isinstance(settings.setdefault("args", ()), tuple | list):
        settings["args"] = (settings["args"],)
    try:
        report = kernel.check(**settings)
    except (TypeError, ValueError) as error:
        raise UsageError(str(error)) from None
    if steps:
        # The report is an output of its own, so that it is still there when the notebook is opened again.
        display(report, report.steps())
        return None
    return report


def _split(line: str) -> list[tuple[str, str]]:
    """Each option with the text of its value. Text before the first one names the kernel."""
    options, name, start, depth = [], "name", 0, 0
    for token in _TOKEN.finditer(line):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if token[0].startswith("#"):
            line = line[: token.start()]
        elif (found := token[1] or token[2]) and not depth:
            options.append((name, line[start : token.start()]))
            name, start = found.lower().replace("-", "_"), token.end()
    options.append((name, line[start:]))
    stripped = [(_ALIASES.get(name, name), text.strip(" \t\r,")) for name, text in options]
    return stripped if stripped[0][1] else stripped[1:]


def _parse(line: str, namespace: dict[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name, text in _split(line):
        if name not in _OPTIONS:
            raise UsageError(f"%%gpukernel has no option `{name}`. It takes {', '.join(_OPTIONS)}.")
        if name in settings:
            raise UsageError(f"`{name}` is given twice.")
        if not text and name != "steps":
            raise UsageError(f"`{name}` needs a value, as in: {_EXAMPLE}")
        if name == "name" or (name == "options" and text.startswith("-")):
            settings[name] = text.strip("\"'")
            continue
        try:
            settings[name] = eval(text or "True", namespace)
            if (
                isinstance(settings[name], str) and name != "options"
            ):  # Quoted as in a shell: --args "x, out".
                settings[name] = eval(settings[name], namespace)
        except Exception as error:
            raise UsageError(f"Cannot evaluate {name}={text}: {type(error).__name__}: {error}") from None
    return settings

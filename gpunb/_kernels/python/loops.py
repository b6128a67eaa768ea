"""Finds where a Python function's loops end, which its compiled form no longer shows."""

import ast
import dis
import inspect
import types


def loop_lines(code: types.CodeType) -> list[range]:
    """The lines of each ``for`` and ``while`` statement, without its ``else``."""
    try:
        text, first = inspect.getsourcelines(code)
        # The `if` lets an indented function parse.
        tree = ast.parse("".join(["if 1:\n" if text[0][0].isspace() else "\n", *text]))
    except (OSError, SyntaxError):
        return _lines_under_backward_jumps(code)
    return [
        range(first - 2 + node.lineno, first - 1 + (node.body[-1].end_lineno or 0))
        for node in ast.walk(tree)
        if isinstance(node, ast.For | ast.While)
    ]


def _lines_under_backward_jumps(code: types.CodeType) -> list[range]:
    """For a function with no source. It misses what follows a loop's last jump back."""
    instructions = list(dis.get_instructions(code))
    loops = []
    for jump in (each for each in instructions if "JUMP_BACKWARD" in each.opname):
        inside = (each.positions for each in instructions if jump.argval <= each.offset <= jump.offset)
        lines = [position.lineno for position in inside if position and position.lineno]
        loops.append(range(min(lines), max(lines) + 1))
    return loops

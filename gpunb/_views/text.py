"""Renders parts for a terminal."""

import textwrap
from collections.abc import Iterator, Sequence

from tabulate import tabulate

from gpunb._views.parts import Figure, Heading, Note, Part, Row, Table


def render(parts: Sequence[Part]) -> str:
    blocks: list[str] = []
    indent = ""
    for part in parts:
        if isinstance(part, Heading):
            blocks.append(f"{part.title}  {part.detail}".rstrip())
            indent = "  "
        elif isinstance(part, Table) and part.rows:
            blocks.append(textwrap.indent(_table(part), indent))
        elif isinstance(part, Note | Figure) and part.text:
            blocks.append(textwrap.indent(part.text, indent))
    return "\n".join(blocks)


def _table(table: Table) -> str:
    kinds = [column.kind for column in table.columns]
    titles = [column.title for column in table.columns]
    nesting_column = kinds.index("code") if "code" in kinds else 0
    return tabulate(
        list(_flatten(table.rows, nesting_column)),
        headers=titles if any(titles) else (),
        tablefmt="plain",
        colalign=["right" if kind == "number" else "left" for kind in kinds],
        disable_numparse=True,
    )


def _flatten(rows: Sequence[Row], nesting_column: int, depth: int = 0) -> Iterator[list[str]]:
    for row in rows:
        cells = list(row.cells)
        cells[nesting_column] = "· " * depth + cells[nesting_column]
        yield cells
        yield from _flatten(row.children, nesting_column, depth + 1)

"""The commands that give a holder's memory back, and the words that the rules share."""

import re

from gpunb._reports.holders import Holder
from gpunb._reports.place import Place
from gpunb._reports.sizes import format_size as size

_CLEARABLE = ("dict", "defaultdict", "OrderedDict", "deque", "set")


def deletion_of(holder: Holder) -> tuple[tuple[str, ...], int]:
    """The lines that give most of a holder's memory back, in order, and how much that is."""
    if holder.alias_bytes > holder.frees and holder.aliases:
        return deletion_with_aliases(holder)
    return ((holder.deletion,), holder.frees) if holder.deletion and holder.frees else ((), 0)


def deletion_with_aliases(holder: Holder) -> tuple[tuple[str, ...], int]:
    commands = (f"del {', '.join(holder.aliases)}", *["%gpumem gc --hidden"] * holder.needs_hidden)
    return commands, holder.frees + holder.alias_bytes


def emptying_of(holder: Holder) -> tuple[tuple[str, ...], int]:
    """As ``deletion_of``, but it leaves a container in place, for the code that adds to it."""
    commands, freed = deletion_of(holder)
    if holder.type_name in _CLEARABLE and commands == (f"del {holder.expression}",):
        commands = (f"{holder.expression}.clear()",)
    return commands, freed


def with_commands(cure: str, commands: tuple[str, ...], freed: int) -> str:
    return f"{cure} To free {size(freed)} now, run {in_order(commands)}." if commands else cure


def in_order(commands: tuple[str, ...]) -> str:
    return ", then ".join(f"`{command}`" for command in commands)


def on_line(place: Place | None) -> str:
    return f"On {place.where}" if place else "Where it is filled"


def label(holder: Holder) -> str:
    local = re.search(r"(\S+\(\)) local (`\w+`)", holder.name)
    return f"{local[2]} in {local[1]}" if local else f"`{holder.name.removesuffix('[:]')}`"

"""``%gpumem park`` and ``%gpumem resume``."""

import math
from collections.abc import Iterator

from gpunb._reports.parking import MoveUnderWay, Parking
from gpunb._views.html import templates
from gpunb._views.parts import Figure, Note, Part
from gpunb._views.style import color, size

_UNCHANGED = {
    "nothing to park": "There is nothing to park: this process has no memory on a GPU.",
    "already parked": "This process is already parked.",
    "not parked": "This process is not parked.",
}
_RISK = (
    "Risk: if another process takes the room during the seconds of the move back, the GPU state is lost. "
    "Save what you cannot redo."
)


def describe_move(move: MoveUnderWay) -> Iterator[Part]:
    yield Note(f"{move.verb} {size(move.bytes)}, which takes about {math.ceil(move.seconds)} s ...")
    yield Figure(templates.get_template("progress.html").render(seconds=move.seconds, color=color(0)))


def describe(report: Parking) -> Iterator[Part]:
    if report.outcome == "parked":
        freed = " and ".join(f"{size(card.freed)} of {card.device}" for card in report.cards)
        taken = f"It takes {size(max(report.ram, 0))} more RAM until it resumes"
        yield Note(f"Parked in {report.seconds:.1f} s: this process gave back {freed}. {taken}.", "good")
        yield Note("The next cell resumes it, once there is room. In a script, call `gpunb.resume()`.")
        yield Note(_RISK, "warning")
    elif report.outcome == "resumed":
        moved = " and ".join(f"{size(card.moved)} is back on {card.device}" for card in report.cards)
        yield Note(f"gpunb: resumed in {report.seconds:.1f} s; {moved}.")
    else:
        yield Note(_UNCHANGED[report.outcome], "plain")

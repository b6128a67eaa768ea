"""A cluster's peaks by task prefix."""

from collections.abc import Iterator, Sequence

from gpunb._reports.timeline import TaskPeak
from gpunb._views.parts import Column, Heading, Note, Part, Row, Table
from gpunb._views.style import shorten, size

MAX_TASKS_SHOWN = 10

_COLUMNS = (
    Column("task prefix", "code"),
    *(Column(title, "number") for title in ("tasks", "peak", "rise")),
    Column("peak on"),
    Column(""),
)


def task_table(tasks: Sequence[TaskPeak]) -> Table:
    rows = [
        Row(
            (
                shorten(task.prefix, 40),
                f"{task.tasks:,}",
                size(task.peak, task.bound),
                size(task.rise, task.bound),
                f"{shorten(task.worker, 30)} {task.device}",
                "" if task.ran_alone else "rise shared with other tasks",
            )
        )
        for task in tasks[:MAX_TASKS_SHOWN]
    ]
    return Table(_COLUMNS, rows)


def describe_tasks(tasks: Sequence[TaskPeak]) -> Iterator[Part]:
    if tasks:
        yield Heading("tasks", "the device's peak while they ran, and the most that one raised it")
        yield task_table(tasks)
    if len(tasks) > MAX_TASKS_SHOWN:
        yield Note(f"{len(tasks) - MAX_TASKS_SHOWN:,} more are in `gpunb.status(client=...).tasks`.")

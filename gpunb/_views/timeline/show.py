"""Picks the view of a timeline that suits the front end. Each is imported only when it is needed."""

from typing import TYPE_CHECKING

from gpunb._files.paths import PathLike
from gpunb._reports.details import TimelineDetails
from gpunb._reports.timeline import Timeline, TimelineFeed
from gpunb._support.muting import unrecorded
from gpunb._support.shell import in_notebook

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from gpunb._views.timeline.picture import StaticWatch
    from gpunb._views.timeline.widget import Watch


def watch(
    feed: TimelineFeed, static: bool = False, details: TimelineDetails | None = None
) -> "Watch | StaticWatch | Timeline":
    if not in_notebook():
        feed.poll()
        return feed.read()
    if static:
        from gpunb._views.timeline.picture import StaticWatch

        return StaticWatch(feed)
    from gpunb._views.timeline.widget import Watch

    return Watch(feed, details)


def plot(feed: TimelineFeed, path: PathLike | None) -> "Figure":
    feed.poll()
    with unrecorded():
        from gpunb._views.timeline.plot import draw  # importing matplotlib makes arrays too

        figure = draw(feed.read())
        if path is not None:
            figure.write(path)
    return figure

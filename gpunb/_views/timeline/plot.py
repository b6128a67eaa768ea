"""The timeline as a matplotlib figure. It does not use pyplot, so it is safe on any thread."""

import heapq
import io
import os
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.path import Path
from matplotlib.ticker import MaxNLocator

from gpunb._files.paths import FileKind, PathLike, replacing
from gpunb._reports.devices import HOST_CHART_BYTES, negligible_host_devices
from gpunb._reports.outside import NOTABLE_BYTES
from gpunb._reports.timeline import DeviceTimeline, Timeline
from gpunb._support.muting import unrecorded
from gpunb._views import text
from gpunb._views.style import ALERT, GREY, color, shorten, size
from gpunb._views.timeline.axis import FOLD_SECONDS, FoldedAxis
from gpunb._views.timeline.summary import figures
from gpunb._views.timeline.tasks import describe_tasks

#: A limit or capacity is drawn if the pools have reached this share of it.
_CEILING_SHARE = 0.4
_WIDTH_INCHES, _PANEL_INCHES, _MARGIN_INCHES = 9.5, 2.0, 0.45
_TEXT_LINE_INCHES = 0.135
_MAX_PANELS = 16
_LOWEST_TOP = 1 << 20
_PNG_DPI = 150
#: Names come from users and files, so a `$` in one is no formula.
_AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
_FOLD_MARK = Path([(-0.9, -1), (-0.1, 1), (0.1, -1), (0.9, 1)], [Path.MOVETO, Path.LINETO] * 2)
#: Each format's own field for the program that made it, by which a later plot knows that it may replace it.
_MAKER = "gpunb timeline, drawn with Matplotlib"
_MARKS: dict[str, dict[str, Any]] = {
    "png": {"metadata": {"Software": _MAKER}},
    **{kind: {"metadata": {"Creator": _MAKER}} for kind in ("svg", "pdf", "eps", "ps")},
    **{kind: {"pil_kwargs": {"comment": _MAKER}} for kind in ("jpg", "jpeg", "gif")},
    **{kind: {"pil_kwargs": {"software": _MAKER}} for kind in ("tif", "tiff")},
    "webp": {"pil_kwargs": {"xmp": _MAKER.encode()}},
}


class TimelineFigure(Figure):
    """Its arrays are gpunb's own whoever renders it, so they count against no limit."""

    draw = unrecorded()(Figure.draw)
    savefig = unrecorded()(Figure.savefig)
    get_tightbbox = unrecorded()(Figure.get_tightbbox)
    __repr__ = unrecorded()(Figure.__repr__)

    @unrecorded()
    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        """Lets a notebook show the figure even if pyplot has never been imported."""
        image = io.BytesIO()
        self.savefig(image, format="png", dpi=_PNG_DPI)
        return image.getvalue(), {"width": round(self.get_figwidth() * 96)}

    def write(self, path: PathLike) -> None:
        """In the format of its suffix."""
        kind = os.path.splitext(path)[1][1:].lower() or "png"
        with replacing(path, FileKind("a plot of gpunb's", _MAKER.encode())) as file:
            self.savefig(file, format=kind, **_MARKS.get(kind, {}))


def draw(timeline: Timeline) -> TimelineFigure:
    used = _worth_panels(timeline) or list(timeline.devices[-1:])
    highest = {device.label for device in heapq.nlargest(_MAX_PANELS, used, key=lambda each: each.peak)}
    devices = [device for device in used if device.label in highest]
    tasks = text.render(list(describe_tasks(timeline.tasks))).splitlines()
    height = _PANEL_INCHES * len(devices) + _MARGIN_INCHES + _TEXT_LINE_INCHES * len(tasks)
    figure = TimelineFigure(figsize=(_WIDTH_INCHES, height))
    figure.set_layout_engine("none")
    axis = FoldedAxis(timeline)
    for row, device in enumerate(devices):
        bottom = height - (row + 1) * _PANEL_INCHES + 0.1
        axes = figure.add_axes((0.08, bottom / height, 0.72, (_PANEL_INCHES - 0.62) / height))
        _draw_bands(axes, timeline, axis)
        _draw_device(axes, device, axis)
        for failure in timeline.failures:
            if failure.label == device.label:
                x = float(axis.position(failure.time))
                axes.plot([x, x], [0, 0.94], color=ALERT, linewidth=1, transform=axes.get_xaxis_transform())
                axes.plot(
                    x, 0.94, "X", color=ALERT, transform=axes.get_xaxis_transform(), label="out of memory"
                )
        _draw_parked(axes, device, axis)
        _finish(axes, device, axis)
    remarks = [f"; idle stretches (//) folded to {FOLD_SECONDS:g} s"] * bool(axis.folds)
    remarks += ["; old history is coarser, with its peaks kept"] * timeline.merged
    remarks += [f"; the {len(devices)} highest of {len(used)} panels"] * (len(used) > len(devices))
    if devices:
        figure.axes[-1].set_xlabel("seconds" + "".join(remarks), fontsize=8)
    caption = "\n".join(tasks) if devices else timeline.title
    figure.text(0.08, 0.08 / height, caption, va="bottom", family="monospace", size=8, **_AS_TEXT)
    return figure


def _worth_panels(timeline: Timeline) -> list[DeviceTimeline]:
    peaks = {each.label: each.peak for each in timeline.devices if each.peak}
    empty = negligible_host_devices(peaks, HOST_CHART_BYTES) - {each.label for each in timeline.failures}
    return [each for each in timeline.devices if each.peak and each.label not in empty]


def _draw_bands(axes: Axes, timeline: Timeline, axis: FoldedAxis) -> None:
    ink = matplotlib.rcParams["text.color"]
    spans = [axis.position([band.start, band.end or timeline.now]) for band in timeline.bands]
    shapes = [[(start, 0), (start, 1), (end, 1), (end, 0)] for start, end in spans]
    transform = axes.get_xaxis_transform()
    axes.add_collection(
        PolyCollection(shapes, transform=transform, color=ink, alpha=0.06, linewidth=0.6, zorder=0),
        autolim=False,
    )
    # Where labels would collide, the cell that needed most wins.
    rises = [band.profile.rise() if band.profile else 0 for band in timeline.bands]
    labelled: list[float] = []
    for index in np.argsort(rises, kind="stable")[::-1]:
        start = spans[index][0]
        if all(abs(start - other) > axis.length / 15 for other in labelled):
            labelled.append(start)
            label = f"In[{timeline.bands[index].execution_count}]"
            axes.text(start, 1.02, label, transform=transform, fontsize=7, alpha=0.75, usetex=False)


def _draw_device(axes: Axes, device: DeviceTimeline, axis: FoldedAxis) -> None:
    ink = matplotlib.rcParams["text.color"]
    ceiling = device.limit or device.capacity
    samples = np.zeros((len(device.pools), len(device.buckets), 4))
    for index, bucket in enumerate(device.buckets):
        if bucket.pools:
            samples[: len(bucket.pools), index] = bucket.pools
    used, cached = samples[..., 2], samples[..., 3]
    top = max((used + cached).sum(axis=0).max(initial=0), device.peak, _LOWEST_TOP)
    if ceiling and top >= ceiling * _CEILING_SHARE:
        label = f"{'limit' if device.limit else 'capacity'}, {size(ceiling)}"
        axes.axhline(ceiling, color=ALERT, linestyle=(0, (5, 3)), linewidth=1, label=label)
        top = max(top, ceiling)
    axes.set_ylim(0, max(top, _draw_outside(axes, device, axis, top)) * 1.08)
    if not device.buckets:
        return

    starts = axis.position([bucket.start for bucket in device.buckets])
    x = np.append(starts, axis.length)
    floor = np.zeros(len(x))
    for kind, layers, alpha in (("used", used, 0.9), ("cached", cached, 0.22)):
        for index, (pool, layer) in enumerate(zip(device.pools, layers, strict=True)):
            if layer.any():
                level = floor + np.append(layer, layer[-1])
                label = f"{shorten(pool.label, 40)} {kind}"
                axes.fill_between(
                    x, floor, level, step="post", color=color(index), alpha=alpha, lw=0, label=label
                )
                floor = level

    ends = axis.position([bucket.end for bucket in device.buckets])
    levels = np.column_stack([[bucket.high for bucket in device.buckets], used.sum(axis=0)]).ravel()
    edges = np.append(np.column_stack([starts, ends]).ravel(), axis.length)
    axes.step(edges, np.append(levels, levels[-1]), where="post", color=ink, linewidth=0.8, label="peak")


def _draw_outside(axes: Axes, device: DeviceTimeline, axis: FoldedAxis, top: float) -> float:
    """Stacks it on the pools, unless it only stands still and would flatten them. Returns the stack's top."""
    if not (known := [sample.outside for sample in device.outside if sample.outside]):
        return 0
    starts, sampled = [each.start for each in device.buckets], [each.time for each in device.outside]
    times = np.union1d(starts, sampled)
    held = [sum(each.last + each.cached for each in bucket.pools) for bucket in device.buckets]
    floor = np.array([0, *held])[np.searchsorted(starts, times, "right")]
    outside = [each.outside or 0 for each in device.outside]
    level = floor + np.array([0, *outside])[np.searchsorted(sampled, times, "right")]
    if level.max() > 2 * top and max(known) - min(known) <= max(top / 2, NOTABLE_BYTES):
        return 0
    x = np.append(axis.position(times), axis.length)
    edges = np.append(floor, floor[-1]), np.append(level, level[-1])
    axes.fill_between(x, *edges, step="post", color=GREY, alpha=0.5, lw=0, label="outside pools")
    return float(level.max())


def _draw_parked(axes: Axes, device: DeviceTimeline, axis: FoldedAxis) -> None:
    edges = [*axis.position([sample.time for sample in device.outside]), axis.length]
    for sample, start, end in zip(device.outside, edges, edges[1:], strict=False):
        if sample.is_parked:
            style = {"fc": axes.get_facecolor(), "ec": GREY, "hatch": "//", "lw": 0, "alpha": 0.8}
            axes.axvspan(start, end, label="parked in RAM", **style)  # type: ignore[arg-type]


def _finish(axes: Axes, device: DeviceTimeline, axis: FoldedAxis) -> None:
    title = f"{device.label}  {shorten(device.name, 50)}:  {figures(device)}"
    axes.set_title(title, loc="left", fontsize=9, pad=14, **_AS_TEXT)
    top = axes.get_ylim()[1]
    unit = 1024 ** int(np.log(top / 2) / np.log(1024))
    ticks = MaxNLocator(4, steps=[1, 2, 5, 10]).tick_values(0, top / unit) * unit
    shown = [int(tick) for tick in ticks if tick <= top]
    axes.set_yticks(shown, [size(tick) if tick else "0" for tick in shown])
    axes.set_xlim(0, axis.length)
    axes.tick_params(labelsize=8, length=2)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.25, linewidth=0.5)
    axes.set_axisbelow(True)
    if axis.folds:
        ink = matplotlib.rcParams["text.color"]
        axes.plot(
            axis.folds, np.zeros(len(axis.folds)), ls="", marker=_FOLD_MARK, mew=0.7, color=ink, clip_on=False
        )
    handles, labels = axes.get_legend_handles_labels()
    if entries := dict(zip(labels, handles, strict=True)):
        legend = axes.legend(
            entries.values(), entries, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=8
        )
        for label in legend.get_texts():
            label.set(**_AS_TEXT)

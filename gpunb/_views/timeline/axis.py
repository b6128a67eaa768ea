"""The time axis. A notebook is idle most of the time, so idle stretches are folded.

``static/axis.js`` does the same for the widget.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpunb._reports.timeline import Timeline

#: A longer stretch with no cell and no allocation is drawn this long.
FOLD_SECONDS = 1.0


class FoldedAxis:
    def __init__(self, timeline: Timeline) -> None:
        active = [(band.start, timeline.now if band.end is None else band.end) for band in timeline.bands]
        active += [(bucket.start, bucket.end) for device in timeline.devices for bucket in device.buckets]
        self._times, self._positions = [0.0], [0.0]
        #: The middle of each fold.
        self.folds: list[float] = []
        for start, end in sorted(active):
            if start - self._times[-1] > FOLD_SECONDS:
                self.folds.append(self._positions[-1] + FOLD_SECONDS / 2)
                self._extend(start, FOLD_SECONDS)
            if end > self._times[-1]:
                self._extend(end, end - self._times[-1])
        #: A little past the last event, so that the level that it left can be seen.
        self.length = self._positions[-1] * 1.03 + 0.01

    def _extend(self, time: float, width: float) -> None:
        self._times.append(time)
        self._positions.append(self._positions[-1] + width)

    def position(self, times: ArrayLike) -> NDArray[np.float64]:
        return np.asarray(np.interp(np.asarray(times, float), self._times, self._positions))

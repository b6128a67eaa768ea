"""Use the GPU from several threads safely: a stream for each thread, and events between them.

With CuPy and a GPU, streams are CUDA streams. Without, they are in-order queues on host threads, under the
same rules. Importing this package imports no GPU library.
"""

from gpunb.streams._executor import StreamExecutor
from gpunb.streams._handoff import handoff
from gpunb.streams._random import rng
from gpunb.streams._stream import Event, Stream
from gpunb.streams._threads import current
from gpunb.streams._timeline import timeline

__all__ = ["Event", "Stream", "StreamExecutor", "current", "handoff", "rng", "timeline"]

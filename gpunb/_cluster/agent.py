"""What runs on a worker."""

import asyncio
import dataclasses
import socket
import uuid
import weakref
from typing import Any

from dask.utils import key_split

from gpunb import _faults
from gpunb._cluster.messages import Collected, Update
from gpunb._cluster.tasks import TaskLog
from gpunb._explain.status import read_status
from gpunb._record import recorder
from gpunb._record.feed import RecorderFeed
from gpunb._reports import codec
from gpunb._reports.timeline import thinned

#: A task that was cancelled keeps its thread until it returns.
_ON_A_THREAD = ("executing", "long-running", "cancelled", "resumed")
_PART = "the recording of tasks"

#: Workers that are threads of one process share its recording, and so its identity and its tasks.
_shared: weakref.WeakKeyDictionary[recorder.Recorder, str] = weakref.WeakKeyDictionary()
_logs: weakref.WeakValueDictionary[str, TaskLog] = weakref.WeakValueDictionary()


class Agent:
    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._owns_recording = recorder.live() is None and not worker.address.startswith("inproc")
        self._recording = recorder.start()
        self._process = _shared.setdefault(self._recording, uuid.uuid4().hex)
        self._tasks = _logs.setdefault(self._process, TaskLog(self._recording))
        self._feed = RecorderFeed(self._recording, max_bands=0)

    def close(self) -> None:
        for key in self._worker.state.tasks:
            if self._tasks.is_running((self, key)):
                self._tasks.end((self, key))
        if self._owns_recording:
            recorder.stop()

    def transition(self, key: Any) -> None:
        """Dask calls this before a task's thread starts, and after it has returned."""
        if _PART in _faults.switched_off:
            return
        with _faults.contained(_PART):
            state = getattr(self._worker.state.tasks.get(key), "state", None)
            if not self._tasks.is_running((self, key)):
                if state == "executing":
                    self._tasks.begin((self, key), key_split(key))
            elif state not in _ON_A_THREAD:
                self._tasks.end((self, key))

    async def read(self, since: float, version: str, max_buckets: int, with_status: bool) -> str:
        status = read_status() if with_status else None
        current = str(hash(repr((self._feed.poll(), self._tasks.finished))))
        timeline = self._feed.read(since)
        update = Update(self._process, str(self._worker.name), socket.gethostname(), timeline.now, current)
        if current != version:
            devices = tuple(
                dataclasses.replace(device, buckets=tuple(thinned(device.buckets, max_buckets)))
                for device in timeline.devices
                if device.pools
            )
            timeline = dataclasses.replace(timeline, devices=devices, bands=(), tasks=self._tasks.peaks())
            update = dataclasses.replace(update, timeline=timeline)
        return codec.encode(dataclasses.replace(update, status=status))

    async def collect(self, hidden: bool, dry_run: bool) -> str:
        from gpunb._explain.collect import collect

        # Off the event loop, which has heartbeats to send.
        return codec.encode(Collected((await asyncio.to_thread(collect, hidden, dry_run)).devices))

"""What ``timeline`` records, over both kinds of stream."""

import json
import time

import pytest
from streams.kinds import SLOW

from gpunb.streams import handoff, timeline


def test_it_shows_when_work_ran_and_what_it_waited_for(kind, stream):
    producer, consumer, array = stream("producer"), stream("consumer"), kind.zeros()
    with timeline() as picture:
        time.sleep(0.02)
        producer.launch(kind.slow_fill, array, 1)
        with handoff(array, to=consumer, after=producer):
            consumer.launch(kind.busy, 0.03)

    fill, block, use = picture.spans
    assert (fill.label, fill.thread, fill.device) == ("slow_fill", "MainThread", kind.device)
    assert (fill.stream, block.label, block.stream) == ("producer", "handoff", "consumer")
    assert fill.start == pytest.approx(fill.entered, abs=0.015) and fill.entered >= 0.02
    assert fill.left < fill.end and fill.end - fill.start > SLOW * 0.99
    assert fill.end <= block.start <= use.start < use.end <= block.end
    [wait] = picture.waits
    assert (wait.stream, wait.source_stream) == ("consumer", "producer")
    assert wait.start < fill.end <= wait.source_time <= wait.end <= use.start
    assert picture.seconds == block.end - fill.start
    assert json.loads(json.dumps(picture.to_dict()))["waits"][0]["stream"] == "consumer"


def test_it_shows_tasks_side_by_side_on_their_workers_streams(kind, executor):
    def job(_):
        with picture.span("inner"):
            kind.busy(SLOW)

    with executor(3) as pool, timeline() as picture:
        list(pool.map(job, range(3)))

    jobs = [span for span in picture.spans if span.label == "job"]
    assert sorted((span.thread, span.stream) for span in jobs) == [(f"worker {n}",) * 2 for n in range(3)]
    assert max(span.start for span in jobs) < min(span.end for span in jobs)
    assert len(picture.spans) == 6


def test_it_shows_with_blocks_and_waits_for_events_and_tells_namesakes_apart(kind, stream):
    first, second = stream("copy"), stream("copy")
    unseen = first.record()
    with timeline() as picture:
        with first:
            first.launch(kind.busy, 0.02)
        second.wait_event(first.record())
        second.wait_event(unseen)
    assert picture.spans[0].label.startswith("line ")
    assert [(wait.stream, wait.source_stream) for wait in picture.waits] == [
        ("copy (2)", "copy"),
        ("copy (2)", None),
    ]
    assert "copy (2)" in repr(picture)


def test_a_failing_block_does_not_wait_for_its_work(kind, stream):
    quick, slow = stream(), stream()
    with pytest.raises(KeyboardInterrupt), timeline() as picture:
        quick.launch(kind.busy, 0)
        quick.synchronize()
        slow.launch(kind.busy, SLOW)
        raise KeyboardInterrupt
    assert not slow.done
    assert (len(picture.spans), picture.unfinished) == (1, 1)


def test_it_stops_at_its_limit_and_says_so(kind, stream, monkeypatch):
    monkeypatch.setattr("gpunb.streams._tracing.MAX_ENTRIES", 3)
    one = stream()
    with timeline() as picture:
        for _ in range(5):
            one.launch(kind.busy, 0)
    assert (len(picture.spans), picture.over_limit) == (3, 2)
    assert "the timeline was full: 2" in repr(picture)


def test_only_one_can_be_open():
    with timeline(), pytest.raises(RuntimeError, match="already being recorded"):
        timeline().__enter__()

"""Statistics, reports on pipelines with an injected bottleneck, stalls, exports and traces."""

import io
import json
import os
import re
import sys
import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest
from support.callers import ThreadCaller
from support.queues import make_int_queue
from support.waiting import count_waiters, wait_until

import tfqueues as tfq
from tfqueues import observe
from tfqueues._specs import statistics as registry
from tfqueues.data import Dataset
from tfqueues.errors import DataLossError, DeadlineExceededError, FailedPreconditionError

MARKUP_NAME = '<b>[red]$\\frac$"x"\n\x1b[2J'
requires_gil = pytest.mark.skipif(
    not getattr(sys, "_is_gil_enabled", lambda: True)(), reason="there is no GIL"
)


@pytest.fixture(autouse=True)
def empty_observable_registry():
    registry._observables.clear()


def sleep_briefly(value):
    time.sleep(0.003)
    return value


def spin_cpu(value):
    end = time.thread_time() + 0.002
    while time.thread_time() < end:
        sum(range(500))
    return value


def test_queue_statistics_cover_bytes_batches_waits_and_latency(caller):
    queue = make_int_queue(4, 1, 2, 3)
    with pytest.raises(DeadlineExceededError):
        caller.call(queue, "dequeue_many", 4, 0.05)
    earlier = queue.statistics()
    caller.call(queue, "dequeue_batch", 4)
    statistics = caller.call(queue, "statistics")
    assert (statistics.dequeued_bytes, statistics.batch_fill, statistics.batch_sizes.mean) == (
        24,
        0.75,
        3,
    )
    assert (statistics.consumer_waits.count, statistics.producer_waits.count) == (1, 0)
    assert (
        0.04
        < statistics.consumers_blocked_seconds
        <= statistics.latency.smallest
        <= statistics.seconds
    )
    interval = statistics - earlier
    assert (interval.dequeued, interval.enqueued, interval.consumers_blocked_seconds) == (3, 0, 0)


def test_blocked_seconds_include_a_pending_wait():
    latest = tfq.Latest()
    pending = ThreadCaller().block(latest, "get")
    wait_until(lambda: latest.statistics().consumers_blocked_seconds > 0.01)
    latest.publish(1)
    assert (pending.result()[0], latest.statistics().consumer_waits.count) == (1, 1)


@pytest.mark.parametrize("processes", [False, True])
@pytest.mark.parametrize(("fn", "count"), [(sleep_briefly, 20), (abs, 50_000)])
def test_feed_statistics_cover_items_and_latency(fn, count, processes):
    with tfq.feed(make_int_queue(None), range(count), fn, 2, processes=processes) as feed:
        feed.join()
    statistics = feed.statistics()
    assert (statistics.items, statistics.workers, statistics.in_processes) == (count, 2, processes)
    assert (statistics.fn_latency.quantile(0.5) >= 0.002) == (fn is sleep_briefly)
    assert statistics.seconds == feed.statistics().seconds


def test_stages_sessions_loaders_and_batchers_have_statistics():
    iterator = iter(Dataset.range(20).map(sleep_briefly).batch(4))
    with tfq.Session(sleep_briefly) as session:
        list(session.stream(iterator))
    source, mapping, batching = iterator.statistics()
    assert (source.elements, mapping.elements, batching.elements) == (20, 20, 5)
    assert mapping.own_seconds >= 0.06 > batching.own_seconds
    assert (session.statistics().runs, session.statistics().step_latency.smallest > 0.002) == (5, 1)
    list(loader := tfq.Loader(range(9), sleep_briefly))
    assert loader.statistics().items == loader.statistics().fn_latency.count == 9
    with tfq.async_.Batcher(sleep_briefly, 4) as batcher:
        batcher.call(1)
    assert (batcher.statistics().batch_fill, batcher.statistics().fn_latency.count) == (0.25, 1)


@contextmanager
def start_feed_pipeline(source=range(10**9), fn=abs, step=abs, **options):
    with tfq.feed(queue := make_int_queue(8), source, fn, **options), tfq.Session(step) as session:
        yield session.stream(queue.batches(4))


@contextmanager
def start_slow_consumer():
    with tfq.feed(queue := make_int_queue(8), range(10**9)):
        yield map(sleep_briefly, queue)


def start_dataset_pipeline(first_fn=abs, second_fn=abs, workers=None):
    return iter(Dataset.counter().map(first_fn, workers).map(second_fn).batch(2).prefetch(1))


@pytest.mark.parametrize(
    ("start_pipeline", "verdict_pattern"),
    [
        (
            lambda: start_feed_pipeline(fn=sleep_briefly, workers=2),
            "fn in the feed of .*raise workers from 2",
        ),
        (
            lambda: start_feed_pipeline(map(sleep_briefly, range(10**9))),
            "the source of the feed .*move its work into fn",
        ),
        (lambda: start_feed_pipeline(step=sleep_briefly), "the step of Session 'sleep_briefly'"),
        (
            lambda: start_feed_pipeline(Dataset.counter().map(sleep_briefly)),
            r"the stage 'map\(sleep_briefly\)'.*workers=\"auto\"",
        ),
        (start_slow_consumer, "the consumer of Queue 'fifo_queue'"),
        (
            lambda: start_dataset_pipeline(second_fn=sleep_briefly),
            r"the stage 'map\(sleep_briefly\)'",
        ),
        (
            lambda: start_dataset_pipeline(sleep_briefly, workers=2),
            r"the stage 'map\(sleep_briefly\)'.*raise workers from 2",
        ),
        pytest.param(
            lambda: start_feed_pipeline(fn=spin_cpu, workers=2),
            "these threads are bound by the GIL; use processes",
            marks=requires_gil,
        ),
    ],
)
def test_report_identifies_an_injected_bottleneck(start_pipeline, verdict_pattern):
    with start_pipeline() as results:
        earlier = observe.report()

        def has_expected_verdict():
            for _ in range(20):
                next(results)
            texts = observe.report(earlier).verdict, str(observe.report())
            return all(re.search(verdict_pattern, text) for text in texts)

        wait_until(has_expected_verdict)


def test_report_identifies_busy_batcher_and_no_bottleneck_when_idle():
    assert "no bottleneck" in observe.report().verdict
    with tfq.async_.Batcher(sleep_briefly, 1, name="model") as batcher:
        for number in range(30):
            batcher.call(number)
        assert re.search("fn in Batcher 'model'.*max_batch_size", observe.report().verdict)


def test_stall_report_lists_waiters_and_busy_workers():
    queue, release_event = make_int_queue(1, name="images"), threading.Event()
    with tfq.feed(queue, [1], lambda _: release_event.wait()):
        pending_calls = [
            ThreadCaller().block(resource, "dequeue_many", 2)
            for resource in (queue, tfq.share(queue))
        ]
        wait_until(lambda: len(observe.stalls(0.05)) == 3)
        lines = observe.stall_report(0.05).splitlines()
        assert observe.stalls(1000) == []
        for pending in pending_calls:
            pending.cancel()
        release_event.set()
    assert any(re.search(rf"'feed-images-0' is in fn.*{__file__}:\d+", line) for line in lines)
    assert any("'dequeue_many' waits for 2 elements (0 stored), in Queue" in line for line in lines)
    assert f"process {os.getpid()} waits" in lines[-1]


def test_names_are_escaped_in_html_and_terminal_output():
    console = pytest.importorskip("rich.console").Console(file=io.StringIO(), width=200)
    queue = make_int_queue(1, name=MARKUP_NAME)
    assert "<b>" not in observe.report()._repr_html_()
    assert "&lt;b&gt;" in observe.report()._repr_html_()
    with observe.live(0.01, console):
        queue.enqueue(1)
    for text in console.file.getvalue(), str(observe.report()):
        assert repr(MARKUP_NAME) in text
        assert "\x1b" not in text


def test_prometheus_parses_the_exported_metrics():
    client = pytest.importorskip("prometheus_client")
    from prometheus_client.parser import text_string_to_metric_families

    collector_registry = client.CollectorRegistry()
    collector_registry.register(observe.PrometheusCollector())
    queues = [make_int_queue(5, 1, 2, name=MARKUP_NAME) for _ in range(2)]
    queues[0].dequeue_many(2)
    with (
        start_feed_pipeline() as results,
        start_dataset_pipeline() as batches,
        tfq.async_.Batcher(abs, 2),
    ):
        next(results), next(batches)
        text = client.generate_latest(collector_registry).decode()
    samples = [
        sample for family in text_string_to_metric_families(text) for sample in family.samples
    ]
    assert len({(sample.name, *sample.labels.items()) for sample in samples}) == len(samples)
    queue_samples = [
        (sample.name, sample.value)
        for sample in samples
        if sample.labels["part"] == f"Queue {MARKUP_NAME!r}"
    ]
    expected = {"dequeued_total": 2, "size": 2, "batch_sizes_sum": 2, "latency_seconds_count": 2}
    assert {(f"tfqueues_{name}", value) for name, value in expected.items()} <= set(queue_samples)


def test_tensorboard_loads_the_written_summaries(tmp_path):
    pytest.importorskip("tensorboard")
    writer = pytest.importorskip("torch.utils.tensorboard").SummaryWriter(tmp_path)
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    queues = [make_int_queue(5, *range(count), name=MARKUP_NAME) for count in (2, 3)]
    queues[0].dequeue_many(2)
    with writer:
        observe.write_summaries(writer, 7)
    events, title = EventAccumulator(str(tmp_path)).Reload(), f"Queue {MARKUP_NAME!r}"
    [scalar], [sizes] = (
        events.Scalars(f"{title} (2)/size"),
        events.Histograms(f"{title}/batch_sizes"),
    )
    assert (scalar.step, scalar.value, sizes.histogram_value.sum) == (7, 3, 2)


def test_trace_covers_threads_and_processes_and_can_be_drawn(tmp_path):
    image = pytest.importorskip("PIL.Image")
    pytest.importorskip("matplotlib")
    queue = make_int_queue(2, name=MARKUP_NAME)
    with observe.trace(tmp_path / "trace"), tfq.Session(sleep_briefly) as session:
        with pytest.raises(FailedPreconditionError), observe.trace(tmp_path / "other"):
            pass
        with tfq.feed(queue, range(40), sleep_briefly, 2, processes=True):
            list(session.stream(queue.batches(4)))
    events = json.loads((tmp_path / "trace").read_text())["traceEvents"]
    spans = [event for event in events if event["ph"] == "X"]
    assert sum(span["cat"] == "step" for span in spans) == 10
    assert len({span["pid"] for span in spans if span["cat"] == "fn"} - {os.getpid()}) == 2
    assert f"wait for data: Queue {MARKUP_NAME!r}" in {span["name"] for span in spans}
    observe.draw_trace(tmp_path / "trace", tmp_path / "picture.png")
    assert (np.array(image.open(tmp_path / "picture.png"))[..., :3] == (0, 158, 115)).all(-1).any()
    with pytest.raises(DataLossError, match="not a complete tfqueues trace"):
        observe.draw_trace(tmp_path / "picture.png", tmp_path / "other")


def test_trace_is_bounded_and_written_after_an_error(tmp_path):
    session = tfq.Session(abs)
    with pytest.raises(TypeError), observe.trace(tmp_path / "trace", max_spans=3):
        list(map(session.run, [1, 2, 3, 4, "five"]))
    assert json.loads((tmp_path / "trace").read_text())["otherData"] == {"spans_left_out": 2}


class TestAutoWorkers:
    def test_io_bound_feed_adds_workers_and_preserves_order(self):
        with tfq.feed(queue := make_int_queue(1024), range(10**9), sleep_briefly, "auto") as feed:
            expected = iter(range(10**9))
            wait_until(lambda: queue.dequeue() != next(expected) or feed.statistics().workers >= 8)
            assert all(queue.dequeue() == next(expected) for _ in range(2000))

    def test_io_bound_map_adds_workers(self):
        with iter(Dataset.counter().map(sleep_briefly, workers="auto")) as iterator:
            expected = iter(range(10**9))
            wait_until(
                lambda: next(iterator) != next(expected) or iterator.statistics()[1].workers > 4
            )
            assert all(next(iterator) == next(expected) for _ in range(1000))

    @pytest.mark.anyio
    async def test_io_bound_async_feed_adds_tasks(self, anyio_backend):
        import anyio

        async def fetch(number):
            await anyio.sleep(0.005)
            return number

        queue = tfq.async_.wrap(make_int_queue(1024))
        async with queue.feed(range(10**9), fetch, "auto") as feed:
            while feed.statistics().workers < 8:
                assert (np.diff(await queue.dequeue_many(10)) == 1).all()

    def test_workers_that_add_no_throughput_are_removed(self):
        lock, worker_counts = threading.Lock(), []

        def sleep_under_lock(number):
            with lock:
                return sleep_briefly(number)

        with tfq.feed(make_int_queue(None), range(10**9), sleep_under_lock, "auto") as feed:
            wait_until(
                lambda: (
                    worker_counts.append(feed.statistics().workers)
                    or worker_counts[-1] < max(worker_counts)
                )
            )

    def test_no_worker_is_added_while_the_queue_is_full(self):
        with tfq.feed(queue := make_int_queue(2), range(10**9), abs, "auto") as feed:
            wait_until(lambda: count_waiters(queue))
            for _ in range(100):
                sleep_briefly(queue.dequeue())
            assert feed.statistics().workers == 1

"""What `observe` reports about a `Batcher`, and the effect of following its advice."""

import gc
import time
from contextlib import suppress

import pytest
from support.scripts import run_script

import tfqueues as tfq
from tfqueues import observe


def sleep_briefly(value):
    time.sleep(0.01)
    return value


def call_serially(batcher):
    for number in range(4):
        batcher.call(number)


def call_together(batcher):
    batcher.call_many([[1] * 8] * 32)


def measure_batcher(fn, run_calls, options):
    gc.collect()
    with tfq.async_.Batcher(fn, **{"max_batch_size": 32} | options) as batcher:
        run_calls(batcher)
        return observe.report().verdict, batcher.statistics().seconds


@pytest.mark.parametrize(
    ("fn", "run_calls", "options", "advice", "change"),
    [
        (sleep_briefly, call_serially, {"max_wait": 0.08}, "lower max_wait", {"max_wait": 0}),
        (
            sleep_briefly,
            call_together,
            {"max_batch_size": 1},
            "raise max_batch_size",
            {"max_batch_size": 32},
        ),
        (sleep_briefly, call_together, {"max_tokens": 8}, "raise max_tokens", {"max_tokens": 256}),
        (
            abs,
            call_together,
            {"postprocess": sleep_briefly},
            "raise processing_workers",
            {"processing_workers": 8},
        ),
    ],
)
def test_following_the_advice_shortens_the_work(fn, run_calls, options, advice, change):
    verdict, seconds = measure_batcher(fn, run_calls, options)
    assert advice in verdict
    assert measure_batcher(fn, run_calls, options | change)[1] < seconds * 0.7


def test_failing_requests_are_reported():
    def fail_call(batcher):
        with suppress(ZeroDivisionError):
            batcher.call(1)

    assert "1 of 1 requests fail" in measure_batcher(lambda _: 1 / 0, fail_call, {})[0]


def test_process_with_only_a_handle_exports_the_statistics():
    pytest.importorskip("prometheus_client")
    with tfq.async_.Batcher(abs, 1, name="model") as batcher:
        handle = tfq.share(batcher, name := f"advice-{time.time_ns()}")
        handle.call(1)
        assert [item.title for item in observe.report().readings].count("Batcher 'model'") == 1
        output = run_script(
            f"""
import prometheus_client, tfqueues as tfq
handle = tfq.connect({name!r})
prometheus_client.REGISTRY.register(tfq.observe.PrometheusCollector())
print(prometheus_client.generate_latest().decode())
"""
        ).stdout
    lines = [line for line in output.splitlines() if "Batcher 'model'" in line]
    assert any(line.startswith("tfqueues_completed_total") and "} 1.0" in line for line in lines)
    assert sum("response_latency_seconds_bucket" in line for line in lines) > 80

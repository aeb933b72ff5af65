"""Polling for a condition, and inspecting waiters and worker threads."""

import threading
import time

TIMEOUT_SECONDS = 20


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"condition is still false after {TIMEOUT_SECONDS} s"
        time.sleep(0.0005)


def count_waiters(queue):
    statistics = queue.statistics()
    return statistics.producers_waiting + statistics.consumers_waiting


def list_worker_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("feed-")]

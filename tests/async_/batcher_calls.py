"""Models and callers that the tests of `Batcher` share."""

import threading
from functools import partial

import anyio
from support.waiting import TIMEOUT_SECONDS

UNLIMITED_WAIT = float("inf")


class RecordingModel:
    """Records and returns each batch. With `is_blocked`, calls wait until `resume_event` is set."""

    def __init__(self, is_blocked=False):
        self.batches = []
        self.resume_event = threading.Event()
        if not is_blocked:
            self.resume_event.set()

    def __call__(self, batch):
        self.batches.append(batch.tolist())
        assert self.resume_event.wait(TIMEOUT_SECONDS)
        return batch


async def wait_until_async(condition):
    with anyio.fail_after(TIMEOUT_SECONDS):
        while not condition():
            await anyio.sleep(0.001)


async def gather_outcomes(*calls):
    """Start `calls` in order as concurrent tasks, and return their results or exceptions."""
    results = [None] * len(calls)

    async def run_call(index, task_status):
        task_status.started()
        try:
            results[index] = await calls[index]()
        except Exception as error:
            results[index] = error

    async with anyio.create_task_group() as tasks:
        for index in range(len(calls)):
            await tasks.start(run_call, index)
    return results


def submit_all(batcher, requests, **options):
    return gather_outcomes(*(partial(batcher, request, **options) for request in requests))

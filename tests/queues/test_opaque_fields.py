"""Optional fields and containers in a dataclass are deep-copied, and keep their types."""

import dataclasses
import pickle
import threading
from typing import Any

import pytest

import tfqueues as tfq
from tfqueues.data import Dataset


@dataclasses.dataclass
class Job:
    index: int
    tags: list
    info: dict
    error: "str | None"


@dataclasses.dataclass
class Request:
    value: Any
    lock: object


def make_jobs():
    return [Job(0, [1], {}, "failed"), Job(1, [2, 3], {"episode": [3]}, None)]


def mutate_job(job):
    job.tags.append(9)
    job.info.setdefault("episode", []).append(9)


@pytest.mark.parametrize("is_shared", [False, True])
def test_queue_copies_opaque_fields(is_shared):
    jobs = make_jobs()
    owner = tfq.FIFOQueue.like(jobs[0], 4)
    queue = pickle.loads(pickle.dumps(tfq.share(owner))) if is_shared else owner
    for job in jobs:
        queue.enqueue(job)
        mutate_job(job)
    batch = queue.dequeue_many(2)
    assert (batch.index.dtype, batch.error.tolist()) == ("int64", ["failed", None])
    queue.enqueue_many(batch)
    batch.tags[0].clear()
    assert [queue.dequeue(), queue.dequeue()] == make_jobs()


def test_replay_buffer_copies_on_add_and_sample():
    replay, job = tfq.ReplayBuffer.like(make_jobs()[0], 4), make_jobs()[1]
    replay.add(job)
    mutate_job(job)
    replay.sample(1).elements.info[0]["episode"].clear()
    assert replay.sample(1).elements.info.tolist() == [{"episode": [3]}]


def test_latest_copies_opaque_fields():
    latest = tfq.Latest()
    for job, expected in zip(make_jobs(), make_jobs(), strict=True):
        latest.publish(job)
        mutate_job(job)
        mutate_job(latest.get()[1])
        assert latest.get()[1] == expected


def test_loader_batches_copies_of_opaque_fields():
    jobs = make_jobs()
    [batch] = tfq.Loader(jobs, batch_size=2)
    mutate_job(jobs[1])
    assert (batch.tags.tolist(), batch.info.tolist()) == ([[1], [2, 3]], [{}, {"episode": [3]}])


def test_unbatch_restores_opaque_fields():
    jobs = list(Dataset.from_list(make_jobs()).batch(2).unbatch())
    assert jobs == make_jobs()
    assert [type(job.tags) for job in jobs] == [list, list]


def test_batcher_passes_opaque_fields():
    with tfq.async_.Batcher(lambda batch: batch, 1) as batcher:
        assert [batcher.call(job) for job in make_jobs()] == make_jobs()


def test_only_object_annotation_stores_by_reference():
    lock = threading.Lock()
    queue = tfq.FIFOQueue.like(Request(None, lock), 2)
    queue.enqueue(Request([1], lock))
    assert queue.dequeue().lock is lock
    with pytest.raises(TypeError, match=r"component 'value'.*annotate the field as `object`"):
        queue.enqueue(Request(lock, lock))

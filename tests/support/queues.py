"""Creating and draining the queues that tests use."""

import numpy as np

import tfqueues as tfq


def make_int_queue(capacity, *elements, **options):
    queue = tfq.FIFOQueue(capacity, "int64", [()], **options)
    queue.enqueue_many(np.array(elements, np.int64))
    return queue


def drain_queue(queue):
    queue.close(cancel_pending_enqueues=True)
    return list(queue)

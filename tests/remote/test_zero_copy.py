"""Large arrays, which queues adopt when they are received, and sockets send from their slabs."""

import signal
import socket
from collections import namedtuple

import numpy as np
import pytest
from fuzzing.frame_properties import HEADER, encode_messages
from support.scripts import run_in_forked_process
from support.tcp_faults import REPLIES, connect_as_client, get_tcp_address, share_over_tcp
from support.waiting import TIMEOUT_SECONDS, wait_until

import tfqueues as tfq
from tfqueues.errors import UnavailableError
from tfqueues.remote._kernels.frames import FrameParser

WIDTH = 10_001
ROWS = np.arange(40 * WIDTH).reshape(40, WIDTH)
Example = namedtuple("Example", "values label")


def receive_value(value):
    """Return `value` as the owner process passes it to a method that copies its arguments."""
    [message] = FrameParser().feed(encode_messages(value))
    return message.decode(True)


def test_queue_adopts_received_rows_once():
    queue, rows = tfq.FIFOQueue(None, "int64", [(WIDTH,)]), receive_value(ROWS[:2])
    queue.enqueue_many(rows)
    batch = queue.dequeue_many(2)
    assert np.shares_memory(batch, rows)
    queue.enqueue_many(batch)
    batch[:] = 0
    np.testing.assert_array_equal(queue.dequeue_many(2), ROWS[:2])


def test_components_that_were_one_array_share_no_memory():
    queue = tfq.FIFOQueue(None, ["int64", "int64"], [(WIDTH,), (WIDTH,)])
    queue.enqueue(receive_value((ROWS[1],) * 2))
    first, second = queue.dequeue()
    first[:] = 0
    np.testing.assert_array_equal(second, ROWS[1])


def test_shuffle_queue_keeps_no_received_batch_allocated():
    queue = tfq.RandomShuffleQueue(None, 0, "int64", [(WIDTH,)])
    queue.enqueue_many(rows := receive_value(ROWS[:2]))
    rows[:] = -1
    assert queue.dequeue_many(2).min() == 0


def test_received_rows_of_another_dtype_are_converted():
    queue = tfq.FIFOQueue(None, "float32", [(WIDTH,)])
    queue.enqueue(receive_value(ROWS[1].astype(np.float64)))
    np.testing.assert_array_equal(queue.dequeue(), ROWS[1])


@pytest.mark.parametrize("share", [tfq.share, share_over_tcp])
@pytest.mark.parametrize(
    "make_element",
    [
        lambda row: {"values": row, "label": 1},
        lambda row: {"values": row, "label": "a string"},
        lambda row: {"values": row, **{f"mask {n}": np.ones(200, np.uint8) for n in range(70)}},
        lambda row: {"values": row, "example": Example(row, 1)},
    ],
    ids=["numbers", "string", "pickled", "named tuple"],
)
def test_batches_that_span_slabs_arrive_intact(share, make_element):
    handle = share(tfq.FIFOQueue.like(make_element(ROWS[0]), None))
    with handle.writer() as writer:
        for index, row in enumerate(ROWS):
            writer.enqueue(make_element(row))
            if index % 7 == 0:
                writer.flush()
    batches = [handle.dequeue_many(size)["values"] for size in (1, 5, 19)]
    batches.append(handle.dequeue_many(15, return_lengths=True)[0]["values"])
    assert all(type(batch) is np.ndarray and batch.flags.writeable for batch in batches)
    np.testing.assert_array_equal(np.concatenate(batches), ROWS)


@pytest.mark.parametrize("offset", [10, 300_000, ROWS.nbytes - 1])
def test_cut_in_spliced_batch_leaves_elements_in_order(offset):
    handle = share_over_tcp(tfq.FIFOQueue(None, "int64", [(WIDTH,)]))
    for rows in np.split(ROWS, 4):
        handle.enqueue_many(rows)
    handle._endpoint.inject_fault(REPLIES, offset)
    with pytest.raises(UnavailableError):
        handle.dequeue_many(len(ROWS))
    np.testing.assert_array_equal(handle.dequeue_many(len(ROWS), TIMEOUT_SECONDS), ROWS)


def test_unacknowledged_slab_is_not_reused_while_socket_has_its_pages():
    size = 7 << 20  # More than the socket accepts, and less than stops the owner's reading.
    queue = tfq.FIFOQueue(None, "uint8", [(size,)])
    handle = tfq.share(queue)
    queue.enqueue(np.ones(size, np.uint8))
    with connect_as_client() as peer:
        peer.sendall(encode_messages((handle._token, "dequeue", (), {})))
        wait_until(lambda: len(queue) == 0)
        wait_until(lambda: len(peer.recv(1000, socket.MSG_PEEK)) == 1000)
        peer.shutdown(socket.SHUT_WR)
        wait_until(lambda: len(queue) == 1)
        for _ in range(3):
            queue.dequeue()
            queue.enqueue(np.full(size, 2, np.uint8))
        assert set(peer.recv(size)[4 * HEADER.size :]) == {1}


@run_in_forked_process
def test_large_batches_arrive_in_process_that_does_not_ignore_sigpipe():
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    get_tcp_address.cache_clear()  # The parent process may have a listener.
    handle = share_over_tcp(tfq.FIFOQueue(None, "int64", [(WIDTH,)]))
    with handle.writer() as writer:
        writer.enqueue_many(ROWS)
    handle._endpoint.inject_fault(REPLIES, 10)
    with pytest.raises(UnavailableError):
        handle.dequeue_many(len(ROWS))
    np.testing.assert_array_equal(handle.dequeue_many(len(ROWS), TIMEOUT_SECONDS), ROWS)

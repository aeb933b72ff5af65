"""The properties of the frame parser and the value decoder, for arbitrary bytes."""

import pickle
import socket
import struct
from contextlib import suppress

import numpy as np

from tfqueues._transport import linux
from tfqueues.errors import DataLossError, ResourceExhaustedError
from tfqueues.remote._kernels.arena import ARENA_BYTES, Arena
from tfqueues.remote._kernels.frames import FrameParser
from tfqueues.remote._kernels.stream import Stream
from tfqueues.remote._protocol import CALL

# The kind, the flags, the group, the call ID or offset, and the size.
HEADER = struct.Struct("=HHIqq")
INLINE_BUFFER, SHARED_BUFFER = 1, 2
SEED_VALUES = [
    None,
    ("token", "enqueue", ((np.ones((2, 3), np.float32), np.int64(7)), 0.5), {"key": b"\0"}),
    [True, -(2**63), "é", {1: (False,)}],
    (np.arange(1600), "large"),
]

with linux.create_anonymous_file(ARENA_BYTES) as _file:
    _arena = Arena(_file.fileno(), True)


def encode_messages(*values, kind=CALL):
    """Return the bytes that a stream sends for `values`, which must fit in a socket's buffer."""
    stream, (sender, receiver) = Stream(), socket.socketpair()
    with receiver:
        stream.attach(sender.detach())
        for call_id, value in enumerate(values):
            stream.send(kind, call_id, value)
        stream.flush()
        return receiver.recv(1 << 20)


def make_seed_inputs():
    shared_buffer = HEADER.pack(SHARED_BUFFER, 0, 0, 64, 12_800)
    return [encode_messages(value) for value in SEED_VALUES] + [
        encode_messages(*SEED_VALUES[:3]),
        shared_buffer + encode_messages(SEED_VALUES[3])[HEADER.size + 12_800 :],
    ]


def parse_messages(data, chunk_size):
    parser, messages = FrameParser(), []
    parser.arena = _arena
    for start in range(0, len(data), chunk_size):
        messages += parser.feed(data[start : start + chunk_size])
    return messages, parser.problem


def check_frames(data):
    """Parsing never crashes, and does not depend on how the input is divided."""
    outcomes = []
    for chunk_size in len(data) or 1, 1 + len(data) // 7:
        messages, problem = parse_messages(data, chunk_size)
        outcomes.append(([(m.kind, m.call_id, m.nbytes) for m in messages], problem))
    assert outcomes[0] == outcomes[1]
    if pickle.PROTO not in data:  # Only an authenticated peer's pickles are ever loaded.
        for message in messages:
            with suppress(DataLossError, ResourceExhaustedError, ValueError, TypeError):
                message.decode(True)

"""The encoding of values, and the parser on split, truncated and corrupt input."""

import enum
import random
import tracemalloc
from collections import OrderedDict

import numpy as np
import pytest
from fuzzing.frame_properties import (
    check_frames,
    encode_messages,
    make_seed_inputs,
    parse_messages,
)


class Color(enum.IntEnum):
    RED = 1


def make_read_only_array(size):
    array = np.arange(size)
    array.flags.writeable = False
    return array


VALUES = [
    *(None, True, 0, -(2**63), 2**63, -0.0, float("inf"), "", "é\0", "\ud800", b"", b"x" * 60_000),
    *(Color.RED, OrderedDict(a=1), 1j, [(), [], {}], {(1, "a"): [None]}, list(range(9000))),
    *(np.float16(1), np.bool_(True), np.clongdouble(2), np.str_("a"), np.datetime64(1, "s")),
    *(np.zeros((0, 3)), np.array(5), np.ones((2, 3)).T, np.ones(3, ">i4"), np.ones((1,) * 40)),
    *(np.arange(2000), make_read_only_array(3), make_read_only_array(2000)),
    np.ones(2, np.dtype("int8", metadata={"unit": "m"})),
    np.ma.masked_array([1, 2], [True, False]),
]


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_value_is_decoded_exactly(value):
    for chunk_size in 1 << 20, 997:
        [message], problem = parse_messages(encode_messages(value), chunk_size)
        decoded = message.decode(False)
        assert (type(decoded), repr(decoded), problem) == (type(value), repr(value), None)
        if type(value) is np.ndarray:
            assert np.array_equal(decoded, value)
            assert decoded.flags.writeable == value.flags.writeable
            assert decoded.dtype.metadata == value.dtype.metadata


def test_aliases_and_cycles_are_preserved():
    array, cycle, nested = np.ones(2), [], ()
    cycle.append(cycle)
    for _ in range(100):
        nested = (nested,)
    messages, _ = parse_messages(encode_messages([array, array], cycle, nested), 1 << 20)
    arrays, cycle, decoded = (message.decode(False) for message in messages)
    assert (arrays[0] is arrays[1], cycle[0] is cycle, decoded) == (True, True, nested)


def test_truncated_input_yields_only_complete_messages():
    first = encode_messages("first")
    data = encode_messages("first", (np.arange(1600), "second"))
    for size in [*range(100), *range(len(data) - 100, len(data))]:
        messages, problem = parse_messages(data[:size], 64)
        assert (len(messages), problem) == (size >= len(first), None)


def test_mutated_input_does_not_crash_parser():
    rng, seeds = random.Random(0), make_seed_inputs()
    for _ in range(4000):
        data = bytearray(rng.choice(seeds))
        for _ in range(rng.randint(1, 4)):
            index = rng.randrange(-min(len(data), 120), min(len(data), 120))
            data[index] = rng.choice([0, 1, 2, 7, 11, 127, 255, rng.randrange(256)])
        check_frames(bytes(data))


def test_freed_parser_keeps_no_buffer():
    nbytes = 8 << 20
    data = encode_messages(np.zeros(nbytes, np.uint8))
    tracemalloc.start()
    try:
        parse_messages(data, 1 << 20)
        retained_bytes, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert retained_bytes < nbytes <= peak_bytes

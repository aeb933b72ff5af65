"""The resident memory of a full replay buffer of Atari transitions."""

import multiprocessing

import psutil
import pytest

from benchmarks.resources.frame_stacks import STACK_IMPLEMENTATIONS

CAPACITY = 100_000


def measure_resident_bytes(implementation, length):
    """Return the growth of this process's resident memory for each stored transition."""
    make_buffer, process = STACK_IMPLEMENTATIONS[implementation], psutil.Process()
    make_buffer("Atari", 1, length=length)  # Imports the library, and caches the episode.
    initial_bytes = process.memory_info().rss
    buffer = make_buffer("Atari", CAPACITY, length=length)
    for _ in range(CAPACITY // length + 1):
        # cpprb takes the same memory either way, and its single adds are slow.
        buffer.add_many() if implementation == "cpprb" else buffer.add()
    return (process.memory_info().rss - initial_bytes) / CAPACITY


@pytest.mark.parametrize("length", [200, 1000, 4000, 27_000])
def test_atari_memory(add_remark, length):
    pytest.importorskip("cpprb")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        arguments = [(implementation, length) for implementation in STACK_IMPLEMENTATIONS]
        own_bytes, peer_bytes = pool.starmap(measure_resident_bytes, arguments, 1)
    add_remark(
        f"Atari episodes of {length:,} steps: {own_bytes:,.0f} resident bytes for each transition; "
        f"cpprb {peer_bytes:,.0f}; target at most cpprb's{', missed' * (own_bytes > peer_bytes)}."
    )

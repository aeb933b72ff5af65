"""What it costs the owner of a `Latest` to give 128 MiB of weights to readers on its machine."""

import itertools
import multiprocessing
import time

import numpy as np
import psutil

import tfqueues as tfq

VERSION_COUNT = 8
CONTEXT = multiprocessing.get_context("fork")


def read_weights(latest, barrier, maps_file):
    """Copy each version into a model's own arrays, as `load_state_dict` does."""
    model = [np.ones(1 << 20, np.float32) for _ in range(32)]
    barrier.wait()
    for version in range(VERSION_COUNT + 1):
        # Without a namespace ID, the owner sends a copy, as it does to another machine.
        result = latest.get(version) if maps_file else latest._export(version, None, None)
        for parameter, weight in zip(model, result[1], strict=True):
            parameter[...] = weight
        del result, weight
        barrier.wait()
    barrier.wait()


def count_owner_bytes():
    """Return the resident memory of this process, counting each shared file once and in full."""
    resident_bytes, file_sizes = 0, {}
    for mapping in psutil.Process().memory_maps(grouped=False):
        if mapping.path.startswith("/memfd:tfqueues-"):
            file_sizes[mapping.path] = mapping.size
        else:
            resident_bytes += mapping.rss
    return resident_bytes + sum(file_sizes.values())


def measure_owner(reader_count, maps_file, results):
    latest, barrier = tfq.Latest(), CONTEXT.Barrier(reader_count + 1)
    arguments = tfq.share(latest), barrier, maps_file
    readers = [CONTEXT.Process(target=read_weights, args=arguments) for _ in range(reader_count)]
    for reader in readers:
        reader.start()
    weights = [np.ones(1 << 20, np.float32) for _ in range(32)]
    initial_bytes, timings = count_owner_bytes(), []
    barrier.wait()
    for _ in range(VERSION_COUNT + 1):
        started_at = np.array([time.process_time(), time.perf_counter()])
        latest.publish(weights)
        barrier.wait()
        timings.append([time.process_time(), time.perf_counter()] - started_at)
    results.put((*1e3 * np.median(timings[1:], 0), (count_owner_bytes() - initial_bytes) / 2**20))
    barrier.wait()
    for reader in readers:
        reader.join()


def test_owner_cost(add_remark):
    add_remark("| Readers | Transfer | Owner's CPU ms | Owner's MiB | ms until all have loaded |")
    add_remark("|--:|---|--:|--:|--:|")
    for reader_count, maps_file in itertools.product([1, 8], [True, False]):
        results = CONTEXT.SimpleQueue()
        owner = CONTEXT.Process(target=measure_owner, args=(reader_count, maps_file, results))
        owner.start()
        owner.join()
        assert owner.exitcode == 0
        cpu_milliseconds, milliseconds, mebibytes = results.get()
        add_remark(
            f"| {reader_count} | {'mapped file' if maps_file else 'a copy for each'} | "
            f"{cpu_milliseconds:.0f} | {mebibytes:.0f} | {milliseconds:.0f} |"
        )

"""Time and peak memory at 10 times the elements, keys, waiters or file size."""

import asyncio
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import psutil

import tfqueues as tfq
from tfqueues.data import CsvDataset, TFRecordDataset

ROW = np.ones(9, np.float32)


def make_queue_job(make):
    def run_job(count, _):
        queue = make()
        for number in range(count):
            queue.enqueue((number * 7919 % count, ROW))
        for _ in range(count // 50):
            queue.dequeue_many(50)

    return run_job


def run_map_job(count, _):
    area = tfq.MapStagingArea(["float32"], ordered=True)
    for number in range(count):
        area.put(number * 7919 % count, [ROW], [0])
    for _ in range(count):
        area.get()


def run_barrier_job(count, _):
    barrier = tfq.Barrier(["float32"] * 2, [(9,)] * 2)
    for component in range(2):
        for number in range(count):
            barrier.insert_many(component, [str(number)], ROW[None])
    barrier.take_many(count)


def make_waiter_job(make, take, put):
    async def main(count):
        resource = tfq.async_.wrap(make())
        tasks = [asyncio.ensure_future(take(resource, number)) for number in range(count)]
        while resource.sync.statistics().consumers_waiting < count:
            await asyncio.sleep(0)
        for number in reversed(range(count)):
            await put(resource, number)
        await asyncio.wait(tasks)

    return lambda count, _: asyncio.run(main(count))


def write_files(count, directory):
    with tfq.records.TFRecordWriter(directory / "records") as writer:
        for _ in range(count):
            writer.write(bytes(100))
    (directory / "table").write_text("1.5,2.5,3\n" * count)


def make_reader_job(make):
    return lambda _, directory: sum(1 for _ in make(directory).batch(100))


SPEC = ["int64", "float32"], [(), (9,)]
JOBS = {
    "elements in a FIFO queue": (make_queue_job(lambda: tfq.FIFOQueue(None, *SPEC)), 200_000),
    "elements in a priority queue": (
        make_queue_job(lambda: tfq.PriorityQueue(None, "f4", [(9,)])),
        200_000,
    ),
    "elements in a shuffle queue": (
        make_queue_job(lambda: tfq.RandomShuffleQueue(None, 0, *SPEC)),
        200_000,
    ),
    "keys in an ordered map": (run_map_job, 100_000),
    "keys in a barrier": (run_barrier_job, 100_000),
    "waiters at a queue": (
        make_waiter_job(
            lambda: tfq.FIFOQueue(1, "int64", [()]),
            lambda queue, _: queue.dequeue(),
            lambda queue, number: queue.enqueue(number),
        ),
        3000,
    ),
    "waiters at a map": (
        make_waiter_job(
            lambda: tfq.MapStagingArea(["int64"]),
            lambda area, number: area.get(number),
            lambda area, number: area.put(number, [number], [0]),
        ),
        1000,
    ),
    "waiters at a map, with no key": (
        make_waiter_job(
            lambda: tfq.MapStagingArea(["int64"]),
            lambda area, _: area.get(),
            lambda area, number: area.put(number, [number], [0]),
        ),
        1000,
    ),
    "records in a file": (
        make_reader_job(lambda directory: TFRecordDataset(directory / "records")),
        300_000,
    ),
    "rows in a CSV file": (
        make_reader_job(lambda directory: CsvDataset(directory / "table", [0.0, 0.0, 0])),
        300_000,
    ),
}


def measure_cost(name, count, directory):
    run_job, _ = JOBS[name]
    run_job(100, directory / "tiny")
    before, start = psutil.Process().memory_info().rss, time.perf_counter()
    run_job(count, directory)
    seconds = time.perf_counter() - start
    with open("/proc/self/status") as status:
        [peak] = [int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM")]
    return seconds, (peak - before) / 1e6


def test_ten_times_the_size(add_remark, tmp_path):
    add_remark("| Job | Count | Seconds | At 10x | Peak MB | At 10x |\n|---|--:|--:|--:|--:|--:|")
    (tmp_path / "tiny").mkdir()
    write_files(100, tmp_path / "tiny")
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for name, (_, count) in JOBS.items():
            costs = []
            for size in count, 10 * count:
                write_files(size if "file" in name else 0, tmp_path)
                costs.append(pool.submit(measure_cost, name, size, tmp_path).result())
            (seconds, megabytes), (scaled_seconds, scaled_megabytes) = costs
            cells = (
                f"{seconds:.3f} | {scaled_seconds:.3f} | {megabytes:.0f} | {scaled_megabytes:.0f}"
            )
            add_remark(f"| {name} | {count:,} | {cells} |")

"""all-MiniLM-L6-v2 on texts of 4 to 256 tokens: behind HTTP servers, alone, and under overload."""

import asyncio
import importlib
import ipaddress
import json
import os
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
from support.http_server import EXAMPLES_DIRECTORY, WORDS, embed_all

import tfqueues as tfq

CLIENT_COUNT, TEXT_COUNT = 64, 256
# The side that runs in each round: 0 for tfqueues, and 1 for its peer.
ROUND_ORDER = (0, 1, 1, 0)
DEADLINE_SECONDS, OVERLOAD_SECONDS, OVERLOAD_ROUND_COUNT = 1.0, 5.0, 3
ROOT_DIRECTORY = Path(__file__).parents[2]
SERVERS_PATH = ROOT_DIRECTORY / "benchmarks/baselines/model_servers.py"
PEER_NAMES = {"litserve": "LitServe", "mosec": "mosec", "ray": "Ray Serve"}


def make_texts():
    """Return texts with a median of 20 tokens. Each word is one token, and two are added."""
    rng = np.random.default_rng(0)
    lengths = np.clip(rng.lognormal(3, 1, TEXT_COUNT), 4, 256).astype(int) - 2
    return [" ".join(rng.choice(WORDS.split(), length)) for length in lengths]


def list_process_tree(process):
    return [process, *process.children(recursive=True)] if process.poll() is None else []


def check_loopback_only(server):
    for process in list_process_tree(server):
        with suppress(psutil.NoSuchProcess):
            for connection in process.net_connections():
                address = ipaddress.ip_address(connection.laddr.ip)
                assert (getattr(address, "ipv4_mapped", None) or address).is_loopback, connection


@contextmanager
def start_server(name, batch_size, form):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    paths = EXAMPLES_DIRECTORY, ROOT_DIRECTORY / "tests", os.environ.get("PYTHONPATH")
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))),
        "HF_HUB_OFFLINE": "1",  # The `models` fixture has downloaded the model.
    }
    command = [sys.executable, SERVERS_PATH, name, str(port), str(batch_size), form]
    server = psutil.Popen(command, env=environment)
    try:
        while True:
            assert server.poll() is None
            # Ray Serve answers with status 404 until its replicas have started.
            with suppress(ConnectionRefusedError, AssertionError):
                asyncio.run(embed_all(port, ["warm up"] * 32, 8))
                break
            time.sleep(0.1)
        check_loopback_only(server)
        yield port
    finally:
        processes = list_process_tree(server)
        if name == "ray" and processes:  # The cluster removes its temporary directory.
            server.send_signal(signal.SIGINT)
            with suppress(psutil.TimeoutExpired):
                server.wait(10)
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        server.wait()


@pytest.fixture(scope="module")
def tfqueues_port(models):
    with start_server("tfqueues", 0, "unpadded") as port:
        send_texts(port, make_texts()[:CLIENT_COUNT])
        yield port


def send_texts(port, texts):
    """Return the response body and the latency in seconds of each text."""
    return asyncio.run(embed_all(port, texts, CLIENT_COUNT))


def compare_rates(label, run_tfqueues, run_peer, target, repeat_count):
    """Return a table row. Rounds alternate, so that a temporary slowdown affects both sides."""
    texts, seconds, responses = make_texts(), [0, 0], [[], []]
    for index in repeat_count * ROUND_ORDER:
        start_time = time.perf_counter()
        responses[index] += (run_tfqueues, run_peer)[index](texts)
        seconds[index] += time.perf_counter() - start_time
    cells = [f"{repeat_count * ROUND_ORDER.count(0) * TEXT_COUNT / total:.0f}" for total in seconds]
    ratio = seconds[1] / seconds[0]
    is_met = ratio >= target
    if responses[1]:
        embeddings = [[json.loads(body) for body, _ in side] for side in responses]
        np.testing.assert_allclose(*embeddings, atol=1e-5)
        p99s = [1000 * np.percentile([latency for _, latency in side], 99) for side in responses]
        cells = [f"{cell}, {p99:.0f} ms" for cell, p99 in zip(cells, p99s, strict=True)]
        is_met &= p99s[0] <= p99s[1]
    status = f"{target:g}{'' if is_met else ', missed'}"
    return f"| {label} | {cells[1]} | {cells[0]} | {ratio:.2f} | {status} |"


@pytest.fixture(scope="module")
def models():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES_DIRECTORY)
        pytest.importorskip("torch").set_num_threads(1)
        return pytest.importorskip("search_models")


def test_model_alone(add_remark, models, tfqueues_port):
    groups = [[]]
    for ids in sorted(map(models.tokenize_text, make_texts()), key=len, reverse=True):
        if sum(map(len, groups[-1])) + len(ids) > models.MAX_TOKENS:
            groups.append([])
        groups[-1].append(ids)
    batches = [(np.concatenate(group), np.array(list(map(len, group)))) for group in groups]

    def run_model(_):
        list(pool.map(models.embed, *zip(*batches, strict=True)))
        return []

    add_remark("| Peer | Peer's rate and p99 | tfqueues' rate and p99 | Ratio | Target |")
    add_remark("|---|--:|--:|--:|---|")
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(models.embed, *zip(*batches[:4], strict=True)))
        label = "the model alone, on presorted batches"
        runners = partial(send_texts, tfqueues_port), run_model
        add_remark(compare_rates(label, *runners, 0.85, 4))


@pytest.mark.parametrize(
    ("name", "batch_size", "form", "repeat_count"),
    [
        ("litserve", 1, "padded", 1),
        ("mosec", 1, "padded", 3),
        ("mosec", 4, "padded", 1),
        ("ray", 1, "padded", 1),
        ("mosec", 16, "unpadded", 4),
    ],
)
def test_server(add_remark, tfqueues_port, name, batch_size, form, repeat_count):
    if not importlib.util.find_spec(name):
        pytest.skip(f"{name} is not installed")
    batching = f"{form} batches of {batch_size}" if batch_size > 1 else "no batching"
    with start_server(name, batch_size, form) as port:
        runners = partial(send_texts, tfqueues_port), partial(send_texts, port)
        add_remark(compare_rates(f"{PEER_NAMES[name]}, {batching}", *runners, 2, repeat_count))


async def measure_peak_rate(batcher, texts):
    start_time = time.monotonic()
    await batcher.map(texts)
    return len(texts) / (time.monotonic() - start_time)


async def measure_overload_rate(batcher, texts, arrival_rate):
    """Return the answers per second that meet their deadlines."""

    async def send_request(text):
        sent_at = time.monotonic()
        with suppress(tfq.errors.ResourceExhaustedError, TimeoutError):
            await batcher(text, timeout=DEADLINE_SECONDS)
            if time.monotonic() - sent_at <= DEADLINE_SECONDS:
                answer_times.append(time.monotonic() - start_time)

    start_time, answer_times = time.monotonic(), []
    async with asyncio.TaskGroup() as tasks:
        for index in range(int(arrival_rate * OVERLOAD_SECONDS)):
            await asyncio.sleep(start_time + index / arrival_rate - time.monotonic())
            tasks.create_task(send_request(texts[index % len(texts)]))
    # The backlog fills during the first deadline, and drains after the last request.
    steady_count = sum(DEADLINE_SECONDS < at <= OVERLOAD_SECONDS for at in answer_times)
    return steady_count / (OVERLOAD_SECONDS - DEADLINE_SECONDS)


def test_overload(add_remark, models):
    texts = 2 * make_texts()

    async def measure_rates():
        async with models.make_batcher(
            models.embed, models.tokenize_text, concatenate=True
        ) as batcher:
            await batcher.map(texts[:CLIENT_COUNT])
            peak_rates, rates = [await measure_peak_rate(batcher, texts)], []
            for _ in range(OVERLOAD_ROUND_COUNT):
                rates.append(await measure_overload_rate(batcher, texts, 2 * peak_rates[-1]))
                peak_rates.append(await measure_peak_rate(batcher, texts))
        return np.mean(peak_rates), np.mean(rates), batcher.statistics()

    peak_rate, rate, statistics = asyncio.run(measure_rates())
    add_remark(
        f"In one process, at twice the peak rate of {peak_rate:.0f} with deadlines of "
        f"{DEADLINE_SECONDS:g} s: {rate:.0f} answers in time, a ratio of {rate / peak_rate:.2f} "
        f"(target: 0.9{'' if rate >= 0.9 * peak_rate else ', missed'}). "
        f"{statistics.rejected} were rejected at once, and {statistics.timed_out} timed out."
    )

"""Runs an application under uvicorn, and sends it requests over loopback."""

import asyncio
import json
import re
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "docs/examples"
WORDS = "the a queue moves holds every tensor batch from one thread to model fast and then waits"


def make_sentences(count):
    """Return `count` sentences of 2 to 60 words. Most are short, like real queries."""
    rng = np.random.default_rng(0)
    lengths = np.clip(rng.lognormal(2.3, 0.7, count), 2, 60).astype(int)
    return [" ".join(rng.choice(WORDS.split(), length)) for length in lengths]


@contextmanager
def serve_application(application, app_directory=EXAMPLES_DIRECTORY):
    """Yield the server's port. It is already bound, so requests wait for the server to start."""
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        # uvicorn treats an inherited socket as a Unix socket, and does not set TCP_NODELAY.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        port, fd = listener.getsockname()[1], listener.fileno()
        options = ["--app-dir", app_directory, "--fd", str(fd), "--log-level", "warning"]
        server = subprocess.Popen(
            [sys.executable, "-m", "uvicorn", *options, application], pass_fds=[fd]
        )
    try:
        yield port
    finally:
        server.terminate()
        server.wait(30)


async def send_request(connection, method, path, body=b""):
    """Send one HTTP request. A client library would use CPU time that the server needs."""
    reader, writer = connection
    head = f"{method} {path} HTTP/1.1\r\nHost: test\r\nContent-Type: application/json\r\n"
    writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
    headers = (await reader.readuntil(b"\r\n\r\n")).lower()
    assert headers.startswith(b"http/1.1 200"), headers
    return await reader.readexactly(int(headers.split(b"content-length:")[1].split()[0]))


async def embed_all(port, texts, clients):
    """Return each text's response and latency in seconds, using `clients` connections."""
    remaining, results = enumerate(texts), [None] * len(texts)

    async def run_client():
        connection = await asyncio.open_connection("127.0.0.1", port)
        for index, text in remaining:
            start_time = time.perf_counter()
            body = await send_request(
                connection, "POST", "/embed", json.dumps({"text": text}).encode()
            )
            results[index] = body, time.perf_counter() - start_time
        connection[1].close()

    await asyncio.gather(*(run_client() for _ in range(clients)))
    return results


def run_example_for_accuracies(name, *arguments):
    command = [sys.executable, EXAMPLES_DIRECTORY / name, *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return [float(number) for number in re.findall(r"([\d.]+)%", result.stdout)]
